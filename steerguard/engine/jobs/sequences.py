"""Score with one ordinary sequence for each edit and answer. It is slow, and exact on any model."""

from __future__ import annotations

import torch

from steerguard.engine.jobs.edits import Ownership
from steerguard.engine.jobs.families import split_evenly
from steerguard.engine.jobs.forward import Forward, Pass, right_padded
from steerguard.engine.jobs.readers import Reader, Reading
from steerguard.engine.jobs.types import PROMPT_STEP, ScoreRequest, TokenRow

# (edit, answer)
Branch = tuple[int, int]


def score(forward: Forward, request: ScoreRequest, size: int, reader: Reader) -> None:
    for index, row in enumerate(request["rows"]):
        edits = sorted(edit for edit, cell_row in request["cells"] if cell_row == index)
        longest = len(row["prompt"]) + max(map(len, row["answers"]))
        for branches in split_evenly(branches_of(edits, row), size // longest):
            outputs = _outputs(forward, row, branches)
            read_branches(reader, outputs, index, row, branches)
        reader.forget_rows()


def branches_of(edits: list[int], row: TokenRow) -> list[Branch]:
    return [(edit, answer) for edit in edits for answer in range(len(row["answers"]))]


def read_branches(
    reader: Reader, outputs: torch.Tensor, index: int, row: TokenRow, branches: list[Branch]
) -> None:
    """Hand on `outputs` [branch, step, ...] for the request's row `index`."""
    steps = outputs.shape[1]
    readings = []
    for place, (edit, answer) in enumerate(branches):
        start = place * steps
        places = range(start, start + len(row["answers"][answer]))
        readings.append(Reading(edit, index, answer, places))
    reader.take(outputs.flatten(0, 1), readings)


def _outputs(forward: Forward, row: TokenRow, branches: list[Branch]) -> torch.Tensor:
    prompt = row["prompt"]
    sequences = [[*prompt, *row["answers"][answer][:-1]] for _, answer in branches]
    inputs = right_padded(sequences, forward.layout["pad"])
    length = inputs["input_ids"].shape[1]
    step = (torch.arange(length) - len(prompt) + 1).clamp(min=PROMPT_STEP)
    owner = torch.tensor([[edit] for edit, _ in branches])
    ownership = Ownership(owner, step, forward.device)
    return forward.run(Pass(inputs, ownership, read=length - len(prompt) + 1)).outputs
