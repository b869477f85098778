"""One HTML page that needs no network and no script."""

from importlib import resources

import jinja2
from markupsafe import Markup

from iobench.core import units
from iobench.report import charts, selection, wording
from iobench.report.escaping import printable_python
from iobench.results import Result


def _shown(value: object) -> object:
    return printable_python(value) if type(value) is str else value


def render(result: Result, *, is_fragment: bool = False) -> str:
    """A fragment goes into a notebook. Every rule of its style is scoped to its own element."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        result=result,
        is_fragment=is_fragment,
        charts={name: Markup(svg) for name, svg in charts.draw(result).items()},
        rows=selection.rows(result, every_count=True),
        is_unverified=any(map(selection.is_unverified, result.trials)),
        wording=wording,
        units=units,
    )
