"""Score many edits as sibling branches: the lower blocks once, then all branches through the upper ones together.

With the tokens fixed, a cached one-token step equals that position in one causal pass, and an edit at layer l
changes nothing in blocks 0 to l.
"""

from __future__ import annotations

from typing import Any

import nnsight
import torch

from steerguard.engine.jobs.edits import edit_block, edited, hidden, layers_of, with_hidden
from steerguard.engine.jobs.forest import copies, groves, grow, inputs, passes
from steerguard.engine.jobs.readout import answer_sums, divergence, from_logits, reference_of


def score(model: Any, layout: dict[str, Any], work: dict[str, Any], size: int) -> dict[Any, list[float]]:
    """Each cell's log-probabilities of its row's answers, or with work["kl"] its KL from edit 0 along one answer."""
    results = {}
    bundle = work["edits"]
    if work["kl"]:  # it needs whole distributions
        layout = {**layout, "from_states": None}
    pick = layout.get("from_states") or from_logits
    edits_of: dict[int, list[int]] = {}
    for edit, row in work["cells"]:
        edits_of.setdefault(row, []).append(edit)
    for grove in groves(work["rows"], size):
        rows = [work["rows"][row] for row in grove]
        forest = grow(rows)
        cells = [(edit, index) for index, row in enumerate(grove) for edit in edits_of[row]]
        families = _families(bundle, cells, len(model.get(layout["blocks"])))
        lower, form = lower_states(model, layout, forest, sorted({start for start, _ in families}))
        references: dict[int, Any] = {}
        for (start, own_prompt), members in families.items():
            queue = passes(forest, members, size, own_prompt)
            while queue:
                batch = queue.pop(0)
                found, place = _upper_outputs(model, layout, forest, bundle, batch, own_prompt, start, lower, form)
                reads = [[place[edit, node] for node in path] for edit, row in batch for path in forest["paths"][row]]
                if work["kl"]:
                    values = _divergences(found, reads, batch, references)
                else:
                    values = _sums(found, reads, batch, rows, pick)
                del found
                edits = sorted({edit for edit, _ in batch})
                if len(edits) > 1 and torch.cat(values).isnan().any():
                    # Zero attention to a NaN is still NaN, so one bad branch spoils its pass. Halve until it is alone.
                    middle = edits[len(edits) // 2]
                    queue[:0] = [[cell for cell in batch if (cell[0] < middle) == low] for low in (True, False)]
                    continue
                results.update({(edit, grove[row]): value for (edit, row), value in zip(batch, values, strict=True)})
    # Plain lists: thousands of small tensors are slow to send.
    return {cell: value.tolist() for cell, value in results.items()}


def _sums(outputs: torch.Tensor, reads: list[Any], cells: list[Any], rows: list[Any], pick: Any) -> list[torch.Tensor]:
    sums = answer_sums(outputs, reads, [answer for _, row in cells for answer in rows[row][1]], pick)
    return list(sums.split([len(rows[row][1]) for _, row in cells]))


def _divergences(logits: torch.Tensor, reads: list[Any], cells: list[Any], references: dict[int, Any]) -> list[Any]:
    values = []
    for (edit, row), read in zip(cells, reads, strict=True):
        own = logits[read[0] : read[-1] + 1] if read[-1] - read[0] == len(read) - 1 else logits[read]
        if edit == 0:
            references[row] = reference_of(own)
        values.append(divergence(references[row], own))
    return values


def _families(bundle: dict[str, Any], cells: list[Any], depth: int) -> dict[tuple[int, bool], list[Any]]:
    """Cells by where they fork: the first edited layer, and whether the prompt is edited.

    The baseline rides with the family that forks last, and that family goes first, so that KL has its reference.
    """
    forks = {edit: (bundle["layers"][edit][0], bundle["own_prompt"][edit]) for edit, _ in cells if edit}
    forks[0] = max([fork for fork in forks.values() if not fork[1]], default=(depth - 1, False))
    families: dict[tuple[int, bool], list[Any]] = {forks[0]: []}
    for edit, row in sorted(cells, key=lambda cell: (cell[1], cell[0])):
        families.setdefault(forks[edit], []).append((edit, row))
    return {fork: members for fork, members in families.items() if members}


def lower_states(model: Any, layout: dict[str, Any], forest: dict[str, Any], layers: list[int]) -> tuple[Any, Any]:
    """The unedited state of every node at `layers`, and the form in which a block returns one."""
    node = torch.arange(len(forest["token"]))
    feed = inputs(forest, node, torch.full_like(node, -1), layout["dtype"])
    with model.trace(**feed, logits_to_keep=1):
        found = nnsight.save(read_and_leave(model, layout, layers))
    return {layer: state[0] for layer, state in found[0].items()}, found[1]


def read_and_leave(model: Any, layout: dict[str, Any], layers: list[int]) -> tuple[dict[int, torch.Tensor], Any]:
    """Inside a trace: read `layers`, then skip the rest of the model, since the sandbox can't stop a trace."""
    blocks = model.get(layout["blocks"])
    states = {}
    for layer in layers:
        output = blocks[layer].output
        states[layer] = hidden(output)
    form = (None,) * len(output) if isinstance(output, (tuple, list)) else None
    _skip(blocks, range(layers[-1] + 1, len(blocks)), states[layers[-1]], form)
    model.get(layout["head"]).skip(states[layers[-1]][:, -1:, :1])
    return states, form


def _skip(blocks: Any, layers: range, state: torch.Tensor, form: Any) -> None:
    # Only the last skipped block's output is used, and the sandbox copies each one over a socket.
    for layer in layers:
        blocks[layer].skip(with_hidden(form, state if layer == layers[-1] else state[:, :1]))


def _upper_outputs(
    model: Any,
    layout: dict[str, Any],
    forest: dict[str, Any],
    bundle: dict[str, Any],
    cells: list[Any],
    own_prompt: bool,
    start: int,
    lower: dict[int, torch.Tensor],
    form: Any,
) -> tuple[torch.Tensor, dict[Any, int]]:
    """Logits, or for `from_states` the head's input, from step 0 on; and the row in them of each (edit, node)."""
    early, late = copies(forest, cells, own_prompt)
    owner, node = torch.tensor(early + late).unbind(1)
    step = forest["step"][node]
    layers = layers_of(bundle, {edit for edit, _ in cells})
    state = lower[start][node.to(lower[start].device)][None]
    if start in layers:
        state = edited(state, owner[None], step[None], bundle["terms"][start])
    later = {layer: bundle["terms"][layer] for layer in layers if layer > start}
    with model.trace(**inputs(forest, node, owner, layout["dtype"]), logits_to_keep=len(late)):
        outputs = nnsight.save(_resume(model, layout, start, state, form, owner[None], step[None], later))
    return outputs[0, -len(late) :], {copy: index for index, copy in enumerate(late)}


def _resume(
    model: Any, layout: dict[str, Any], start: int, state: Any, form: Any, owner: Any, step: Any, later: dict[int, Any]
) -> torch.Tensor:
    blocks = model.get(layout["blocks"])
    _skip(blocks, range(start + 1), state, form)
    for layer, terms in later.items():
        edit_block(blocks[layer], owner, step, terms)
    if not layout.get("from_states"):
        return model.output.logits
    head = model.get(layout["head"])
    states = head.input
    head.skip(states[:, -1:, :1])
    return states
