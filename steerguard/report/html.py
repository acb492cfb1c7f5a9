"""One self-contained page: verdict, evidence and settings. A notebook gets the first tables."""

import jinja2

from steerguard.records import Result
from steerguard.report import cells, views

_TITLES = {
    "rank": "Which vector to deploy",
    "evaluate": "One vector, by strength",
    "diagnose": "Is there a decode-shared subspace?",
    "align": "Weight-space alignment",
}
_NOTEBOOK_ROWS = {"examples": 3, "checks": 16, "frontier": 24, "candidates": 10}


def page(result: Result) -> str:
    from steerguard.report import plots  # matplotlib is slow to import

    return _template("page.html").render(
        title=_TITLES[result.kind],
        result=result,
        headlines=views.headlines(result),
        sections=views.sections(result),
        settings=views.settings(result),
        figures=lambda table: plots.figures(result, table),
    )


def fragment(result: Result) -> str:
    tables = [
        table.model_copy(update={"rows": table.rows[: _NOTEBOOK_ROWS[table.key]]})
        for section in views.sections(result).values()
        for table in section
        if table.key in _NOTEBOOK_ROWS
    ]
    return _template("notebook.html").render(headlines=views.headlines(result), tables=tables)


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("steerguard.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name, globals={"shown": cells.shown})
