"""The result that `iobench.run` returns."""

from typing import Self

from iobench.report import markdown, spreadsheet, terminal
from iobench.results import Result


class Report(Result):
    """A result that displays itself: as text in a terminal, and with charts in a notebook."""

    @classmethod
    def of(cls, result: Result) -> Self:
        return cls(**dict(result))

    def to_text(self, *, verbose: bool = False) -> str:
        return terminal.render(self, verbose=verbose).plain

    def to_html(self) -> str:
        from iobench.report import page  # matplotlib takes half a second to load

        return page.render(self)

    def to_markdown(self) -> str:
        return markdown.render(self)

    def to_csv(self) -> str:
        return spreadsheet.render(self)

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        from iobench.report import page

        return page.render(self, is_fragment=True)
