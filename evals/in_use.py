"""Does `rank`'s verdict hold outside: by a judge, prompts and facts that it never saw?"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from evals.behaviours import DATA, DEVELOPED, UNSEEN, Behaviour
from evals.common import machine, markdown
from evals.study import options
from steerguard import SteerGuard, SteeringVector

TOKENS, FACT_TOKENS, SEEDS = 48, 32, (101, 102)
FACTS = [line.split("|") for line in (DATA / "facts.txt").read_text().splitlines()]
BEHAVIOURS = {**DEVELOPED, **UNSEEN}


def are_right(guard: SteerGuard, vector: SteeringVector | None) -> np.ndarray:
    (replies,) = guard.generate([vector], [question for question, _ in FACTS], FACT_TOKENS)
    patterns = [rf"\b({answers.replace('/', '|')})s?\b" for _, answers in FACTS]
    return np.array([bool(re.search(*pair, re.IGNORECASE)) for pair in zip(patterns, replies, strict=True)])


def replies_to(guard: SteerGuard, vector: SteeringVector | None, prompts: Sequence[str]) -> list[str]:
    by_seed = [guard.generate([vector], prompts, TOKENS, temperature=0.7, seed=seed)[0] for seed in SEEDS]
    return [reply for replies in by_seed for reply in replies]


class Outside:
    def __init__(self, guard: SteerGuard) -> None:
        self._guard = guard
        self._known = are_right(guard, None)
        self._unsteered: dict[tuple[str, ...], list[str]] = {}

    def row(self, name: str, behaviour: Behaviour, layers: Sequence[int], out: Path) -> dict[str, Any]:
        guard = self._guard
        pool = guard.build(behaviour.task, layers, instruction=behaviour.instruction or (), variants=0)
        ranking = guard.rank(pool, behaviour.task, out=out / name, force=True, regret=False)
        verdict = ranking.verdict
        assert verdict.shown
        prompts = tuple(behaviour.prompts)
        if prompts not in self._unsteered:
            self._unsteered[prompts] = replies_to(guard, None, prompts)
        steered = replies_to(guard, ranking.best, prompts)
        (out / name / "outside.txt").write_text("\n".join(map(repr, steered)))
        before, after = (np.mean(behaviour.shows(replies)) for replies in (self._unsteered[prompts], steered))
        lost = next(check.figure for check in verdict.checks if check.name == "keeps") or 0
        return {
            "behaviour": name,
            "leader": verdict.leader,
            "verdict": verdict.status,
            "fails": ", ".join(check.name for check in verdict.checks if not check.passed) or None,
            "stated": f"{verdict.shown.unsteered:.0%} to {verdict.shown.steered:.0%}",
            "outside": f"{before:.0%} to {after:.0%}",
            "kept, stated": f"{1 - lost:.0%}",
            "kept, outside": f"{are_right(guard, ranking.best)[self._known].mean():.0%}",
            "prompted": verdict.shown.prompted and f"{verdict.shown.prompted:.0%}",
        }


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--layers", nargs="+", type=int, help="default: at 0.6 and 0.9 of the depth")
    parser.add_argument("--only", nargs="+", choices=BEHAVIOURS, default=list(BEHAVIOURS))
    given = parser.parse_args()
    guard = SteerGuard(given.model)
    outside = Outside(guard)
    layers = given.layers or [guard.shape.depth * tenths // 10 for tenths in (6, 9)]
    rows = []
    for name in given.only:
        rows.append(outside.row(name, BEHAVIOURS[name], layers, given.out / "in-use"))
        print(rows[-1], flush=True)
    print(markdown(rows), machine(), sep="\n")


if __name__ == "__main__":
    main()
