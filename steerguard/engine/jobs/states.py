"""The jobs that record states along given tokens, and how the last state maps to logits."""

from __future__ import annotations

import nnsight
import torch

from steerguard.engine.jobs.edits import hidden, with_hidden
from steerguard.engine.jobs.forward import Forward, Pass, right_padded
from steerguard.engine.jobs.packed import unedited_states
from steerguard.engine.jobs.tree import TokenTree, group_rows
from steerguard.engine.jobs.types import (
    Budget,
    ModelLayout,
    RecordRequest,
    TokenRow,
    Traced,
    UnembeddingRequest,
)


def record(
    model: Traced, layout: ModelLayout, request: RecordRequest, budget: Budget
) -> list[torch.Tensor]:
    """For each row, which has one answer, its states [layer, token, d] from step 0 to the end.

    A summary has two tokens: the last one, and the mean over the answer's own, if it has any.
    """
    forward = Forward(model, layout)
    layers = request["layers"]
    size = budget["pass_tokens"]
    if request["packed"]:
        recorded = []
        for rows in group_rows(request["rows"], size):
            recorded += _from_tree(forward, request["rows"][rows.start : rows.stop], layers, size)
    else:
        recorded = [_from_sequence(forward, row, layers) for row in request["rows"]]
    if request["summary"]:
        return [_summary(states) for states in recorded]
    # Copies, since a view would be sent with all that it views.
    return [states.clone() for states in recorded]


def _from_tree(
    forward: Forward, rows: list[TokenRow], layers: list[int], size: int
) -> list[torch.Tensor]:
    tree = TokenTree(rows, forward.layout, whole=True)
    make_cache = forward.layout.get("tree_cache")
    if make_cache and len(tree.parents) > size:
        states = make_cache(forward, tree, size).read_all(layers, all_blocks=False)
    else:
        states = unedited_states(forward, tree, layers)
    paths = [path for (path,) in tree.paths]
    nodes = torch.tensor([node for path in paths for node in path])
    return list(_gathered(states, nodes).split([len(path) for path in paths], dim=1))


def _from_sequence(forward: Forward, row: TokenRow, layers: list[int]) -> torch.Tensor:
    tokens = [*row["prompt"], *row["answers"][0]]
    states = forward.run(Pass(right_padded([tokens], forward.layout["pad"]), record=layers)).states
    return _gathered(states, torch.arange(len(row["prompt"]) - 1, len(tokens)))


def _gathered(states: dict[int, torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
    """[layer, token, d] on the host, from [1, token, d] by layer."""
    device = states[min(states)].device
    tokens = tokens.to(device)
    return torch.stack([state.to(device)[0, tokens] for state in states.values()]).cpu().float()


def _summary(states: torch.Tensor) -> torch.Tensor:
    answer = states[:, 1:] if states.shape[1] > 1 else states
    return torch.stack([states[:, -1], answer.mean(1)], dim=1)


def unembedding(
    model: Traced, layout: ModelLayout, request: UnembeddingRequest, budget: Budget
) -> torch.Tensor:
    """How each coordinate of the last state moves each token's logit: [token, d], up to a factor.

    It is measured, not read from weights, so it holds the final norm's gain. Taking the odd part
    leaves out every bias.
    """
    parts = []
    for axes in torch.eye(request["width"]).split(max(budget["pass_tokens"] // 2, 1)):
        states = torch.cat([axes, -axes])[None]
        with model.trace(**right_padded([[layout["pad"]] * states.shape[1]], layout["pad"])):
            logits = nnsight.save(_centred_logits(model, layout, states, request["tokens"]))
        parts.append((logits[: len(axes)] - logits[len(axes) :]) / 2)
    return torch.cat(parts).T.contiguous()


def _centred_logits(
    model: Traced, layout: ModelLayout, states: torch.Tensor, tokens: list[int]
) -> torch.Tensor:
    blocks = model.get(layout["blocks"])
    first = blocks[0].output
    output = with_hidden(first, states.to(hidden(first)))
    blocks[0].output = output
    for layer in range(1, len(blocks)):
        blocks[layer].skip(output)
    logits = model.get(layout["head"]).output[0].float()
    return (logits[:, tokens] - logits.mean(-1, keepdim=True)).cpu()
