"""Score edits as sibling branches: the lower blocks once, then all branches together.

With the tokens fixed, a cached one-token step equals that position in one causal pass, and an
edit at layer l changes nothing in blocks 0 to l.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from steerguard.engine.jobs.families import Family, families_of, split_into_passes
from steerguard.engine.jobs.forward import Fork, Forward, Pass
from steerguard.engine.jobs.readers import Reader, Reading
from steerguard.engine.jobs.tree import Copy, TokenTree, group_rows
from steerguard.engine.jobs.types import Cell, ScoreRequest

# A prompt longer than this share of a pass is worth caching, since every pass would repeat it.
LONG_PROMPT_SHARE = 1 / 8


def score(forward: Forward, request: ScoreRequest, size: int, reader: Reader) -> None:
    edits_by_row: dict[int, list[int]] = {}
    for edit, row in request["cells"]:
        edits_by_row.setdefault(row, []).append(edit)
    for rows in group_rows(request["rows"], size):
        tree = TokenTree([request["rows"][row] for row in rows], forward.layout)
        cells = [(edit, row - rows.start) for row in rows for edit in edits_by_row[row]]
        TreeScorer(forward, tree, rows.start, size, reader).score(cells)
        reader.forget_rows()


def is_long(tree: TokenTree, size: int) -> bool:
    return tree.longest_prompt() > LONG_PROMPT_SHARE * size


def unedited_states(
    forward: Forward, tree: TokenTree, layers: Sequence[int]
) -> dict[int, torch.Tensor]:
    """The state [1, node, d] of every node, by layer, from one pass."""
    if not layers:
        return {}
    return forward.run(Pass(tree.lay_out(tree.shared_copies()).inputs, record=layers)).states


class TreeScorer:
    """Scores the cells of one tree, whose row 0 is the request's row `first_row`."""

    def __init__(
        self, forward: Forward, tree: TokenTree, first_row: int, size: int, reader: Reader
    ) -> None:
        self.forward = forward
        self.tree = tree
        self.first_row = first_row
        self.size = size
        self.reader = reader
        self.make_cache = forward.layout.get("tree_cache")
        self.shared_cache: Any = None

    def score(self, cells: list[Cell]) -> None:
        families = families_of(self.forward, cells)
        layers = sorted({family.fork_layer for family in families if family.fork_layer >= 0})
        # Cached prompts also stay out of a backward pass.
        if not (self.make_cache and (is_long(self.tree, self.size) or self.reader.differentiates)):
            states = unedited_states(self.forward, self.tree, layers)
        elif self.reader.differentiates and len(cells) == len(self.tree.paths):
            states = {}  # with one edit for each row, there is no reply to share
            self._cache_prompts([cell for f in families if not f.edits_prompt for cell in f.cells])
        else:
            self.shared_cache = self.make_cache(self.forward, self.tree, self.size)
            states = self.shared_cache.fill(self.tree.shared_copies(), record=layers)
        for family in families:
            layer = family.fork_layer
            self._score_family(family, Fork(layer, states[layer]) if layer in states else None)

    def _cache_prompts(self, cells: list[Cell]) -> None:
        copies = self.tree.prompt_copies(cells, edits_prompt=False)
        if copies and self.make_cache:
            self.shared_cache = self.make_cache(self.forward, self.tree, self.size)
            self.shared_cache.fill(copies)

    def _score_family(self, family: Family, fork: Fork | None) -> None:
        cached = self.shared_cache is not None
        if family.edits_prompt:
            # An edited prompt needs a cache of its own, which pays only if no pass can hold it.
            too_long = self.tree.longest_prompt() > self.size
            cached = cached and too_long and not self.reader.differentiates
        queue = split_into_passes(self.tree, family, self.size, cached)
        while queue:
            cells = queue.pop(0)
            is_finite = self._score_pass(cells, family, fork, cached)
            if not is_finite:
                queue[:0] = _halves_by_edit(cells)

    def _score_pass(
        self, cells: list[Cell], family: Family, fork: Fork | None, cached: bool
    ) -> bool:
        prompts = self.tree.prompt_copies(cells, family.edits_prompt)
        replies = self.tree.reply_copies(cells)
        if not cached:
            plan = self.tree.lay_out(prompts + replies, fork=fork)
        elif family.edits_prompt and self.make_cache:
            own_cache = self.make_cache(self.forward, self.tree, self.size)
            own_cache.fill(prompts, fork=fork)
            plan = own_cache.lay_out(replies, prompts, fork)
        else:
            plan = self.shared_cache.lay_out(replies, prompts, fork)
        plan.read = len(replies)
        outputs = self.forward.run(plan).outputs.squeeze(0)
        return self.reader.take(outputs, self._readings(cells, replies))

    def _readings(self, cells: list[Cell], replies: list[Copy]) -> list[Reading]:
        places = {copy: index for index, copy in enumerate(replies)}
        readings = []
        for edit, row in cells:
            for answer, path in enumerate(self.tree.paths[row]):
                outputs = [places[edit, node] for node in path]
                readings.append(Reading(edit, self.first_row + row, answer, outputs))
        return readings


def _halves_by_edit(cells: list[Cell]) -> list[list[Cell]]:
    """Zero attention to a NaN is still NaN, so one bad branch spoils its pass until it is alone."""
    edits = sorted({edit for edit, _ in cells})
    if len(edits) == 1:
        return []
    middle = edits[len(edits) // 2]
    lower = [cell for cell in cells if cell[0] < middle]
    upper = [cell for cell in cells if cell[0] >= middle]
    return [lower, upper]
