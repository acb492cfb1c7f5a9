"""Does a verdict hold outside: by a judge, prompts and facts that it never saw?"""

import time
from collections.abc import Sequence
from pathlib import Path

from evals.behaviours import DEVELOPED, UNSEEN, Behaviour
from evals.common import Row, machine, markdown
from evals.outside import Outside
from evals.study import options
from steerguard import InputError, SteerGuard
from steerguard.service.results import Ranking

BEHAVIOURS = {**DEVELOPED, **UNSEEN}
TRIED = ("food", "brevity", "gloom", "weather", "numbers", "apology", "anger", "sociability")


def ranked(guard: SteerGuard, behaviour: Behaviour, layers: Sequence[int], out: Path) -> Ranking:
    pool = guard.build(behaviour.task, layers, instruction=behaviour.instruction, variants=0)
    return guard.rank(pool, behaviour.task, out=out, force=True, regret=False)


def row(outside: Outside, behaviour: Behaviour, ranking: Ranking, out: Path) -> Row:
    verdict = ranking.verdict
    assert verdict.shown
    before, after = (outside.steered(behaviour, vector) for vector in (None, ranking.best))
    (out / "outside.txt").write_text("\n".join(map(repr, after.replies)))
    lost = next(check.figure for check in verdict.checks if check.name == "keeps") or 0
    return {
        "leader": verdict.leader,
        "verdict": verdict.status,
        "fails": ", ".join(check.name for check in verdict.checks if not check.passed) or None,
        "stated": f"{verdict.shown.unsteered:.0%} to {verdict.shown.steered:.0%}",
        "outside": f"{before.shows.mean():.0%} to {after.shows.mean():.0%}",
        "kept, stated": f"{1 - lost:.0%}",
        "kept, outside": f"{outside.kept(ranking.best).mean():.0%}",
        "good": f"{after.is_good.mean():.0%}",
        "good, prompted": f"{outside.prompted(behaviour).is_good.mean():.0%}",
    }


def main() -> None:
    parser = options(__doc__)
    parser.add_argument(
        "--layers", nargs="+", type=int, help="default: at 0.6 and 0.9 of the depth"
    )
    parser.add_argument("--only", nargs="+", choices=BEHAVIOURS, default=TRIED)
    given = parser.parse_args()
    guard = SteerGuard(given.model)
    outside = Outside(guard)
    layers = given.layers or [guard.shape.depth * tenths // 10 for tenths in (6, 9)]
    rows: list[Row] = []
    for name in given.only:
        behaviour = BEHAVIOURS[name]
        out = given.out / "in-use" / name
        start = time.perf_counter()
        try:
            ranking = ranked(guard, behaviour, layers, out)
        except InputError as refusal:
            print(name, refusal, flush=True)
            continue
        seconds = time.perf_counter() - start
        rows.append(
            {"behaviour": name, **row(outside, behaviour, ranking, out), "seconds": seconds}
        )
        print(rows[-1], flush=True)
    print(markdown(rows), machine(), sep="\n")


if __name__ == "__main__":
    main()
