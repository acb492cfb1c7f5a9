"""The default judge, fitted to a task's pairs. It reads a reply's length, characters or meaning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import scipy

from steerguard.core.errors import InputError
from steerguard.engine.text_models import sentence_encoder
from steerguard.evaluation.judges.axis import Axis, Parts
from steerguard.evaluation.judges.base import EVEN, Judge, Said
from steerguard.evaluation.judges.pairs import Pairs

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# Characters are counted in this many bins, by their code.
CHARACTER_BINS = 1021
# Length is a cue if it alone is this accurate.
LENGTH_ACCURACY = 0.85
# Characters that are this accurate tell a format or a script, and the encoder isn't needed.
FORMAT_ACCURACY = 0.98
FOLDS = 5
# On a scale from the rejected replies (0) to the chosen ones (1), the bar is the middle. Where
# the rejected ones are an opposite, plain replies lie near it, and the bar must clear them.
MIDDLE, CLEARANCE, HIGHEST_BAR, ALREADY_SHOWN = 0.5, 0.3, 0.8, 0.7
STEEPNESS = 8
# A subject has this many words that stand this many deviations above the usual one. They reached
# 7 to 10 for five subjects, and 3 to 5 for four tones, which colour many words a little.
SUBJECT_WORDS, STANDING_OUT = 10, 6

Features = Callable[[Sequence[str]], list[Parts]]
AxisFit = Callable[[Sequence[Parts], Sequence[Parts]], Axis]


@dataclass(frozen=True)
class Cue:
    """An axis in some features of a text. `accuracy` is on pairs left out of the fit.

    A reply is on the chosen side from `bar`, and plainly there from `plain_bar`.
    """

    name: str
    features: Features
    axis: Axis
    accuracy: float
    plain_bar: float
    bar: float = MIDDLE

    @classmethod
    def fit(
        cls,
        name: str,
        features: Features,
        chosen: Sequence[str],
        rejected: Sequence[str],
        axis_of: AxisFit = Axis.by_presence,
    ) -> "Cue":
        having = features(chosen)
        lacking = features(rejected)
        folds = np.arange(len(chosen)) % FOLDS
        right = 0
        for fold in range(FOLDS):
            is_out = folds == fold
            axis = axis_of(_where(having, ~is_out), _where(lacking, ~is_out))
            right += (axis.places(_where(having, is_out)) > MIDDLE).sum()
            right += (axis.places(_where(lacking, is_out)) <= MIDDLE).sum()
        axis = axis_of(having, lacking)
        plain_bar = _plain_bar(axis.places(having), axis.places(lacking))
        return cls(name, features, axis, right / (2 * len(chosen)), plain_bar)

    def places(self, texts: Sequence[str]) -> np.ndarray:
        return self.axis.places(self.features(texts))

    def clearing(self, unsteered: Sequence[str]) -> "Cue":
        usual = float(np.median(self.places(unsteered)))
        if usual >= ALREADY_SHOWN:
            return self
        return replace(self, bar=float(np.clip(usual + CLEARANCE, MIDDLE, HIGHEST_BAR)))


class FittedJudge(Judge):
    """A reply shows the behaviour if it is on the chosen side of every cue."""

    def __init__(self, pairs: Pairs, unsteered: Sequence[Said]) -> None:
        chosen = [reply.text.strip() for reply in pairs.chosen]
        rejected = [reply.text.strip() for reply in pairs.rejected]
        usual = [reply.text.strip() for reply in unsteered]
        length = Cue.fit("length", _lengths, chosen, rejected)
        self._cues = []
        if length.accuracy >= LENGTH_ACCURACY and (pairs.are_shorter or pairs.are_longer):
            self._cues.append(length)
        content = Cue.fit("characters", _characters, chosen, rejected)
        # Texts of other lengths differ in their characters whatever they say.
        if self._cues or content.accuracy < FORMAT_ACCURACY:
            # A shorter reply leaves much out, whatever else it does.
            axis_of = Axis.by_presence if self._cues else Axis.either_way
            content = Cue.fit("meaning", _meanings, chosen, rejected, axis_of)
        is_only_shorter = (
            self._cues and pairs.are_shorter and not _carries(content, chosen, rejected)
        )
        if not is_only_shorter:
            self._cues.append(content.clearing(usual))
        self.name = " and ".join(cue.name for cue in self._cues)
        self.accuracy = max(cue.accuracy for cue in self._cues)
        if meaning := self._meaning:
            lead = max(meaning.plain_bar - meaning.bar, 0)
            self.doubt = float(scipy.special.expit(STEEPNESS * lead)) - EVEN

    def likeness_to(self, sentence: str) -> float | None:
        """The cosine between what it looks for and a sentence, if meaning is all that it reads."""
        if not self._meaning:
            return None
        (tokens,) = _meanings([sentence])
        return self._meaning.axis.likeness_to(tokens)

    def subject_weights(self, words: Sequence[str]) -> np.ndarray:
        if len(words) > SUBJECT_WORDS and self._meaning and self._meaning.axis.is_by_presence:
            places = self._meaning.places(words)
            lead = np.sort(places)[-SUBJECT_WORDS] - np.median(places)
            if lead > STANDING_OUT * scipy.stats.median_abs_deviation(places, scale="normal"):
                return places
        return super().subject_weights(words)

    @property
    def _meaning(self) -> Cue | None:
        """The cue, if meaning is all that it reads."""
        cue, *others = self._cues
        return cue if cue.features is _meanings and not others else None

    def values(self, replies: Sequence[Said]) -> list[float]:
        texts = [reply.text.strip() for reply in replies]
        leads = np.min([cue.places(texts) - cue.bar for cue in self._cues], axis=0)
        return (scipy.special.expit(STEEPNESS * leads) * [bool(text) for text in texts]).tolist()


def _plain_bar(chosen: np.ndarray, rejected: np.ndarray) -> float:
    """Halfway from a high rejected reply to the usual chosen one that has the behaviour.

    Steering also raises words that are merely near it. Those would pass the middle where the
    rejected replies scatter widely, or where many chosen ones lack the behaviour.
    """
    having = chosen[chosen > MIDDLE]
    if not having.size:
        return MIDDLE
    high = np.median(rejected) + scipy.stats.median_abs_deviation(rejected, scale="normal")
    # Past the middle, the rejected replies often have the behaviour themselves.
    return float(min(high, MIDDLE) + having.mean()) / 2


def _where(texts: Sequence[Parts], is_wanted: np.ndarray) -> list[Parts]:
    return list(compress(texts, is_wanted))


def _carries(cue: Cue, short: Sequence[str], long: Sequence[str]) -> bool:
    """Whether the short replies have content of their own, that takes a long one to their side."""
    joined = [f"{brief} {wordy}" for brief, wordy in zip(short, long, strict=True)]
    return bool(cue.places(joined).mean() >= MIDDLE)


def _lengths(texts: Sequence[str]) -> list[Parts]:
    return [np.array([[len(text)]], dtype=float) for text in texts]


def _characters(texts: Sequence[str]) -> list[Parts]:
    """The root of each one's share, so that a rare mark weighs more than its count."""
    shares = np.zeros((len(texts), CHARACTER_BINS))
    for row, text in zip(shares, texts, strict=True):
        np.add.at(
            row, [ord(character) % CHARACTER_BINS for character in text], 1 / max(len(text), 1)
        )
    return list(np.sqrt(shares)[:, None])


def _meanings(texts: Sequence[str]) -> list[Parts]:
    """A part for each token."""
    try:
        encoder = sentence_encoder(ENCODER)
    except InputError as error:
        raise InputError(
            f"the default judge needs one download of 90 MB, or else name a --judge: {error}"
        ) from None
    return [states.numpy() for states in encoder.token_states(texts)]
