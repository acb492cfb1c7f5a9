"""Turn the outputs of passes into scores, whichever scorer laid the passes out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch

from steerguard.engine.jobs.heads import Head
from steerguard.engine.jobs.types import UNEDITED, Cell, ScoreRequest


class Reading:
    """One answer under one edit. Its token i is predicted at `places[i]` of a pass's outputs."""

    def __init__(self, edit: int, row: int, answer: int, places: Sequence[int]) -> None:
        self.edit = edit
        self.row = row
        self.answer = answer
        self.places = places


class Reader:
    """Sums log-probabilities over each answer, into `sums[cell][answer]`.

    A scorer is a function of (forward, request, size, reader). It calls `take` for each pass, with
    a row's unedited cell no later than its others, and `forget_rows` when it has finished some.
    """

    differentiates = False

    def __init__(self, request: ScoreRequest, head: Head) -> None:
        self.rows = request["rows"]
        self.head = head
        self.sums: dict[Cell, list[float]] = {}
        for edit, row in request["cells"]:
            self.sums[edit, row] = [0.0] * len(self.rows[row]["answers"])

    def take(self, outputs: torch.Tensor, readings: list[Reading]) -> bool:
        """Returns whether all the values are numbers. A later `take` replaces those that aren't."""
        values = self.token_values(outputs, readings).cpu().double()
        lengths = torch.tensor([len(reading.places) for reading in readings])
        sums = torch.zeros(len(readings), dtype=torch.float64)
        sums.index_add_(0, torch.repeat_interleave(lengths), values)
        for reading, total in zip(readings, sums.tolist(), strict=True):
            self.sums[reading.edit, reading.row][reading.answer] = total
        return not sums.isnan().any()

    def forget_rows(self) -> None:
        """Drop whatever was kept for the rows so far."""

    def token_values(self, outputs: torch.Tensor, readings: list[Reading]) -> torch.Tensor:
        """One value for each token of each reading, on the device."""
        return self.head.log_probs(outputs, places_of(readings), self.tokens_of(readings))

    def tokens_of(self, readings: list[Reading]) -> torch.Tensor:
        tokens: list[int] = []
        for reading in readings:
            tokens += self.rows[reading.row]["answers"][reading.answer]
        return torch.tensor(tokens)


class ContrastReader(Reader):
    """The same sums, up to one constant for each cell.

    Where all of a cell's answers are read at one place, the softmax's denominator cancels. So only
    their own logits are needed there, and not the whole vocabulary's.
    """

    def token_values(self, outputs: torch.Tensor, readings: list[Reading]) -> torch.Tensor:
        read = [(at.edit, at.row, place) for at in readings for place in at.places]
        answers_at = Counter(read)
        is_apart = [answers_at[at] < len(self.rows[at[1]]["answers"]) for at in read]
        apart = torch.tensor(is_apart).nonzero()[:, 0]
        places = places_of(readings)
        tokens = self.tokens_of(readings)
        values = self.head.logits(outputs, places, tokens)
        if len(apart):
            needed, among = places[apart].unique(return_inverse=True)
            their_outputs = outputs[needed.to(outputs.device)]
            log_probs = self.head.log_probs(their_outputs, among, tokens[apart])
            values[apart.to(outputs.device)] = log_probs.float()
        return values


class CrossEntropyReader(Reader):
    """Sums the cross-entropy from the unedited distributions, along each row's one answer.

    Less the unedited cell's own, that is the KL.
    """

    def __init__(self, request: ScoreRequest, head: Head) -> None:
        Reader.__init__(self, request, head)
        self.references: dict[int, torch.Tensor] = {}

    def forget_rows(self) -> None:
        self.references.clear()

    def token_values(self, outputs: torch.Tensor, readings: list[Reading]) -> torch.Tensor:
        self._keep_references(outputs, readings)
        starts = {}
        total = 0
        for row in sorted({reading.row for reading in readings}):
            starts[row] = total
            total += len(self.references[row])
        matches = [0] * len(outputs)
        for reading in readings:
            for step, place in enumerate(reading.places):
                matches[place] = starts[reading.row] + step
        references = torch.cat([self.references[row] for row in starts])
        entropies = self.head.cross_entropies(outputs, references, torch.tensor(matches))
        return entropies[places_of(readings).to(outputs.device)]

    def _keep_references(self, outputs: torch.Tensor, readings: list[Reading]) -> None:
        unedited = [reading for reading in readings if reading.edit == UNEDITED]
        if not unedited:
            return
        references = self.head.reference(outputs[places_of(unedited).to(outputs.device)])
        lengths = [len(reading.places) for reading in unedited]
        for reading, reference in zip(unedited, references.split(lengths), strict=True):
            self.references[reading.row] = reference


def places_of(readings: Sequence[Reading]) -> torch.Tensor:
    return torch.tensor([place for reading in readings for place in reading.places])
