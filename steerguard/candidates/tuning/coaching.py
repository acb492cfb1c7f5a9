"""A better teacher for a subject: it opens plainly, and then seeks out the subject's words.

A vector strong enough to force a subject also spoils the sentences around it, and the pupil learns
both. So the vector is weakened, and the judge's own words make up for it. A tone gets no such
teacher, since its words would please the judge without making the tone.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from steerguard.candidates.tuning.teachers import Teacher
from steerguard.engine.jobs.types import Favour
from steerguard.engine.requests import Lesson
from steerguard.engine.text import Codec
from steerguard.evaluation.judges.base import Judge

# Tokens written unsteered. They tie a reply to its prompt, and hold most answers to closed ones.
PLAIN_OPENING = 8
# What a telling word gains, and the share of that which is left after each one that is used.
NATS, FADING = 5.0, 0.6
# As shares of the most telling word's weight: where a word starts to gain, and where it gains all.
# In English that is about the 300th word and the 100th.
SOMEWHAT, FULLY = 1 / 3, 1 / 2
# Shorter ones are mostly pieces of other words.
SHORTEST_WORD = 3


def coached(teacher: Teacher, codec: Codec, judge: Judge, seen: Sequence[Lesson]) -> Teacher | None:
    """`teacher` is a vector alone. None unless the judge finds a subject in the words `seen`."""
    nats = _nats_by_token(codec, judge, _words_in(codec, seen))
    if not nats:
        return None
    favour = Favour(
        tokens=list(nats), nats=list(nats.values()), first_step=PLAIN_OPENING, fading=FADING
    )
    name = f"{teacher.name}, with the judge's words"
    return replace(teacher.gentler(), name=name, favour=favour)


def _words_in(codec: Codec, lessons: Sequence[Lesson]) -> list[str]:
    """All that their writers thought of. Judging the whole vocabulary would take too long."""
    tokens = {int(token) for lesson in lessons for token in lesson.forecast[0].unique()}
    words = {codec.text([token]).strip().casefold() for token in tokens}
    return sorted(word for word in words if word.isalpha() and len(word) >= SHORTEST_WORD)


def _nats_by_token(codec: Codec, judge: Judge, words: Sequence[str]) -> dict[int, float]:
    weights = judge.subject_weights(words)
    most = weights.max(initial=0)
    if not most:
        return {}
    gains = np.interp(weights / most, (SOMEWHAT, FULLY), (0, NATS))
    return {
        tokens[0]: float(gain)
        for word, gain in zip(words, gains, strict=True)
        if gain
        for tokens in sorted(codec.spellings(word))
        if len(tokens) == 1
    }
