"""Successive halving: score all on a few questions, keep the best quarter, triple the questions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

FINALISTS = 4
_FIRST_ROUND = 512


def schedule(entrants: int, questions: int, thorough: bool = False) -> list[tuple[int, int]]:
    """(questions seen, entrants kept) for each round. A small field starts with more."""
    rounds = []
    # An even count, so that both directions of a label are in it.
    seen = 2 * min(max(_FIRST_ROUND // (2 * entrants), 1), 10) * (4 if thorough else 1)
    while entrants > FINALISTS:
        entrants = max(math.ceil(entrants / 4), FINALISTS)
        rounds.append((min(seen, questions), entrants))
        seen *= 3
    return rounds


def race(
    entrants: int,
    questions: int,
    score: Callable[[Sequence[int], int], np.ndarray],
    thorough: bool = False,
) -> list[int]:
    """The finalists. `score(entrants, n)` gives mean effects on n questions; NaN drops one."""
    alive = list(range(entrants))
    for seen, keep in schedule(entrants, questions, thorough):
        means = score(alive, seen)
        order = [at for at in np.argsort(-means, kind="stable") if np.isfinite(means[at])]
        alive = sorted(alive[at] for at in order[:keep])
    return alive
