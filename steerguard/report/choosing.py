"""The tables that say what a user will see: replies, checks and the frontier."""

from collections.abc import Sequence

from steerguard.core.vector import TUNED
from steerguard.records import EvaluateResult, RankResult, Table
from steerguard.records.base import Cell
from steerguard.records.checks import Check, Generations, Judging, Reply, Rung

RULE = (
    "Deploy needs every check below, on held-out questions: ones that played no part in building "
    "the vector or in choosing it. If the leader narrowly fails there, they help to choose the "
    "next best, which is checked in its place, once."
)


def evaluation_sentence(result: EvaluateResult) -> str:
    passing = [f"{rung.strength:g}" for rung in result.frontier if not rung.failed]
    if not passing:
        return f"{result.name} fails a check at every strength that was tried."
    return f"{result.name} passes every check at strength {' and '.join(passing)}."


def judge_note(judge: Judging, temperature: float) -> str:
    if judge.tokens is None:
        return (
            "A question counts where the matching answer is the likeliest, with the labels "
            "balanced."
        )
    drawn = f"sampled at temperature {temperature:g}" if temperature else "greedy"
    who = (
        f"was fitted to the task, and reads {judge.name}" if judge.is_fitted else f"is {judge.name}"
    )
    accuracy = (
        f" It is right on {judge.accuracy.mean:.0%} of examples that it never saw."
        if judge.accuracy
        else ""
    )
    return f"Replies are {drawn}, and cut at {judge.tokens} tokens. The judge {who}.{accuracy}"


def judged_replies(
    replies: Sequence[Reply], key: str = "examples", title: str = "Held-out replies"
) -> Table:
    note = (
        "The clearest differences come first. A tick marks a reply in which the judge saw the "
        "behaviour."
    )
    rows: list[dict[str, Cell]] = [dict(reply) for reply in replies]
    return Table(key=key, title=title, note=note if rows else "", rows=rows)


def long_replies(generations: Generations) -> Table:
    usual, length = generations.length
    note = f"They average {length:.0f} tokens, against {usual:.0f} unsteered."
    if generations.unended and any(generations.unended):
        usually_cut, cut = generations.unended
        note = (
            f"They average at least {length:.0f} tokens, against {usual:.0f} unsteered: {cut:.0%} "
            f"had not ended, against {usually_cut:.0%}."
        )
    rows: list[dict[str, Cell]] = [
        reply.model_dump(include={"prompt", "unsteered", "steered"})
        for reply in generations.replies
    ]
    return Table(
        key="replies",
        title=f"Greedy replies, cut at {generations.tokens} tokens",
        note=note,
        rows=rows,
    )


def checks(
    found: Sequence[Check], note: str = "", key: str = "checks", title: str = "Checks"
) -> Table:
    rows: list[dict[str, Cell]] = []
    for check in found:
        row: dict[str, Cell] = {
            "check": check.name,
            "passed": check.passed,
            "asks": check.asks,
            "found": check.detail,
            "needs": check.needs or f"a limit of {check.limit:.3g}",
        }
        rows.append(row)
    return Table(key=key, title=title, note=note, rows=rows)


def shares(result: RankResult) -> Table:
    shown = result.verdict.shown
    by_arm = {}
    if shown:
        by_arm = {
            "unsteered": shown.unsteered,
            "steered": shown.steered,
            f"prompted, in the {shown.prompted_in}": shown.prompted,
            "random directions that do as much damage": shown.random,
        }
    rows: list[dict[str, Cell]] = [
        {"replies": arm, "shows (%)": _percent(share)}
        for arm, share in by_arm.items()
        if share is not None
    ]
    return Table(key="shown", title="How often the behaviour shows", rows=rows)


def frontier(result: RankResult | EvaluateResult) -> Table:
    rows = [_rung_row(rung, isinstance(result, RankResult)) for rung in result.frontier]
    note = (
        "Norm is the vector's length. Damage is how far it moves the model's next-token "
        "probabilities on neutral text (KL, in nats a token). Lost is the share of known answers "
        "that go wrong, where that was measured."
    )
    if isinstance(result, RankResult):
        note = (
            "These doses were tried to choose the leader, on a few replies each, so they are "
            f"rough. {note} Alpha is how much of the part that all tasks share was removed from "
            "the vector, which is its repair."
        )
    return Table(
        key="frontier",
        title="Behaviour against answers lost, by dose",
        note=note * bool(rows),
        rows=rows,
    )


def _rung_row(rung: Rung, is_of_finals: bool) -> dict[str, Cell]:
    shown = rung.shown
    measured: dict[str, Cell] = {
        "norm": rung.dose,
        "damage": rung.damage,
        "shows (%)": _percent(shown.steered),
    }
    harm: dict[str, Cell] = {
        "lost (%)": _percent(rung.lost),
        "fails": ", ".join(rung.failed) or None,
    }
    if is_of_finals:
        return {
            "name": rung.name,
            "alpha": rung.alpha,
            **measured,
            **harm,
            "leader": rung.is_leader or None,
        }
    others: dict[str, Cell] = {
        "unsteered (%)": _percent(shown.unsteered),
        "prompted (%)": _percent(shown.prompted),
    }
    return {"strength": rung.strength, **measured, **others, "gain": shown.gain, **harm}


def repair_gains(result: RankResult) -> Table:
    """Where a vector was tuned: the most that each form of each finalist shows without harm."""
    kinds = {candidate.name: candidate.kind for candidate in result.candidates}
    by_form: dict[tuple[str, float], list[Rung]] = {}
    for rung in result.frontier:
        if rung.lost is not None and TUNED in kinds.values():
            by_form.setdefault((rung.name, rung.alpha), []).append(rung)
    rows: list[dict[str, Cell]] = []
    for (name, alpha), rungs in by_form.items():
        harmless = [rung for rung in rungs if not rung.failed]
        gentlest = min(rungs, key=lambda rung: rung.dose)
        best = max(harmless, key=lambda rung: rung.shown.steered, default=gentlest)
        repair = f"projection, at alpha {alpha:g}" if alpha else "none"
        if kinds.get(name) == TUNED:
            repair = "tuning"
        row: dict[str, Cell] = {
            "name": name,
            "repair": repair,
            "shows (%)": _percent(best.shown.steered),
            "lost (%)": _percent(best.lost),
            "fails": ", ".join(best.failed) or None,
        }
        rows.append(row)
    note = (
        "Each stands at its best dose that did no harm, or else at the lowest that was tried. "
        "Tuning fits a vector at many layers to show the behaviour and keep known answers. "
        "Projection removes the part that all tasks share."
    )
    return Table(key="gains", title="What each repair gained", note=note * bool(rows), rows=rows)


def repair_sentence(before: Rung, after: Rung) -> str:
    def figures(rung: Rung) -> str:
        lost = "" if rung.lost is None else f" and loses {rung.lost:.0%} of known answers"
        return f"shows the behaviour in {rung.shown.steered:.0%}{lost}"

    mended = [name for name in before.failed if name not in after.failed]
    broken = [name for name in after.failed if name not in before.failed]
    if mended and broken:
        finding = (
            f"The repair traded one fault for another: it passes {_listed(mended)}, but fails "
            f"{_listed(broken)}."
        )
    elif mended:
        finding = f"The repair helped: it passes {_listed(mended)}, which the original fails."
    elif broken:
        finding = f"The repair did harm: it fails {_listed(broken)}, which the original passes."
    else:
        finding = "The repair changed no check: " + (
            f"both fail {_listed(after.failed)}." if after.failed else "both pass."
        )
    return f"{finding} On held-out questions it {figures(after)}. The original {figures(before)}."


def _listed(checks: Sequence[str]) -> str:
    return " and ".join(f'"{name}"' for name in checks)


def evaluation_sections(result: EvaluateResult) -> dict[str, list[Table]]:
    sections = {"The frontier": [frontier(result)]}
    note = judge_note(result.judge, result.settings.temperature)
    for place, rung in enumerate(result.frontier, 1):
        sections[f"At strength {rung.strength:g}"] = [
            checks(rung.checks, note, f"checks.{place}"),
            judged_replies(examples_of(rung), f"examples.{place}"),
        ]
    return sections


def examples_of(rung: Rung) -> list[Reply]:
    return rung.shown.examples or (rung.generations.replies if rung.generations else [])


def _percent(share: float | None) -> int | None:
    return None if share is None else round(100 * share)
