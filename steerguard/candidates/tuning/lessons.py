"""Correct a lesson before it is learnt, so that the pupil does better than its teacher."""

import functools
import math

import torch

from steerguard.engine.requests import Lesson
from steerguard.engine.text import Codec, Row
from steerguard.evaluation.keeps import names_answer
from steerguard.tasks import Item

# Each token of a kept answer is taught to lead its nearest rival by this many nats, before cooling.
# One that barely leads would flip at the least push, so it is not enough to leave it as it is.
FIRM_LEAD = 2.0
# A word that a reply has used already loses this many nats. A vector that raises a word would
# otherwise raise it again and again. A repeat of which the teacher is sure still leads.
REPEAT_PENALTY = 3.0
# Shorter words are mostly grammar. Words that share their first letters count as one.
SHORTEST_WORD, STEM = 4, 5
# An instruction's vector also raises its verb. One that only leads to a subject counts as used.
LEADING_VERBS = frozenset({"bring", "include", "incorporate", "mention", "relate", "weave"})
# A constant vector can't tell which word its teacher will raise where. So it hedges, and its
# replies come out as if sampled too hot. Forecasts are cooled to this temperature, to offset that.
COOLED_TO = 0.6


def to_the_answer(codec: Codec, item: Item, lesson: Lesson) -> Lesson | None:
    """None if the reply doesn't name it."""
    (reply,) = lesson.row.answers
    if not names_answer(item, codec.text(reply)):
        return None
    length = next(n for n in range(len(reply) + 1) if names_answer(item, codec.text(reply[:n])))
    return Lesson(Row(lesson.row.prompt, (reply[:length],)), lesson.forecast[:, :length])


def firmer(lesson: Lesson) -> Lesson:
    """Of a greedy reply, whose own token comes first in each step's forecast."""
    added = torch.zeros_like(lesson.forecast[1])
    written, rival = lesson.forecast[1].T[:2]
    added[:, 0] = (rival * math.exp(FIRM_LEAD) - written).clamp(min=0)
    return _shifted(lesson, added)


def less_repetitive(codec: Codec, lessons: list[Lesson], instruction: str) -> list[Lesson]:
    verbs = {verb[:STEM] for verb in LEADING_VERBS.intersection(instruction.casefold().split())}

    @functools.cache
    def stem(token: int) -> str | None:
        word = codec.text([token]).strip().casefold()
        return word[:STEM] if len(word) >= SHORTEST_WORD and word.isalpha() else None

    def corrected(lesson: Lesson) -> Lesson:
        (reply,) = lesson.row.answers
        tokens, probabilities = lesson.forecast
        is_repeat = []
        for step, likeliest in enumerate(tokens.long().tolist()):
            used = {*verbs, *map(stem, reply[:step])} - {None}
            is_repeat.append([stem(token) in used for token in likeliest])
        lost = probabilities * torch.tensor(is_repeat) * (1 - math.exp(-REPEAT_PENALTY))
        return _shifted(lesson, -lost)

    return list(map(corrected, lessons))


def cooled(lesson: Lesson) -> Lesson:
    """Nothing is left for the tokens that its forecast doesn't list."""
    tokens, probabilities = lesson.forecast
    sharper = (probabilities.log() / COOLED_TO).softmax(-1)
    return Lesson(lesson.row, torch.stack([tokens, sharper]))


def _shifted(lesson: Lesson, added: torch.Tensor) -> Lesson:
    """With `added` [step, token] on its probabilities. The total, with unlisted tokens, stays 1."""
    tokens, probabilities = lesson.forecast
    total = 1 + added.sum(1, keepdim=True)
    return Lesson(lesson.row, torch.stack([tokens, (probabilities + added) / total]))
