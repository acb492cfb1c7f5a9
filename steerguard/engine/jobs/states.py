"""Record states along given tokens, and how the last state maps to logits."""

from __future__ import annotations

from typing import Any

import nnsight
import torch

from steerguard.engine.jobs.edits import hidden, with_hidden
from steerguard.engine.jobs.forest import groves, grow
from steerguard.engine.jobs.packed import lower_states, read_and_leave
from steerguard.engine.jobs.unpacked import right_padded


def record(model: Any, layout: dict[str, Any], work: dict[str, Any], size: int) -> list[torch.Tensor]:
    """For each row, which has one answer, its states as [layer, token, d].

    The tokens run from step 0 to the answer's end. With work["summary"] there are two: the last of them, and the mean
    over the answer's own tokens, if it has any.
    """
    results = []
    layers = work["layers"]
    for grove in groves(work["rows"], size) if work["packed"] else [[row] for row in range(len(work["rows"]))]:
        rows = [work["rows"][row] for row in grove]
        if work["packed"]:
            forest = grow(rows, whole=True)
            states = lower_states(model, layout, forest, layers)[0]
            paths = [paths[0] for paths in forest["paths"]]
        else:
            prompt, (answer,) = rows[0]
            with model.trace(**right_padded([[*prompt, *answer]], layout["pad"]), logits_to_keep=1):
                found = nnsight.save(read_and_leave(model, layout, layers))
            states = {layer: state[0] for layer, state in found[0].items()}
            paths = [list(range(len(prompt) - 1, len(prompt) + len(answer)))]
        for path in paths:
            own = torch.stack([states[layer][path].float().cpu() for layer in layers])
            if work["summary"]:
                own = torch.stack([own[:, -1], own[:, min(1, len(path) - 1) :].mean(1)], dim=1)
            results.append(own)
    return results


def unembedding(model: Any, layout: dict[str, Any], work: dict[str, Any], size: int) -> torch.Tensor:
    """How each coordinate of the last state moves the logits of work["tokens"], as [token, d], up to one factor.

    It is measured, not read from weights, so it holds the final norm's gain. The odd part leaves out every bias.
    """
    parts = []
    for axes in torch.eye(work["width"]).split(max(size // 2, 1)):
        feed = right_padded([[layout["pad"]] * (2 * len(axes))], layout["pad"])
        with model.trace(**feed):
            logits = nnsight.save(_head_of(model, layout, torch.cat([axes, -axes])[None], work["tokens"]))
        parts.append((logits[: len(axes)] - logits[len(axes) :]) / 2)
    return torch.cat(parts).T.contiguous()


def _head_of(model: Any, layout: dict[str, Any], states: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    blocks = model.get(layout["blocks"])
    first = blocks[0].output
    states = states.to(hidden(first))
    blocks[0].output = with_hidden(first, states)
    for layer in range(1, len(blocks)):
        blocks[layer].skip(with_hidden(first, states))
    logits = model.get(layout["head"]).output[0].float()
    return (logits[:, tokens] - logits.mean(-1, keepdim=True)).cpu()
