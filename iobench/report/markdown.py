"""A document for a bug report, with no user name, host name or absolute path."""

import re
from collections.abc import Iterator, Sequence

from iobench.report import wording
from iobench.report.anonymity import Anonymiser
from iobench.report.document import QUESTION, Answer, Block, Document, Facts, Fixes, Notes, Paragraph, Table
from iobench.report.escaping import printable, printable_python

_MARKUP = re.compile(r"[\\`*_\[\]<>|$&~#@]")


def render(document: Document, anonymiser: Anonymiser) -> str:
    renderer = _Renderer(anonymiser)
    return "\n\n".join(part for block in document.blocks for part in renderer.parts(block) if part) + "\n"


def _fenced(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


class _Renderer:
    def __init__(self, anonymiser: Anonymiser) -> None:
        self._anonymiser = anonymiser

    def _text(self, words: str, lead: str = "") -> str:
        text = _MARKUP.sub(r"\\\g<0>", printable(self._anonymiser.prose(words)))
        return f"**{self._text(lead)}** {text}".strip() if lead else text

    def parts(self, block: Block) -> Iterator[str]:
        match block:
            case Answer():
                yield self._text(block.reason, f"{QUESTION} {block.headline}")
            case Paragraph():
                yield self._text(block.text, block.lead)
                if block.python:
                    yield _fenced("python", printable_python(self._anonymiser.python(block.python)))
            case Fixes():
                yield from self._fixes(block)
            case Table():
                yield from (self._text("", block.title), self._table(block), self._text(block.legend))
            case Notes():
                yield "\n".join(f"- {self._text(note)}" for note in block.notes)
            case Facts():
                yield "\n".join(f"- {title}: {self._text(text)}" for title, text in block.facts)

    def _fixes(self, block: Fixes) -> Iterator[str]:
        yield self._text(block.introduction, block.title)
        python = self._anonymiser.python
        for number, fix in enumerate(block.fixes, 1):
            yield self._text(f"{fix.title}: {wording.gain(fix)}", f"Fix {number}.")
            command = self._anonymiser.shell(fix.command) if fix.is_shell else python(fix.command)
            shared = fix.model_copy(update={"command": command, "code": python(fix.code)})
            yield from (_fenced(*snippet) for snippet in wording.snippets(shared))
            yield self._text(" ".join(fix.details))

    def _table(self, table: Table) -> str:
        columns = [column for column in range(len(table.titles)) if not table.is_bars(column)]

        def line(cells: Sequence[object]) -> str:
            return f"| {' | '.join(self._text(str(cells[column] or '')) for column in columns)} |"

        rule = "|---|" + "--:|" * (len(columns) - 1)
        return "\n".join([line(table.titles), rule, *map(line, table.rows)])
