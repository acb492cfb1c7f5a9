"""The margin between a question's fixed answers. It is cheap, and good for a shortlist."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from steerguard.core.edit import Edit
from steerguard.engine.requests import Cell
from steerguard.engine.session import Session
from steerguard.engine.text import Row
from steerguard.evaluation.questions import QuestionSet
from steerguard.evaluation.rows import lead, row_of
from steerguard.evaluation.scoring import (
    MATCHING,
    PARTS,
    SHOWS,
    VALID,
    VALUE,
    Asking,
    Scorer,
    askings,
)
from steerguard.tasks import Item, Task


def margin_weights(row: Row) -> np.ndarray:
    """Times the answers' log-probabilities, they give the matching one's less its rivals' mean.

    Each answer is scaled to the mean length, so that making all text less likely moves nothing.
    """
    lengths = np.array(list(map(len, row.answers)))
    rivals = len(lengths) - 1
    signs = np.array([1.0, *[-1 / rivals] * rivals])
    return signs * lengths.mean() / lengths


class MarginScorer(Scorer):
    """With `whole_replies` the end of the turn counts too. A label may be followed by anything."""

    unit = "nats"

    def __init__(self, session: Session, task: Task, whole_replies: bool) -> None:
        self.session = session
        self._task = task
        self._ending = session.codec.end_of_turn if whole_replies else ()
        self.row = functools.cache(self._row)
        self._weights = functools.cache(margin_weights)

    def parts(self, asked: Sequence[Asking]) -> np.ndarray:
        cells = self._cells(asked)
        scores = self.session.score(cells)
        log_probs = np.full((len(cells), max(map(len, scores))), -np.inf)
        parts = np.empty((len(cells), len(PARTS)))
        for index, ((_, row), by_answer) in enumerate(zip(cells, scores, strict=True)):
            log_probs[index, : len(by_answer)] = by_answer
            parts[index, VALUE] = self._weights(row) @ by_answer
        parts[:, SHOWS] = lead(log_probs.T) > 0
        parts[:, MATCHING] = np.exp(log_probs[:, 0])
        parts[:, VALID] = np.exp(log_probs).sum(1)
        return parts

    def leads(self, asked: Sequence[Asking]) -> np.ndarray:
        """Of each matching answer over its best rival. They cost less than the `parts`."""
        return np.array(list(map(lead, self.session.contrasts(self._cells(asked)))))

    def gradient(self, edit: Edit, questions: QuestionSet) -> dict[int, torch.Tensor]:
        """Of the mean margin, with respect to the vector that `edit` adds at each layer."""
        rows = [self.row(asking.item, asking.template) for asking in askings([edit], questions)]
        shares = questions.weights.repeat(questions.turns) / questions.turns
        weights = [
            (share * self._weights(row)).tolist() for row, share in zip(rows, shares, strict=True)
        ]
        return self.session.gradient([(edit, row) for row in rows], weights)[edit]

    def _cells(self, asked: Sequence[Asking]) -> list[Cell]:
        return [(asking.edit, self.row(asking.item, asking.template)) for asking in asked]

    def _row(self, item: Item, template: str) -> Row:
        row = row_of(self.session, self._task, item, template)
        return Row(row.prompt, tuple(answer + self._ending for answer in row.answers))
