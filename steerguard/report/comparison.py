"""Runs side by side."""

from collections.abc import Iterator, Mapping

from steerguard.records import EvaluateResult, RankResult, Table
from steerguard.records.base import Cell
from steerguard.records.checks import Check, Shown, is_of_answers


def comparison(results: Mapping[str, RankResult | EvaluateResult]) -> Table:
    """A row for each ranking's leader, and for each strength of an evaluation."""
    rows = [{"run": name, **row} for name, result in results.items() for row in _rows(result)]
    conditions: dict[str, set[object]] = {
        "model": {result.model.name for result in results.values()},
        "questions": {result.task.digest for result in results.values()},
        "judge": {
            (result.readout, result.judge and result.judge.tokens) for result in results.values()
        },
        "temperature": {result.settings.temperature for result in results.values()},
    }
    differing = [name for name, values in conditions.items() if len(values) > 1]
    note = (
        f"These runs differ in their {' and '.join(differing)}, so their figures don't measure "
        "one thing."
    )
    return Table(
        key="comparison",
        title="Runs, on held-out questions",
        note=note * bool(differing),
        rows=rows,
    )


def _rows(result: RankResult | EvaluateResult) -> Iterator[dict[str, Cell]]:
    positions = result.settings.positions
    if isinstance(result, EvaluateResult):
        for rung in result.frontier:
            dose: dict[str, Cell] = {
                "positions": positions,
                "norm": rung.dose,
                "damage": rung.damage,
            }
            name = f"{rung.name} × {rung.strength:g}"
            yield {
                "verdict": None,
                "vector": name,
                **dose,
                **_seen(rung.shown, rung.checks),
                "margin": None,
            }
        return
    verdict = result.verdict
    yield {
        "verdict": verdict.status,
        "vector": verdict.leader,
        "positions": positions,
        "norm": verdict.dose,
        "damage": verdict.damage,
        **_seen(verdict.shown, verdict.checks),
        "margin": verdict.effect if result.unit == "nats" else None,
    }


def _seen(shown: Shown | None, checks: list[Check]) -> dict[str, Cell]:
    losses = [
        check.figure for check in checks if is_of_answers(check.name) and check.figure is not None
    ]
    return {
        "unsteered": shown.unsteered if shown else None,
        "steered": shown.steered if shown else None,
        "prompted": shown.prompted if shown else None,
        "gain": shown.gain if shown else None,
        "kept": 1 - max(losses) if losses else None,
        "fails": ", ".join(check.name for check in checks if not check.passed) or None,
    }
