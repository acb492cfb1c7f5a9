"""The frontier of each way to get a behaviour, measured outside.

The usual recipe is CAA at the middle layer, as it comes. The other arms start from CAA at a layer
that suits the model, and climb the same damages.
"""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from evals.behaviours import Behaviour
from evals.common import Row, machine, markdown
from evals.in_use import BEHAVIOURS
from evals.outside import Outside
from evals.study import options
from steerguard import SteerGuard, SteeringVector

TRIED = ("food", "brevity", "bullets", "anger", "weather", "gloom", "apology", "numbers")
DAMAGES = (0.1, 0.2, 0.4)
# Tuning is compared with CAA where this share of replies show the behaviour, if both get so far.
EQUAL_SHARE = 0.5


class Point(NamedTuple):
    """Shares of the replies, and of the facts. Prompting's `kept` is NaN: it isn't measured."""

    shows: float
    good: float
    kept: float


# By arm. The dosed ones have a point for each of `DAMAGES`.
Frontiers = dict[str, list[Point]]


def frontiers(guard: SteerGuard, outside: Outside, behaviour: Behaviour, layer: int) -> Frontiers:
    def measured(vector: SteeringVector | None) -> Point:
        seen = outside.steered(behaviour, vector)
        kept = outside.kept(vector).mean() if vector else 1.0
        return Point(seen.shows.mean(), seen.is_good.mean(), kept)

    def climbed(vector: SteeringVector) -> list[Point]:
        return [measured(guard.dose([vector], damage)[0]) for damage in DAMAGES]

    usual, caa = (
        guard.build(behaviour.task, [block], ["caa"], variants=0)[0]
        for block in (guard.shape.depth // 2, layer)
    )
    prompted = outside.prompted(behaviour)
    return {
        "unsteered": [measured(None)],
        "prompting": [Point(prompted.shows.mean(), prompted.is_good.mean(), math.nan)],
        "the usual recipe": [measured(usual)],
        "CAA": climbed(caa),
        "the paper's repair": climbed(guard.fit([layer]).repair(caa, 1.0)),
        "tuned": climbed(guard.tune(caa, behaviour.task)),
    }


def mean_frontiers(found: Sequence[Frontiers]) -> list[Row]:
    rows: list[Row] = []
    for arm in found[0]:
        by_dose = list(zip(*(of_behaviour[arm] for of_behaviour in found), strict=True))
        damages = DAMAGES if len(by_dose) > 1 else [None]
        for damage, points in zip(damages, by_dose, strict=True):
            means = map(_mean_share, zip(*points, strict=True))
            shares = dict(zip(Point._fields, means, strict=True))
            rows.append({"arm": arm, "damage": damage, **shares})
    return rows


def _mean_share(shares: Sequence[float]) -> str | None:
    mean = fmean(shares)
    return None if math.isnan(mean) else f"{mean:.0%}"


def at_equal_share(found: Frontiers) -> Row:
    curves = {arm: found["unsteered"] + found[arm] for arm in ("CAA", "tuned")}
    reached = [max(point.shows for point in curve) for curve in curves.values()]
    share = min(EQUAL_SHARE, *reached)
    lost = {f"{arm} loses": f"{lost_at(share, curve):.0%}" for arm, curve in curves.items()}
    return {"share shown": f"{share:.0%}", **lost}


def lost_at(share: float, curve: Sequence[Point]) -> float:
    """The facts lost where the curve first gets to `share`, on a line between its points."""
    below, above = next(pair for pair in itertools.pairwise(curve) if pair[1].shows >= share)
    return 1 - float(np.interp(share, [below.shows, above.shows], [below.kept, above.kept]))


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--only", nargs="+", choices=BEHAVIOURS, default=TRIED)
    parser.add_argument("--layer", type=int, help="default: at 0.6 of the depth")
    given = parser.parse_args()
    guard = SteerGuard(given.model)
    outside = Outside(guard)
    layer = given.layer or guard.shape.depth * 6 // 10
    found = {}
    for name in given.only:
        found[name] = frontiers(guard, outside, BEHAVIOURS[name], layer)
        print(name, found[name], flush=True)
    losses = [{"behaviour": name, **at_equal_share(arms)} for name, arms in found.items()]
    tables = map(markdown, (mean_frontiers(list(found.values())), losses))
    print(*tables, machine(), sep="\n\n")


if __name__ == "__main__":
    main()
