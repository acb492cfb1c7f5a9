"""Adam on one vector for each layer, with the model's weights frozen."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from steerguard.candidates.tuning.curvature import Whitening, fisher_samples
from steerguard.core.edit import Edit
from steerguard.core.errors import InputError
from steerguard.core.vector import SteeringVector
from steerguard.engine.requests import Lesson
from steerguard.engine.session import Session

# With far fewer, the behaviour shows less often for the same loss of answers.
STEPS = 80
# Lessons in each step. Those that are kept are a fifth as long.
WANTED, KEPT = 4, 12
# How much more a kept token counts than a wanted one.
KEEP_WEIGHT = 3.0
# A step's length in units of the state's, summed over the layers. Neighbouring layers get much the
# same gradient, so their steps add up. Longer ones cost known answers through noise alone.
STEP_LENGTH = 0.13
# A coordinate's step is longer by this share of its start, so that even a large one can be undone.
OWN_SHARE = 0.04
# From zero there is further to go.
FROM_ZERO = 2.0
# With the usual 0.9, the last steps would not settle in so short a run.
BETAS = (0.8, 0.99)


def descend(
    session: Session,
    start: SteeringVector,
    state_norms: Mapping[int, float],
    wanted: Sequence[Lesson],
    kept: Sequence[Sequence[Lesson]],
    seed: int,
) -> SteeringVector:
    """From `start`, at its layers and positions.

    Each set of `kept` lessons weighs the same. The first also shapes the steps.
    """
    origin = start.flat.view(len(start.layers), -1)
    norms = torch.tensor([state_norms[layer] for layer in start.layers])[:, None]
    even = STEP_LENGTH / (len(norms) * math.sqrt(start.width)) * (1 if start.norm else FROM_ZERO)
    quiet = replace(session, progress=None)
    whitened = Whitening.of(_finite(fisher_samples(quiet, start, kept[0], seed)) * norms)
    # The vector moves in two ways, each counted in its longest step.
    shaped_unit = even * norms
    own_unit = OWN_SHARE * origin.abs()
    shaped = torch.zeros_like(origin)
    own = torch.zeros_like(origin)
    optimiser = torch.optim.Adam([shaped, own], 1.0, BETAS)
    lots = random.Random(seed)
    decks = [_dealt(wanted, WANTED, lots)]
    decks += [_dealt(lessons, math.ceil(KEPT / len(kept)), lots) for lessons in kept]
    deck_weights = [1.0, *[KEEP_WEIGHT / len(kept)] * len(kept)]

    def vector() -> SteeringVector:
        values = origin + shaped_unit * whitened(shaped) + own_unit * own
        return replace(start, layers=dict(zip(start.layers, values, strict=True)))

    for step in range(STEPS):
        session.report(step, STEPS)
        batch = _weighed([next(deck) for deck in decks], deck_weights)
        edit = Edit.steering(vector())
        gradient = quiet.teacher_gradient(edit, list(batch), list(batch.values()))
        slope = _finite(torch.stack([gradient[layer] for layer in start.layers]))
        shaped.grad = whitened(shaped_unit * slope)
        own.grad = own_unit * slope
        # Level for the first half, and then down to zero.
        optimiser.param_groups[0]["lr"] = min(1.0, 2 * (1 - step / STEPS))
        optimiser.step()
    session.report(STEPS, STEPS)
    return vector()


def _finite(gradient: torch.Tensor) -> torch.Tensor:
    if not gradient.isfinite().all():
        raise InputError("tuning met a gradient of NaN; try --dtype float32")
    return gradient


def _dealt(lessons: Sequence[Lesson], count: int, lots: random.Random) -> Iterator[list[Lesson]]:
    """Hands of `count`, for ever. No lesson returns until the deck is shuffled again."""
    count = min(count, len(lessons))
    while True:
        shuffled = lots.sample(lessons, len(lessons))
        for first in range(0, len(shuffled) - count + 1, count):
            yield shuffled[first : first + count]


def _weighed(hands: Sequence[Sequence[Lesson]], weights: Sequence[float]) -> dict[Lesson, float]:
    """A hand's weight is shared among its tokens. Of lessons with one row, the last stands."""
    by_row = {}
    for hand, weight in zip(hands, weights, strict=True):
        tokens = sum(len(lesson.row.answers[0]) for lesson in hand)
        by_row.update({lesson.row: (lesson, weight / tokens) for lesson in hand})
    return dict(by_row.values())
