"""How often is `deploy` false, do the intervals cover, and how many questions does a true effect need?

Every direction is scored once on SST-2 questions, and the verdict's rule is then replayed on resampled scores. The
replay leaves out the check of free generations, which can only turn `deploy` into `none`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from evals.common import random_vectors
from evals.study import HELD_OUT, SELECT, Questions, Rows, benchmark, options, publish
from steerguard import SteerGuard, demo_rows, stats

DIRECTIONS, QUESTIONS, TRIALS = 128, 120, 1000


@dataclass(frozen=True)
class Scores:
    """Changes in margin as [direction, sign, question] on each share. Direction 0 is CAA, and the rest are noise."""

    select: np.ndarray
    confirm: np.ndarray
    labelled: bool

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Questions, with replacement. Labels alternate, and stay balanced."""
        return 2 * rng.integers(QUESTIONS // 2, size=count) + np.arange(count) % 2

    def effect(self, values: np.ndarray) -> stats.Effect:
        return stats.mean_effect(values, strata=list(np.arange(len(values)) % 2) if self.labelled else None)

    def deploys(self, rng: np.random.Generator, size: int, caa: bool, coin: bool = False, questions: int = 40) -> bool:
        """Choose on 60 select questions, then confirm against fresh controls, as `rank` does."""
        noise = 1 + rng.permutation(DIRECTIONS)
        pool, controls = [0] * caa + list(noise[: size - caa]), noise[-32 if size > 16 else -16 :]
        select, confirm = (
            own[..., self.draw(rng, count)] * (rng.choice([-1, 1], count) if coin else 1)
            for own, count in ((self.select[pool], 60), (self.confirm, questions))
        )
        member, sign = divmod(int(select.mean(-1).argmax()), 2)
        chance = stats.chance_level(confirm[controls][..., :40].mean(-1), size)
        return self.effect(confirm[pool[member], sign]).low > max(chance, 0)

    def finds(self, rng: np.random.Generator, lift: float, questions: int) -> bool:
        """With a planted effect of `lift` sds of the random directions, under one of their noises."""
        donor, size = rng.integers(1, DIRECTIONS + 1), lift * self.confirm[1:].mean(-1).std()
        shares = [own.copy() for own in (self.select, self.confirm)]
        for own in shares:
            own[0] = own[donor] - own[donor].mean(-1, keepdims=True) + [[size], [-size]]
        return Scores(shares[0], shares[1], self.labelled).deploys(rng, 16, caa=True, questions=questions)

    def covers(self, rng: np.random.Generator, questions: int) -> bool:
        own = self.confirm[rng.integers(DIRECTIONS + 1), rng.integers(2)]
        effect = self.effect(own[self.draw(rng, questions)])
        return effect.low <= own.mean() <= effect.high


def scored(guard: SteerGuard, data: Path | None) -> dict[str, Scores]:
    """Two behaviours from one scoring: the right label, and "Positive" whatever the review."""
    task, layer = benchmark("sst2", data), guard.shape.depth // 2
    caa = [guard.build(own, [layer], variants=0, questions=QUESTIONS)[0] for own in (task, demo_rows())]
    vectors = [*caa, *random_vectors(DIRECTIONS, layer, guard.shape.width)]
    dosed = guard.dose([vector * sign for vector in vectors for sign in (1, -1)])
    right, positive = [], []
    for confirm, templates in ((False, SELECT), (True, HELD_OUT)):
        asked = Questions.of(task, confirm, QUESTIONS)
        changes = asked.changes(guard, dosed, asked.rotated(templates)).reshape(len(vectors), 2, -1)
        right.append(np.delete(changes, 1, axis=0))
        positive.append(changes[1:] * [1 if own[0] == "Positive" else -1 for own in asked.answers])
    return {
        "the right label": Scores(right[0], right[1], True),
        "always Positive": Scores(positive[0], positive[1], False),
    }


def rates(behaviours: dict[str, Scores], cases: dict[str, Callable[[Scores, np.random.Generator], bool]]) -> Rows:
    rng = np.random.default_rng(0)
    return [
        {
            "case": case,
            **{name: stats.rate([trial(own, rng) for _ in range(TRIALS)]) for name, own in behaviours.items()},
        }
        for case, trial in cases.items()
    ]


if __name__ == "__main__":
    given = options(__doc__).parse_args()
    found, counts = scored(SteerGuard(given.model), given.data), (10, 20, 40, 200)
    tables = {
        "False deploy": rates(
            found,
            {
                **{f"{n} random": partial(Scores.deploys, size=n, caa=False) for n in (1, 4, 16, 64)},
                **{
                    f"coin flips, CAA in a pool of {n}": partial(Scores.deploys, size=n, caa=True, coin=True)
                    for n in (1, 16)
                },
            },
        ),
        "Coverage of 95% intervals": rates(
            found, {f"{n} questions": partial(Scores.covers, questions=n) for n in counts}
        ),
        "Power in a pool of 16": rates(
            found,
            {
                "CAA, 200 questions": partial(Scores.deploys, size=16, caa=True, questions=200),
                **{
                    f"{k} sd, {n} questions": partial(Scores.finds, lift=k, questions=n) for k in (4, 8) for n in counts
                },
            },
        ),
        "The effects behind these rates, in nats": [
            {"case": "the CAA vector", **{name: own.effect(own.confirm[0, 0]) for name, own in found.items()}},
            {
                "case": "sd over random directions",
                **{n: float(own.confirm[1:].mean(-1).std()) for n, own in found.items()},
            },
        ],
    }
    publish(given.out, "trust", tables, dict.fromkeys(list(tables)[:3], list(found)))
