"""What the two ways of scoring share: every edit meets every question, beside no steering."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steerguard.core.edit import BASELINE, Edit
from steerguard.engine.session import Line, Session
from steerguard.evaluation.questions import QuestionSet
from steerguard.tasks import Item

# A score's parts: the margin, or the judge's number; 1 if the behaviour shows; and with a margin,
# the probability of the matching answer, and that of all answers.
PARTS = VALUE, SHOWS, MATCHING, VALID = range(4)

Batch = tuple[Sequence[Edit], QuestionSet]


class Asking(NamedTuple):
    """One question, put once under one edit."""

    edit: Edit
    item: Item
    template: str
    turn: int


def askings(edits: Sequence[Edit], questions: QuestionSet) -> list[Asking]:
    """In the order [edit, question, turn]."""
    return [
        Asking(edit, item, questions.templates[template], turn)
        for edit in edits
        for item, templates in zip(questions.sample.items, questions.grid, strict=True)
        for turn, template in enumerate(templates)
    ]


@dataclass(frozen=True)
class Scores:
    """`steered` is [edit, question, turn, part], and `baseline` the same without the first axis."""

    steered: np.ndarray
    baseline: np.ndarray

    def changes(self, part: int = VALUE) -> np.ndarray:
        return self.steered[..., part] - self.baseline[..., part]


class Scorer(ABC):
    session: Session
    unit: str

    @abstractmethod
    def parts(self, asked: Sequence[Asking]) -> np.ndarray:
        """[asking, part]."""

    def lines(self, asked: Sequence[Asking]) -> list[Line]:
        """The replies that `parts` would have written."""
        return []

    def changes(self, edits: Sequence[Edit], questions: QuestionSet) -> np.ndarray:
        return self.scores((edits, questions))[0].changes()

    def scores(self, *batches: Batch) -> list[Scores]:
        """Several batches go in one call, so that they share their prompts and their passes."""
        by_batch = [askings([BASELINE, *edits], questions) for edits, questions in batches]
        flat = self.parts([asking for asked in by_batch for asking in asked])
        ends = np.cumsum(list(map(len, by_batch)))
        scores = []
        for parts, (_, questions) in zip(np.split(flat, ends[:-1]), batches, strict=True):
            by_edit = parts.reshape(-1, *questions.grid.shape, len(PARTS))
            scores.append(Scores(by_edit[1:], by_edit[0]))
        return scores
