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
from steerguard.engine.jobs.types import SHARED, Cell, ScoreRequest, States

# A prompt longer than this share of a pass is worth caching, since every pass would repeat it.
LONG_PROMPT_SHARE = 1 / 8
# So are prompts of this many tokens in all, since the call may meet them again. Fewer would not pay
# for a pass of their own.
FEWEST_CACHED = 128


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


def unedited_states(forward: Forward, tree: TokenTree, layers: Sequence[int]) -> States:
    """Of every node, from one pass."""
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
        states = self._prepare(families)
        for family in families:
            layer = family.fork_layer
            self._score_family(family, Fork(layer, states[layer]) if layer in states else None)

    def _prepare(self, families: list[Family]) -> States:
        """Cache the prompts if that pays. Returns the states to fork from."""
        layers = sorted({family.fork_layer for family in families if family.fork_layer >= 0})
        if not self.make_cache:
            return self._all_states(layers)
        on_shared = [cell for f in families if not f.edits_prompt for cell in f.cells]
        prompts = self.tree.prompt_copies(on_shared, edits_prompt=False)
        differentiates = self.reader.differentiates
        if differentiates and sum(len(f.cells) for f in families) == len(self.tree.paths):
            self._cache_prompts(prompts)
            return {}  # with one edit for each row, there is no reply to share

        # Cached prompts also stay out of a backward pass.
        needs_cache = differentiates or is_long(self.tree, self.size)
        edits_prompt = any(family.edits_prompt for family in families)
        if prompts and not edits_prompt and (needs_cache or len(prompts) >= FEWEST_CACHED):
            self._cache_prompts(prompts)
            return self._fork_states(layers)
        if not needs_cache:
            return self._fork_states(layers)
        self.shared_cache = self.make_cache(self.forward, self.tree, self.size)
        return self.shared_cache.read_all(layers, all_blocks=True)

    def _fork_states(self, layers: list[int]) -> States:
        """They are remembered, since dosing and racing come back to a tree with other edits."""
        if not layers:
            return {}
        has_prompts = self.shared_cache is not None
        compute = self._reply_states if has_prompts else self._all_states
        memory = self.forward.layout["prompt_memory"]
        key = (self.tree.nodes, tuple(layers), has_prompts)
        states: States = memory.states(key, lambda: compute(layers))
        return states

    def _cache_prompts(self, copies: list[Copy]) -> None:
        if copies and self.make_cache:
            self.shared_cache = self.make_cache(self.forward, self.tree, self.size)
            self.shared_cache.read_prompts(copies)

    def _all_states(self, layers: list[int]) -> States:
        return unedited_states(self.forward, self.tree, layers)

    def _reply_states(self, layers: list[int]) -> States:
        """After cached prompts. Those of the prompts' nodes are zero."""
        unedited = Family(layers[-1], edits_prompt=False)
        unedited.cells = [(SHARED, row) for row in range(len(self.tree.paths))]
        states: States = {}
        for cells in split_into_passes(self.tree, unedited, self.size, cached=True):
            replies = self.tree.reply_copies(cells)
            prompts = self.tree.prompt_copies(cells, edits_prompt=False)
            plan = self.shared_cache.lay_out(replies, prompts, None)
            plan.record = layers
            nodes = torch.tensor([node for _, node in replies])
            for layer, state in self.forward.run(plan).states.items():
                if layer not in states:
                    states[layer] = state.new_zeros(1, len(self.tree.parents), state.shape[2])
                states[layer][:, nodes.to(state.device)] = state
        return states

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
            own_cache.read_prompts(prompts, fork=fork)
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
