"""What a judge is, and how its numbers become yes or no."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steerguard.core.hashing import digest
from steerguard.engine.session import Session
from steerguard.tasks import Item

# Of a probability, a reply shows the behaviour from here up.
EVEN = 0.5


class Said(NamedTuple):
    item: Item
    text: str


class Judge(ABC):
    """`name` tells it from any other, and holds no secret."""

    name: str
    unit = "probability"
    # A rule, such as a word list, says what the behaviour is. A model only guesses, so it must
    # prove itself on the task's pairs.
    is_rule = False
    # Whether its answers are saved with the run, because they cost money or may not repeat.
    is_saved = False
    # A value that is less than this over the bar only hints at the behaviour.
    doubt = 0.0

    @abstractmethod
    def values(self, replies: Sequence[Said]) -> list[float]:
        """Higher where the behaviour shows more."""

    def bar(self, unsteered: np.ndarray) -> float:
        """The least value at which a reply shows it, given the values of some unsteered ones."""
        return EVEN

    def subject_weights(self, words: Sequence[str]) -> np.ndarray:
        """How far each of many words belongs to the subject that it looks for. All 0 if none."""
        return np.zeros(len(words))

    def check(self) -> None:  # noqa: B027
        """Refuse now what could not judge later."""


class Judged:
    """A judge in one run. It sees each reply once, and in batches."""

    def __init__(self, judge: Judge, session: Session, unsteered: Sequence[Said] = ()) -> None:
        self.judge = judge
        self._session = session
        self._known: dict[Said, float] = {}
        self.bar = judge.bar(self.values(unsteered))

    def values(self, replies: Sequence[Said]) -> np.ndarray:
        new = [reply for reply in dict.fromkeys(replies) if reply not in self._known]
        if new:
            self._known.update(zip(new, self._asked(new), strict=True))
        return np.array([self._known[reply] for reply in replies], dtype=float)

    def shows(self, replies: Sequence[Said]) -> np.ndarray:
        return self.values(replies) >= self.bar + self.judge.doubt

    def hints(self, replies: Sequence[Said]) -> np.ndarray:
        """Which show it at least faintly: enough to learn from, but not for a verdict."""
        return self.values(replies) >= self.bar

    def _asked(self, replies: Sequence[Said]) -> list[float]:
        if not self.judge.is_saved:
            return self.judge.values(replies)
        contents = digest([(reply.item.prompt.text, reply.text) for reply in replies])
        key = ("judge", self.judge.name, contents)
        return list(self._session.remembered(key, lambda: self.judge.values(replies)))
