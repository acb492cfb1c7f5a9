"""Apply many edits to one tensor of states, each to the tokens that it owns."""

from __future__ import annotations

from typing import Any

import torch

from steerguard.engine.jobs.types import SHARED, EditBatch, LayerEdits, Projection


def hidden(output: Any) -> torch.Tensor:
    """A block's state. Some architectures return it first in a tuple."""
    return output[0] if isinstance(output, (tuple, list)) else output


def with_hidden(output: Any, state: torch.Tensor) -> Any:
    return (state, *output[1:]) if isinstance(output, (tuple, list)) else state


class Ownership:
    """The edit that owns each token of a pass, and the token's step, both [row, token].

    They are kept on both sides, so that the host never has to ask the device.
    """

    def __init__(self, owner: torch.Tensor, step: torch.Tensor, device: torch.device) -> None:
        self.host = torch.stack(torch.broadcast_tensors(owner, step))
        self.on_device = self.host.to(device)
        self.edits = set(owner.flatten().tolist()) - {SHARED}


class Editor:
    """Holds a request's edits on the device."""

    def __init__(self, edits: EditBatch, device: torch.device) -> None:
        self.edits = edits
        self.tables = {layer: _moved(table, device) for layer, table in edits["by_layer"].items()}

    def layers_of(self, ownership: Ownership) -> set[int]:
        return {layer for edit in ownership.edits for layer in self.edits["layers"][edit]}

    def apply(self, layer: int, state: torch.Tensor, ownership: Ownership) -> torch.Tensor:
        """`state` [row, token, d] after this layer's edits.

        Blocks that make no keys, as in Gemma 4, may compute only the last tokens of a pass.
        """
        table = self.tables[layer]
        length = state.shape[1]
        # A server's autocast would round the projections to bfloat16.
        with torch.autocast(state.device.type, enabled=False):
            precise = torch.promote_types(state.dtype, torch.float32)
            edited = state.to(precise, copy=True)
            if table["shifts"] is not None:
                owner, step = ownership.on_device[..., -length:]
                slot = table["slots"][owner]
                first, last = table["spans"][slot].unbind(-1)
                reached = (first <= step) & (step <= last)
                edited += table["shifts"][slot * reached].to(state.device)
            for projection in table["projections"]:
                if projection["edit"] in ownership.edits:
                    _project(edited, projection, ownership.host[..., -length:])
        return edited.to(state.dtype)


def _project(states: torch.Tensor, projection: Projection, ownership: torch.Tensor) -> None:
    owner, step = ownership
    first = projection["first"]
    reached = (owner == projection["edit"]) & (first <= step) & (step <= projection["last"])
    places = torch.stack([*reached.nonzero(as_tuple=True), step[reached] - first])
    rows, columns, offsets = places.to(states.device)
    chosen = states[rows, columns]
    if projection["basis"] is not None:
        basis = projection["basis"].to(chosen)
        chosen = chosen - projection["alpha"] * (chosen @ basis) @ basis.T
    if projection["shift"] is not None:
        shift = projection["shift"].to(chosen)
        chosen = chosen + (shift if shift.ndim == 1 else shift[offsets])
    states[rows, columns] = chosen


def _moved(table: LayerEdits, device: torch.device) -> LayerEdits:
    projections = [projection.copy() for projection in table["projections"]]
    for projection in projections:
        projection["shift"] = _optional_to(projection["shift"], device)
        projection["basis"] = _optional_to(projection["basis"], device)
    return {
        "slots": table["slots"].to(device),
        "spans": table["spans"].to(device),
        "shifts": _optional_to(table["shifts"], device),
        "projections": projections,
    }


def _optional_to(tensor: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    return None if tensor is None else tensor.to(device)
