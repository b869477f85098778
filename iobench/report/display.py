"""The results that `iobench.run` and `iobench.profile` return."""

import os
from abc import ABC, abstractmethod
from typing import Self

from rich.text import Text

from iobench.report import markdown, profile, spreadsheet, terminal
from iobench.results import Result, Stored, read_stored
from iobench.results.profile import Profile


class Displayed(Stored, ABC):
    """A result that displays itself: as text in a terminal, and as a page in a notebook."""

    @classmethod
    def of(cls, result: Stored) -> Self:
        return cls(**dict(result))

    @abstractmethod
    def styled(self, *, verbose: bool = False) -> Text: ...

    def _page(self, is_fragment: bool) -> str:
        from iobench.report import page  # matplotlib takes half a second to load

        return page.render(self, is_fragment=is_fragment)

    def to_text(self, *, verbose: bool = False) -> str:
        return self.styled(verbose=verbose).plain

    def to_html(self) -> str:
        return self._page(False)

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self._page(True)


class Report(Result, Displayed):
    def styled(self, *, verbose: bool = False) -> Text:
        return terminal.render(self, verbose=verbose)

    def to_markdown(self) -> str:
        return markdown.render(self)

    def to_csv(self) -> str:
        return spreadsheet.render(self)


class ProfileReport(Profile, Displayed):
    def styled(self, *, verbose: bool = False) -> Text:
        return profile.to_text(self, verbose=verbose)

    def to_markdown(self) -> str:
        return profile.to_markdown(self)

    def to_csv(self) -> str:
        return profile.to_csv(self)


def load(path: str | os.PathLike[str]) -> Report | ProfileReport:
    stored = read_stored(path)
    return (ProfileReport if stored["kind"] == "profile" else Report).of_stored(stored, str(path))
