"""One HTML page that needs no network and no script."""

import jinja2
from markupsafe import Markup

from iobench.core import units
from iobench.report import charts, profile, selection, wording
from iobench.report.escaping import printable_python
from iobench.results import Result, Stored


def _shown(value: object) -> object:
    return printable_python(value) if type(value) is str else value


def render(result: Stored, *, is_fragment: bool = False) -> str:
    """A fragment goes into a notebook. Every rule of its style is scoped to its own element."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("iobench.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    names: dict[str, object] = {"profile": profile}
    if isinstance(result, Result):
        names = {
            "charts": {name: Markup(svg) for name, svg in charts.draw(result).items()},
            "rows": selection.rows(result, every_count=True),
            "is_unverified": any(map(selection.is_unverified, result.trials)),
        }
    template = environment.get_template(f"{result.kind}.html")
    return template.render(
        dict(result), result=result, is_fragment=is_fragment, wording=wording, units=units, **names
    )
