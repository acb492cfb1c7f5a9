"""A scale on which texts that lack a behaviour lie at 0, and those that have it at 1."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# One text's features, as [part, feature]. A part is a token, or else the whole text.
Parts = np.ndarray

# A text stands where its few most telling parts do. Its mean would drown a brief mention.
TELLING = 3
# Where each side has words of its own, as two tones do, the two gaps are within this ratio.
CLEARLY = 1.25
# In place of a zero to divide by, where the two sides are alike.
TINY = 1e-12


@dataclass(frozen=True)
class Axis:
    """Along `direction`, the two sides of its fit reach `lacking` and `having`, on average."""

    direction: np.ndarray
    lacking: float
    having: float

    @classmethod
    def by_presence(cls, having: Sequence[Parts], lacking: Sequence[Parts]) -> "Axis":
        """It looks for something that the behaviour adds."""
        return cls._along(_centre(having) - _centre(lacking), having, lacking)

    @classmethod
    def either_way(cls, having: Sequence[Parts], lacking: Sequence[Parts]) -> "Axis":
        """Or for something that it leaves out, if that sets the sides clearly further apart."""
        presence = cls.by_presence(having, lacking)
        absence = cls._along(-presence.direction, having, lacking)
        return absence if absence._gap > CLEARLY * presence._gap else presence

    @classmethod
    def _along(
        cls, direction: np.ndarray, having: Sequence[Parts], lacking: Sequence[Parts]
    ) -> "Axis":
        return cls(direction, _reach(lacking, direction).mean(), _reach(having, direction).mean())

    @property
    def is_by_presence(self) -> bool:
        return self.having > self.lacking

    @property
    def _gap(self) -> float:
        return abs(self.having - self.lacking)

    def places(self, texts: Sequence[Parts]) -> np.ndarray:
        return (_reach(texts, self.direction) - self.lacking) / (self.having - self.lacking or TINY)

    def likeness_to(self, text: Parts) -> float:
        """The cosine between a text and the way from 0 to 1."""
        way = self.direction * np.sign(self.having - self.lacking)
        centre = _centre([text])
        return float(centre @ way / (np.linalg.norm(centre) * np.linalg.norm(way) or TINY))


def _centre(texts: Sequence[Parts]) -> np.ndarray:
    return np.mean([parts.mean(0) for parts in texts], axis=0)


def _reach(texts: Sequence[Parts], direction: np.ndarray) -> np.ndarray:
    return np.array([np.sort(parts @ direction)[-TELLING:].mean() for parts in texts], dtype=float)
