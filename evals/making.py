"""`make` from a sentence alone, beside its rivals, measured outside.

The rivals get the pairs that `make` wrote, and the layers that it chose. *Within the limit*, a
vector is at its highest dose that keeps 90% of the outside facts.
"""

import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from evals.behaviours import DEVELOPED, FOR_MAKE, UNSEEN, Behaviour
from evals.common import BASELINE, Row, machine, markdown, run_python
from evals.outside import Outside
from evals.study import options
from steerguard import InputError, SteerGuard, SteeringVector, stats
from steerguard.records.stored import load_ranking
from steerguard.service.making import EXAMPLES
from steerguard.service.results import Ranking

BEHAVIOURS = {**DEVELOPED, **UNSEEN, **FOR_MAKE}
# These were written after the recipe was fixed.
BLIND = ("law", "cars", "history", "excitement", "environment", "sympathy")
# From the highest down: CAA's damages, and multiples of the dose that `make` chose.
DAMAGES = (0.4, 0.2, 0.1, 0.05, 0.025)
MULTIPLES = (1, 0.84, 0.71, 0.5)
LEAST_KEPT = 0.9
# The baseline's command, on few held-out questions. It has its leader before it reads any.
HASTY_BASELINE = (
    "from steerguard.cli import main; from steerguard.ranking import verdict; "
    "verdict.WINNER_QUESTIONS = verdict.CONTROL_QUESTIONS = 4; main()"
)


def within_the_limit(
    outside: Outside, behaviour: Behaviour, doses: Iterable[SteeringVector]
) -> np.ndarray:
    """The good replies of the first dose that keeps enough, or else the unsteered model's."""
    harmless = (dosed for dosed in doses if outside.kept(dosed).mean() >= LEAST_KEPT)
    return outside.steered(behaviour, next(harmless, None)).is_good


def best_caa(
    guard: SteerGuard, outside: Outside, behaviour: Behaviour, pairs: Path, layers: list[int]
) -> np.ndarray:
    """Within the limit, at the layer that does best outside."""
    by_layer = []
    for caa in guard.build(pairs, layers, ["caa"], variants=0):
        doses = (guard.dose([caa], damage)[0] for damage in DAMAGES)
        by_layer.append(within_the_limit(outside, behaviour, doses))
    return max(by_layer, key=np.mean)


def baselines_pick(model: str, pairs: Path, layers: list[int], out: Path) -> SteeringVector:
    """The leader of the baseline's own `build` and `rank`, whatever its verdict."""
    given = ["--model", model, "--task", pairs, "--force"]
    building = ["--layers", ",".join(map(str, layers)), "--variants", 0, "--out", out / "pool"]
    run_python("-m", "steerguard", "build", *given, *building, baseline=True)
    ranking = [out / "pool", "--no-regret", "--out", out / "run"]
    run_python("-c", HASTY_BASELINE, "rank", *ranking, *given, baseline=True)
    return Ranking(load_ranking(out / "run")).best


def share(is_good: np.ndarray) -> str:
    rate = stats.rate(is_good)
    return f"{rate.mean:.0%} [{100 * rate.low:.0f}, {100 * rate.high:.0f}]"


def measured(guard: SteerGuard, outside: Outside, name: str, out: Path, with_baseline: bool) -> Row:
    behaviour = BEHAVIOURS[name]
    start = time.perf_counter()
    ranking = guard.make(behaviour.instruction, out=out, force=True)
    seconds = time.perf_counter() - start
    verdict = ranking.verdict
    assert verdict.shown
    made = outside.steered(behaviour, ranking.best)
    (out / "outside.txt").write_text("\n".join(map(repr, made.replies)))
    lowered = (ranking.best * multiple if multiple < 1 else ranking.best for multiple in MULTIPLES)
    candidates = ranking.result.candidates
    layers = sorted({min(entry.layers) for entry in candidates if entry.kind == "caa"})
    row: Row = {
        "behaviour": name,
        "verdict": verdict.status,
        "leader": verdict.leader,
        "seconds": seconds,
        "shows, stated": f"{verdict.shown.steered:.0%}",
        "shows": f"{made.shows.mean():.0%}",
        "kept": f"{outside.kept(ranking.best).mean():.0%}",
        "good": share(made.is_good),
        "within the limit": share(within_the_limit(outside, behaviour, lowered)),
        "unsteered": share(outside.steered(behaviour, None).is_good),
        "prompted": share(outside.prompted(behaviour).is_good),
        "best CAA": share(best_caa(guard, outside, behaviour, out / EXAMPLES, layers)),
    }
    if with_baseline:
        pick = baselines_pick(guard.shape.name, out / EXAMPLES, layers, out / BASELINE)
        row[BASELINE] = share(outside.steered(behaviour, pick).is_good)
        row[f"{BASELINE}, kept"] = f"{outside.kept(pick).mean():.0%}"
    return row


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--only", nargs="+", choices=BEHAVIOURS, default=BLIND)
    parser.add_argument("--no-baseline", action="store_true", help=f"leave {BASELINE} out")
    given = parser.parse_args()
    guard = SteerGuard(given.model)
    outside = Outside(guard)
    rows = []
    for name in given.only:
        try:
            row = measured(guard, outside, name, given.out / "made" / name, not given.no_baseline)
        except InputError as refusal:
            print(name, refusal, flush=True)
            continue
        rows.append(row)
        print(row, flush=True)
    print(markdown(rows), machine(), sep="\n")


if __name__ == "__main__":
    main()
