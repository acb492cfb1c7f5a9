"""One `with steer(...)` block: its vector, and the columns of a pass that it is added to."""

import threading
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from steerguard.core.positions import Span
from steerguard.core.vector import SteeringVector

# The column after the prompt's last token: one for all rows, or one for each.
PromptEnds = tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    """Where one vector is added in a sequence."""

    vector_digest: str
    steps: Span
    prompt_ends: PromptEnds

    def columns(self, start: int, stop: int) -> list[range]:
        """For each of `prompt_ends`, the edited columns from `start` up to `stop`."""
        first, last = self.steps
        return [
            range(max(start, 0 if first < 0 else end - 1 + first), min(stop, end + last))
            for end in self.prompt_ends
        ]


class Block:
    def __init__(
        self, model: Any, vector: SteeringVector, steps: Span, prompt_length: int | None
    ) -> None:
        self.model = model
        self.vector = vector
        self.steps = steps
        self.prompt_length = prompt_length
        # The block itself, and each `generate` that began in it and has not ended.
        self.holders = 0
        self.passes = 0
        # Passes of threads that no block steers.
        self.missed_passes = 0
        self.reached = False
        # The threads that were started inside it, and those of them yet to call the model.
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.new_threads: set[threading.Thread] = set()
        self._shifts: dict[tuple[int, torch.device], torch.Tensor] = {}

    @cached_property
    def digest(self) -> str:
        return self.vector.digest

    def placement(self, prompt_ends: PromptEnds) -> Placement:
        ends = (self.prompt_length,) if self.prompt_length else prompt_ends
        return Placement(self.digest, self.steps, ends)

    def added(
        self, layer: int, state: torch.Tensor, placement: Placement, stop: int
    ) -> torch.Tensor:
        """`state` [row, token, d] with the vector. Its last token is the column before `stop`.

        It is counted from the end, since Gemma 4's later blocks compute only the last tokens.
        """
        start = stop - state.shape[1]
        edited = placement.columns(start, stop)
        if not any(edited):
            return state
        self.reached = True
        if (layer, state.device) not in self._shifts:
            self._shifts[layer, state.device] = self.vector[layer].to(state.device)
        shift = self._shifts[layer, state.device]
        if any(len(columns) < state.shape[1] for columns in edited):
            bounds = torch.tensor([[run.start, run.stop] for run in edited], device=state.device)
            column = torch.arange(start, stop, device=state.device)
            is_edited = (bounds[:, :1] <= column) & (column < bounds[:, 1:])
            shift = is_edited[..., None] * shift
        return (state + shift).to(state.dtype)
