"""Prompts and answers as a tree of tokens, in which whatever they share stands once.

A *node* is a token in the tree. A *copy* is (owner, node): that token as one edit sees it, or as
all do if its owner is `SHARED`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from steerguard.engine.jobs.edits import Ownership
from steerguard.engine.jobs.forward import Fork, Pass, attention_masks
from steerguard.engine.jobs.types import PROMPT_STEP, SHARED, Cell, ModelLayout, TokenRow

Copy = tuple[int, int]
NO_PARENT = -1


class TokenTree:
    """Each answer's last token is left out, as nothing is read there, unless `whole`.

    `prompts[row]` lists the nodes before step 0, `paths[row][answer]` the nodes from step 0 on,
    and `replies[row]` all the nodes on a row's paths. A parent always comes before its children.
    """

    def __init__(self, rows: Sequence[TokenRow], layout: ModelLayout, whole: bool = False) -> None:
        self.layout = layout
        self.parents: list[int] = []
        self.prompts: list[list[int]] = []
        self.paths: list[list[list[int]]] = []
        self.replies: list[list[int]] = []
        self._nodes: dict[tuple[int, int, int], int] = {}
        for row in rows:
            self._add_row(row, whole)
        _, tokens, steps = zip(*self._nodes, strict=True) if self._nodes else ((), (), ())
        self.tokens: Sequence[int] = tokens
        self.steps = torch.tensor(steps, dtype=torch.long)
        table = torch.tensor([tokens, steps, *self._places()], dtype=torch.long)
        self._table = table.to(layout["device"])

    @property
    def nodes(self) -> tuple[tuple[int, int, int], ...]:
        """Each one's parent, token and step."""
        return tuple(self._nodes)

    def longest_prompt(self) -> int:
        return max(map(len, self.prompts))

    def shared_copies(self) -> list[Copy]:
        return [(SHARED, node) for node in range(len(self.parents))]

    def prompt_copies(self, cells: Iterable[Cell], edits_prompt: bool) -> list[Copy]:
        readers = {(edit if edits_prompt else SHARED, row) for edit, row in cells}
        return sorted({(owner, node) for owner, row in readers for node in self.prompts[row]})

    def reply_copies(self, cells: Iterable[Cell]) -> list[Copy]:
        # One prompt's branches stand together, so that neighbours attend to much the same tokens.
        ordered = sorted((self.replies[row][0], edit, row) for edit, row in cells)
        copies = ((edit, node) for _, edit, row in ordered for node in self.replies[row])
        return list(dict.fromkeys(copies))

    def lay_out(
        self, copies: Sequence[Copy], cached: Sequence[Copy] = (), fork: Fork | None = None
    ) -> Pass:
        """A pass of one row. A copy sees its owner's copies of its ancestors, here or `cached`.

        From step 0 on it sees the shared ones too. `fork` holds the state of every node.
        """
        device = self.layout["device"]
        queries = slice(len(cached), None)
        on_host = torch.tensor([*cached, *copies]).T
        owner, node = on_host.to(device)
        token, step, position, start, end = self._table[:, node]
        is_ancestor = (start <= start[queries, None]) & (start[queries, None] < end)
        may_share = step[queries, None] != PROMPT_STEP
        is_reachable = (owner == owner[queries, None]) | ((owner == SHARED) & may_share)
        visible = (is_ancestor & is_reachable)[None]
        inputs = {
            "input_ids": token[None, queries],
            "position_ids": position[None, queries],
            "attention_mask": attention_masks(
                visible, position[queries, None], position, self.layout
            ),
        }
        owners, nodes = on_host[:, None, queries]
        if fork:
            fork = Fork(fork.layer, fork.state[:, node[queries].to(fork.state.device)])
        return Pass(inputs, Ownership(owners, self.steps[nodes], device), fork)

    def _add_row(self, row: TokenRow, whole: bool) -> None:
        *early, last = row["prompt"]
        prompt = self._extend(NO_PARENT, early, [PROMPT_STEP] * len(early))
        paths = []
        for answer in row["answers"]:
            fed = [last, *(answer if whole else answer[:-1])]
            paths.append(self._extend(prompt[-1] if prompt else NO_PARENT, fed, range(len(fed))))
        self.prompts.append(prompt)
        self.paths.append(paths)
        self.replies.append(sorted({node for path in paths for node in path}))

    def _extend(self, parent: int, tokens: Sequence[int], steps: Sequence[int]) -> list[int]:
        path = []
        for token, step in zip(tokens, steps, strict=True):
            # The step tells one prompt's last token from the same token inside a longer prompt.
            key = (parent, token, step)
            if key not in self._nodes:
                self._nodes[key] = len(self.parents)
                self.parents.append(parent)
            parent = self._nodes[key]
            path.append(parent)
        return path

    def _places(self) -> tuple[list[int], list[int], list[int]]:
        """Each node's position, and the range that it and its descendants take in depth order.

        One node is another's ancestor if its range holds the other's start. That takes memory
        linear in the tree's size, where a table of ancestors would be quadratic.
        """
        sizes = [1] * len(self.parents)
        for node in reversed(range(len(sizes))):
            if self.parents[node] != NO_PARENT:
                sizes[self.parents[node]] += sizes[node]
        positions: list[int] = []
        starts = []
        next_start = {NO_PARENT: 0}
        for node, parent in enumerate(self.parents):
            positions.append(0 if parent == NO_PARENT else positions[parent] + 1)
            starts.append(next_start[parent])
            next_start[parent] += sizes[node]
            next_start[node] = starts[node] + 1
        ends = [start + size for start, size in zip(starts, sizes, strict=True)]
        return positions, starts, ends


def group_rows(rows: Sequence[TokenRow], size: int) -> list[range]:
    """Split rows, in order, into runs whose trees hold about `size` nodes at most."""
    starts: list[int] = []
    nodes = size
    previous: Sequence[int] = ()
    for index, row in enumerate(rows):
        alone = len(row["prompt"]) + sum(map(len, row["answers"]))
        added = alone - _common_length(row["prompt"], previous)
        # A row that adds less than it shares stays, so that a long prompt is read once.
        if not starts or (nodes + added > size and (nodes > 2 * alone or 2 * added > alone)):
            starts.append(index)
            nodes = alone
        else:
            nodes += added
        previous = row["prompt"]
    return [range(start, end) for start, end in zip(starts, [*starts[1:], len(rows)], strict=True)]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))
