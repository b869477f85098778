"""The results that `iobench.run` and `iobench.profile` return."""

import os
from abc import ABC, abstractmethod
from typing import Self

from rich.text import Text

from iobench.report import markdown, profile, run, spreadsheet, terminal
from iobench.report.anonymity import Anonymiser
from iobench.report.document import Document
from iobench.results import Result, Stored, read_stored
from iobench.results.profile import Profile


class Displayed(Stored, ABC):
    """A result that displays itself: as text in a terminal, and as a page in a notebook."""

    @classmethod
    def of(cls, result: Stored) -> Self:
        return cls(**dict(result))

    @abstractmethod
    def _document(self, verbose: bool) -> Document: ...

    @abstractmethod
    def _anonymiser(self) -> Anonymiser: ...

    def _page(self, is_fragment: bool) -> str:
        from iobench.report import page  # only a page needs jinja2

        return page.render(self._document(True), is_fragment=is_fragment)

    def styled(self, *, verbose: bool = False) -> Text:
        return terminal.render(self._document(verbose))

    def to_markdown(self) -> str:
        return markdown.render(self._document(False), self._anonymiser())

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
    def _document(self, verbose: bool) -> Document:
        return run.document(self, verbose=verbose)

    def _anonymiser(self) -> Anonymiser:
        return Anonymiser(self, self.dataset.path, self.verdict.steps)

    def to_csv(self) -> str:
        return spreadsheet.of_run(self)


class ProfileReport(Profile, Displayed):
    def _document(self, verbose: bool) -> Document:
        return profile.document(self, verbose=verbose)

    def _anonymiser(self) -> Anonymiser:
        return Anonymiser(self, self.files.folder if self.files else "", self.verdict.steps)

    def to_csv(self) -> str:
        return spreadsheet.of_profile(self)


def load(path: str | os.PathLike[str]) -> Report | ProfileReport:
    stored = read_stored(path)
    return (ProfileReport if stored["kind"] == "profile" else Report).of_stored(stored, str(path))
