"""Lay prompts and answers out as a forest of tokens, in which whatever they share stands once."""

from __future__ import annotations

from typing import Any

import torch


def grow(rows: list[Any], whole: bool = False) -> dict[str, Any]:
    """The forest of `rows`. Each answer's last token is left out, as nothing is read there, unless `whole`.

    `prompt[r]` lists row r's nodes before step 0, `paths[r][a]` the nodes from step 0 along answer a, and
    `reply[r]` all the nodes on those paths.
    """
    ids: dict[tuple[int, int, int], int] = {}
    forest: dict[str, Any] = {"token": [], "parent": [], "depth": [], "step": [], "prompt": [], "paths": []}
    for prompt, answers in rows:
        early = _extend(forest, ids, -1, prompt[:-1], [-1] * (len(prompt) - 1))
        fork = early[-1] if early else -1
        replies = [[prompt[-1], *(answer if whole else answer[:-1])] for answer in answers]
        forest["prompt"].append(early)
        forest["paths"].append([_extend(forest, ids, fork, reply, range(len(reply))) for reply in replies])
    forest["reply"] = [sorted({node for path in paths for node in path}) for paths in forest["paths"]]
    sees = torch.eye(len(ids), dtype=torch.bool)
    for node, parent in enumerate(forest["parent"]):
        if parent >= 0:
            sees[node] |= sees[parent]
    forest["sees"] = sees
    for name in ("token", "depth", "step"):
        forest[name] = torch.tensor(forest[name])
    return forest


def _extend(forest: dict[str, Any], ids: dict[Any, int], parent: int, tokens: Any, steps: Any) -> list[int]:
    # The step is part of a node's identity: one prompt's last token may be an inner token of a longer prompt.
    path = []
    for token, step in zip(tokens, steps, strict=True):
        key = (parent, token, step)
        if key not in ids:
            ids[key] = len(ids)
            forest["token"].append(token)
            forest["parent"].append(parent)
            forest["depth"].append(forest["depth"][parent] + 1 if parent >= 0 else 0)
            forest["step"].append(step)
        parent = ids[key]
        path.append(parent)
    return path


def groves(rows: list[Any], size: int) -> list[list[int]]:
    """Split rows, in order, into runs whose forests hold about `size` nodes at most."""
    runs: list[list[int]] = []
    nodes, previous = size, ()
    for index, (prompt, answers) in enumerate(rows):
        shared = 0
        while shared < min(len(prompt), len(previous)) and prompt[shared] == previous[shared]:
            shared += 1
        alone = len(prompt) + sum(len(answer) for answer in answers)
        if nodes + alone - shared > size:
            runs.append([])
            nodes, shared = 0, 0
        runs[-1].append(index)
        nodes, previous = nodes + alone - shared, prompt
    return runs


def inputs(forest: dict[str, Any], node: torch.Tensor, owner: torch.Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """Model inputs for copies of nodes. A copy sees its ancestors that are its own edit's or shared (owner -1)."""
    sees = forest["sees"].index_select(0, node).gather(1, node.expand(len(node), -1))
    sees &= (owner[:, None] == owner) | (owner < 0)
    # Additive, because eager attention would add a boolean mask as zeros and ones.
    mask = torch.where(sees, torch.zeros((), dtype=dtype), torch.finfo(dtype).min)
    return {
        "input_ids": forest["token"][node][None],
        "position_ids": forest["depth"][node][None],
        "attention_mask": mask[None, None],
        "use_cache": False,
    }


def passes(forest: dict[str, Any], cells: list[tuple[int, int]], size: int, own_prompt: bool) -> list[list[Any]]:
    """Split cells into passes of about `size` tokens, keeping together the cells that share tokens."""
    if own_prompt:
        # An edit of the prompt shares nothing with other edits, but shares the template among its own rows.
        return _fill([[cell] for cell in sorted(cells)], forest, size, True)
    by_row: dict[int, list[Any]] = {}
    for cell in cells:
        by_row.setdefault(cell[1], []).append(cell)
    pieces = []
    for row, own in by_row.items():
        prompt, reply = len(forest["prompt"][row]), len(forest["reply"][row])
        # Each pass repeats the prompt, so even a long one gets as many tokens of branches again.
        most = max(max(size - prompt, prompt) // reply, 1)
        count = -(-len(own) // most)
        pieces += [own[i * len(own) // count : (i + 1) * len(own) // count] for i in range(count)]
    return _fill(pieces, forest, size, False)


def _fill(pieces: list[list[Any]], forest: dict[str, Any], size: int, own_prompt: bool) -> list[list[Any]]:
    filled: list[list[Any]] = []
    held: set[tuple[int, int]] = set()
    for piece in pieces:
        early, late = copies(forest, piece, own_prompt)
        needed = {*early, *late}
        if not filled or len(held | needed) > size:
            filled.append([])
            held = set()
        filled[-1] += piece
        held |= needed
    return filled


def copies(forest: dict[str, Any], cells: list[Any], own_prompt: bool) -> tuple[list[Any], list[Any]]:
    """The (owner, node) pairs that cells need, before step 0 and from it on. Ancestors come first."""
    prompts = {(edit if own_prompt else -1, row) for edit, row in cells}
    early = {(owner, node) for owner, row in prompts for node in forest["prompt"][row]}
    late = {(forest["reply"][row][0], edit, node) for edit, row in cells for node in forest["reply"][row]}
    # The branches of one prompt stand together, so that neighbours attend to much the same tokens.
    return sorted(early), [(edit, node) for _, edit, node in sorted(late)]
