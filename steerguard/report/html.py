"""One self-contained page: the verdict, then the evidence, then the settings."""

from importlib import resources

import jinja2

from steerguard.records import Result
from steerguard.report import plots, views

_TITLES = {
    "rank": "Which vector to deploy",
    "diagnose": "Is there a decode-shared subspace?",
    "align": "Weight-space alignment",
}


def page(result: Result) -> str:
    source = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source).render(
        title=_TITLES[result.kind],
        result=result,
        headlines=views.headlines(result),
        sections=views.sections(result),
        settings=views.settings(result),
        figures=lambda table: plots.figures(result, table),
        shown=views.shown,
    )
