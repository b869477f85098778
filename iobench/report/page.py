"""A document as one HTML page that needs no network and no script."""

import jinja2

from iobench.report import document as blocks
from iobench.report import wording
from iobench.report.escaping import printable_python


def _shown(value: object) -> object:
    return printable_python(value) if type(value) is str else value


def render(document: blocks.Document, *, is_fragment: bool = False) -> str:
    """A fragment goes into a notebook. Every rule of its style is scoped to its own element."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("iobench.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.tests["a"] = isinstance
    template = environment.get_template("page.html")
    return template.render(document=document, is_fragment=is_fragment, blocks=blocks, wording=wording)
