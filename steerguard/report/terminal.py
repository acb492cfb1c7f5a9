"""Records as rich renderables."""

import re
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table as Grid
from rich.text import Text

from steerguard.core.stats import Effect
from steerguard.records import DiagnoseResult, RankResult, Result, Table
from steerguard.records.base import Cell
from steerguard.records.ranking import Reply
from steerguard.report import views

_ROWS = 16
_COLOURS = {"deploy": "green", "supported": "green", "none": "yellow", "not supported": "red", "inconclusive": "yellow"}


def text(value: object, style: str = "") -> Text:
    """No markup is read, and control characters are spelled out, so that a name can't drive the terminal."""
    hidden = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return Text(re.sub(hidden, lambda found: ascii(found[0])[1:-1], str(value)), style)


def grid(table: Table, columns: Sequence[str] | None = None, most: int | None = _ROWS, total: int = 0) -> Grid:
    """`total` counts the rows of which the table may hold only the first."""
    names = [name for name in columns or table.rows[0] if any(value is not None for value in table.column(name))]
    more = max(total, len(table.rows)) - (most or len(table.rows))
    caption = f"and {more:,} more" if more > 0 else None
    shown = Grid(
        title=text(table.title, "bold"),
        caption=caption,
        box=box.SIMPLE_HEAD,
        title_justify="left",
        pad_edge=False,
        collapse_padding=True,
    )
    for name in names:
        shown.add_column(text(name), overflow="fold")
    for row in table.rows[:most]:
        shown.add_row(*(text(views.shown(row.get(name))) for name in names))
    return shown


def _narrow(candidates: Table) -> Table:
    """For 80 columns. The page has the intervals."""
    rows: list[dict[str, Cell]] = [
        {
            "name": f"{row['name']}{' (flipped)' * (row['sign'] == -1)}",
            **{name: row[name] for name in ("alpha", "overlap", "chance", "questions")},
            "effect": f"{effect.mean:+.3g}" if isinstance(effect := row["effect"], Effect) else None,
        }
        for row in candidates.rows
    ]
    return Table(key="", title="Candidates, on the select share", rows=rows)


def side_by_side(reply: Reply) -> Grid:
    shown = Grid(
        "unsteered",
        "steered",
        title=text(reply.prompt, "bold"),
        box=box.SIMPLE_HEAD,
        title_justify="left",
        pad_edge=False,
    )
    shown.add_row(text(reply.unsteered), text(reply.steered))
    return shown


def summary(result: Result, by_kind: bool = False) -> Iterator[RenderableType]:
    """The main tables, and the verdict last, where the eye lands."""
    if isinstance(result, RankResult):
        if by_kind:
            yield grid(views.kinds(result))
        else:
            yield grid(_narrow(views.candidates(result)), total=sum(result.kinds.values()))
        if result.screen:
            yield grid(views.screen(result))
        yield from (text(f"{own.name} failed: {own.failure}", "red") for own in result.candidates if own.failure)
        if result.proxies:
            yield grid(views.proxies(result), ("proxy", "Spearman", "regret@1", "flip rate"))
        yield grid(views.leader(result))
        replies = result.verdict.generations.replies
        yield side_by_side(next((reply for reply in replies if reply.steered != reply.unsteered), replies[0]))
    elif isinstance(result, DiagnoseResult):
        columns: tuple[str, ...] = ("removed", "basis", "edited at", "rank", "energy share", "cost (points)")
        for layer in result.layers:
            for table in layer.tables:
                if table.key in ("h2-arms", "h3-grid"):
                    yield grid(table.model_copy(update={"title": f"{table.title}, layer {layer.layer}"}), columns)
        columns = ("removed", "alpha", "damage", "effect", "worst", "wrong way")
        yield from (grid(table, columns, None) for table in result.tables if table.key == "repair")
    yield from (text(f"Note: {note}", "dim") for note in result.notes)
    for line in views.headlines(result):
        if isinstance(result, DiagnoseResult):
            yield text(f"{line.label}: {line.status}.", f"bold {_COLOURS[line.status]}")
        yield text(line.text, f"bold {_COLOURS[line.status]}" if isinstance(result, RankResult) else "")
