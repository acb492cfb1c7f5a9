"""Apply many edits to one tensor of states, each to the tokens that it owns."""

from __future__ import annotations

from typing import Any

import torch


def hidden(output: Any) -> torch.Tensor:
    """A block's state. Some architectures return it first in a tuple."""
    return output[0] if isinstance(output, (tuple, list)) else output


def with_hidden(output: Any, state: torch.Tensor) -> Any:
    return (state, *output[1:]) if isinstance(output, (tuple, list)) else state


def edited(state: torch.Tensor, owner: torch.Tensor, step: torch.Tensor, terms: dict[str, Any]) -> torch.Tensor:
    """`state` [..., d] after one layer's terms. `owner` and `step` [...] give each token's edit (-1: none) and step."""
    device = state.device
    owner, step = owner.to(device), step.to(device)
    # A server's autocast would round the projection to bfloat16.
    with torch.autocast(device.type, enabled=False):
        result = state.to(torch.promote_types(state.dtype, torch.float32), copy=True)
        if terms["shifts"] is not None:
            # Plain steering, for all owners at once. Slot 0 belongs to no edit and reaches no step.
            slot = terms["slots"].to(device)[owner]
            steps = terms["spans"].to(device)[slot]
            reached = (steps[..., 0] <= step) & (step <= steps[..., 1])
            result += terms["shifts"].to(device)[slot * reached]
        for index, first, last, shift, basis, alpha in terms["others"]:
            reached = (owner == index) & (first <= step) & (step <= last)
            rows = result[reached]
            if not len(rows):
                continue
            if basis is not None:
                q = basis.to(rows)
                rows = rows - alpha * (rows @ q) @ q.T
            if shift is not None:
                rows = rows + (shift.to(rows) if shift.ndim == 1 else shift.to(rows)[step[reached] - first])
            result[reached] = rows
    return result.to(state.dtype)


def edit_block(block: Any, owner: torch.Tensor, step: torch.Tensor, terms: dict[str, Any] | None) -> torch.Tensor:
    """Inside a trace: edit a block's output, and return its state."""
    output = block.output
    state = hidden(output)
    if terms is not None:
        state = edited(state, owner, step, terms)
        block.output = with_hidden(output, state)
    return state


def layers_of(bundle: dict[str, Any], owners: Any) -> list[int]:
    return sorted({layer for owner in owners for layer in bundle["layers"][owner]})
