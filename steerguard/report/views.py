"""A record as headlines and tables, the same for every medium."""

from collections import defaultdict
from typing import NamedTuple

from steerguard.core.stats import Effect
from steerguard.records import AlignResult, DiagnoseResult, RankResult, Result, Table
from steerguard.records.base import Cell
from steerguard.records.diagnostics import HYPOTHESES
from steerguard.records.ranking import Candidate
from steerguard.storage.run import ALL_CANDIDATES

CLAIMS = {
    "h1": "H1, tasks share a subspace while decoding",
    "h2": "H2, that subspace is causal",
    "h3": "H3, a prefill estimate misses it",
}


class Headline(NamedTuple):
    label: str
    status: str
    text: str
    rule: str = ""


def shown(value: Cell) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "–" if value is None else str(value)


def layers_text(layers: list[int]) -> str:
    run = len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1
    return f"{layers[0]}-{layers[-1]}" if run else ",".join(map(str, layers))


def headlines(result: Result) -> list[Headline]:
    if isinstance(result, RankResult):
        rule = (
            "Deploy needs the lower end of the leader's 95% interval, on questions and templates that played no part "
            "in choosing it, to be above both zero and the chance level; and its free generations must be sound."
        )
        return [Headline("Verdict", result.verdict.status, result.verdict.sentence, rule)]
    if isinstance(result, AlignResult):
        return [Headline("", "", sentence) for sentence in result.summary]
    return [
        Headline(f"{CLAIMS[name]} (layer {layer.layer})", found.status, found.reason, found.rule)
        for layer in result.layers
        for name in HYPOTHESES
        if (found := getattr(layer, name))
    ]


def sections(result: Result) -> dict[str, list[Table]]:
    """Tables by heading. Keys are unique, since they name the CSV files."""
    if isinstance(result, RankResult):
        groups = {
            "The leader": [leader(result), _templates(result), _doses(result)],
            "The pool": [candidates(result), screen(result), kinds(result), _repairs(result)],
            "Would a cheaper score have chosen well?": [proxies(result), _held_out(result)],
            "Sample generations": [_replies(result)],
        }
    elif isinstance(result, DiagnoseResult):
        groups = {}
        for layer in result.layers:
            for name in HYPOTHESES:
                own = [table for table in layer.tables if table.key.startswith(name)]
                renamed = [table.model_copy(update={"key": f"{table.key}.layer{layer.layer}"}) for table in own]
                groups[f"{CLAIMS[name]}: layer {layer.layer}"] = renamed
        groups["Further evidence"] = result.tables
    else:
        groups = {"Evidence": result.tables}
    kept = {name: [table for table in tables if table.rows or table.note] for name, tables in groups.items()}
    return {name: tables for name, tables in kept.items() if tables}


def settings(result: Result) -> Table:
    facts: dict[str, object] = {"model": result.model.name, "revision": result.model.revision, "dtype": result.dtype}
    if isinstance(result, RankResult):
        facts.update({f"task {name}": value for name, value in result.task if name != "digest"}, readout=result.readout)
    facts.update({"template arguments": result.template_args or None, "execution plan": result.plan})
    facts.update({**dict(result.settings), **result.versions})
    rows: list[dict[str, Cell]] = [
        {"setting": name.replace("_", " "), "value": str(list(value) if isinstance(value, tuple) else value)}
        for name, value in facts.items()
        if value is not None and value != ()
    ]
    return Table(key="settings", title="Settings and versions", rows=rows)


def leader(result: RankResult) -> Table:
    verdict = result.verdict
    (plain, repeats), (usual, length) = verdict.generations.repetition, verdict.generations.length

    def change(before: float | None, by: Effect | None) -> str | None:
        return None if before is None or by is None else f"{before:.3g} to {before + by.mean:.3g}, a change of {by}"

    facts: dict[str, Cell] = {
        f"held-out effect ({result.unit})": verdict.effect,
        f"chance level for a pool of {verdict.pool_size:,}": verdict.chance,
        "plain prompting": verdict.prompting,
        "accuracy": change(verdict.accuracy_before, verdict.accuracy),
        "probability of the matching answer": change(verdict.probability_before, verdict.probability),
        "probability on valid answers": verdict.valid_mass and "{:.3g} to {:.3g}".format(*verdict.valid_mass),
        "push toward one label, left out of the effect": verdict.label_push
        and "{1:.3g} toward {0}".format(*verdict.label_push),
        "rounding noise per question": verdict.noise_floor,
        "damage (KL per token)": f"{verdict.damage:.3g}"
        + f", after halving the dose {verdict.halvings}×" * bool(verdict.halvings),
        "repeated bigrams in free replies": f"{plain:.0%} to {repeats:.0%}",
        "length of free replies": f"{usual:.0f} to {length:.0f} tokens",
        "tied with": ", ".join(verdict.tied[:20]) or None,
    }
    rows: list[dict[str, Cell]] = [
        {"measure": name, "value": value} for name, value in facts.items() if value is not None
    ]
    return Table(key="leader", title=f"{verdict.leader}, on the confirm share", rows=rows)


def candidates(result: RankResult) -> Table:
    rows: list[dict[str, Cell]] = [
        {
            "name": own.name,
            "kind": own.kind,
            "layers": layers_text(own.layers),
            "sign": own.sign,
            "alpha": own.alpha,
            "norm": own.dose,
            "damage": own.damage,
            "overlap": own.overlap,
            "chance": own.overlap_chance,
            "reached": own.reached,
            "estimate": own.estimate,
            "questions": own.questions or None,
            "effect": own.select.effect if own.select else None,
            "spread": own.select.spread if own.select else None,
            "worst": own.select.worst if own.select else None,
            "wrong way": own.select.wrong_way if own.select else None,
            "remark": _remark(own),
        }
        for own in result.candidates
    ]
    note = (
        f"On the select share, in {result.unit}, so the best of these figures flatter. Overlap with the shared basis "
        "stands beside a random direction's. Spread and worst are over templates."
    )
    if result.screen:
        note += " The estimate is the screen's, of the effect."
    if (members := sum(result.kinds.values())) > len(rows):
        note += f" These are the first {len(rows):,} of {members:,}; {ALL_CANDIDATES} has them all."
    return Table(key="candidates", title="Candidates", note=note, rows=rows)


def screen(result: RankResult) -> Table:
    found = result.screen
    if found is None:
        return Table(key="screen", title="", rows=[])
    facts: dict[str, Cell] = {
        "method": found.method,
        "entrants (a candidate in one sign)": found.entrants,
        "shortlisted, then raced at equal damage": found.shortlist,
        "the leader's place in the screen": found.leader_place,
        "rank correlation with the race's first round": found.correlation,
        "estimated dose over exact dose": "{:.2f} to {:.2f}".format(*found.dose_ratios),
    }
    note = (
        "The correlation is within the shortlist, whose members are all near the top, so it understates the screen. "
        "A leader from near the shortlist's end is a sign that a better candidate may have been left out."
    )
    rows: list[dict[str, Cell]] = [{"measure": name, "value": value} for name, value in facts.items()]
    return Table(key="screen", title="How well the screen predicted the shortlist", note=note, rows=rows)


def _remark(candidate: Candidate) -> str | None:
    parts = [candidate.failure, candidate.same_as and f"same direction as {candidate.same_as}", *candidate.notes]
    return "; ".join(filter(None, parts)) or None


def kinds(result: RankResult) -> Table:
    groups = defaultdict(list)
    for candidate in result.candidates:
        groups[candidate.kind].append(candidate)
    rows: list[dict[str, Cell]] = [
        {
            "kind": kind,
            "candidates": result.kinds.get(kind, len(own)),
            "finalists": sum(candidate.finalist for candidate in own),
            "best": own[0].name,
            "questions": own[0].questions,
            "effect": own[0].select.effect if own[0].select else None,
        }
        for kind, own in groups.items()
    ]
    rows += [
        {"kind": kind, "candidates": count, "finalists": 0}
        for kind, count in result.kinds.items()
        if kind not in groups
    ]
    return Table(key="kinds", title="By kind", rows=rows)


def proxies(result: RankResult) -> Table:
    rows: list[dict[str, Cell]] = [
        {
            "proxy": own.name + (f" (coincides with {own.coincides_with})" if own.coincides_with else ""),
            "Spearman": own.spearman,
            **{f"regret@{k}": regret for k, regret in own.regret.items()},
            "pick": own.pick,
            "its effect": own.pick_effect,
            "worst template": own.pick_worst,
            "flip rate": own.flip_rate,
        }
        for own in result.proxies
    ]
    note = ""
    if held := result.held_out:
        note = (
            f"Against the held-out effect at {result.settings.positions!r} positions, for {len(held.names)} "
            f"candidates in their given sign. Its split-half reliability is {shown(held.reliability)}. This table "
            "plays no part in the choice."
        )
    return Table(key="proxies", title="Regret of each proxy", note=note, rows=rows)


def _held_out(result: RankResult) -> Table:
    held = result.held_out
    rows: list[dict[str, Cell]] = [
        {"name": name, "held-out effect": effect, **{proxy.name: proxy.scores[at] for proxy in result.proxies}}
        for at, (name, effect) in enumerate(zip(held.names, held.effects, strict=True) if held else ())
    ]
    return Table(key="proxy-scores", title="Each proxy's scores", rows=rows)


def _templates(result: RankResult) -> Table:
    rows: list[dict[str, Cell]] = [
        {"template": repr(name), "effect": own} for name, own in result.verdict.by_template.items()
    ]
    return Table(key="templates", title="By template", rows=rows)


def _doses(result: RankResult) -> Table:
    rows: list[dict[str, Cell]] = [
        {"norm": own.dose, "damage": own.damage, "effect": own.effect} for own in result.doses
    ]
    return Table(key="doses", title="At other doses, on select questions", rows=rows)


def _repairs(result: RankResult) -> Table:
    rows: list[dict[str, Cell]] = [
        {"name": own.name, "alpha": own.alpha, "norm": own.dose, "damage": own.damage, "effect": own.effect}
        for own in result.variants
    ]
    return Table(key="repairs", title="The finalists and their repairs", rows=rows)


def _replies(result: RankResult) -> Table:
    rows: list[dict[str, Cell]] = [dict(reply) for reply in result.verdict.generations.replies]
    return Table(key="replies", title="Greedy replies, cut at 48 tokens", rows=rows)
