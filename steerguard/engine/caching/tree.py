"""The keys and values of a token tree, read a pass at a time, in memory linear in its size."""

from collections.abc import Sequence

import torch

from steerguard.engine.caching.layers import PooledKVLayer, cache_inputs, cache_of
from steerguard.engine.jobs.families import split_evenly
from steerguard.engine.jobs.forward import Fork, Forward, Pass
from steerguard.engine.jobs.tree import NO_PARENT, Copy, TokenTree
from steerguard.engine.jobs.types import SHARED

# It holds zeros, for padding.
EMPTY_COLUMN = 0
FIRST_COLUMN = 1


class TreeCache:
    """`columns` gives the column of each copy in every one of `layers`."""

    def __init__(self, forward: Forward, tree: TokenTree, size: int) -> None:
        self._forward = forward
        self._tree = tree
        self._size = size
        self.columns: dict[Copy, int] = {}
        self.layers: list[PooledKVLayer] = []

    def read_prompts(self, copies: list[Copy], fork: Fork | None = None) -> None:
        """Of the sorted `copies` of prompt tokens, those that the call remembers cost nothing."""
        memory = self._forward.layout["prompt_memory"]
        prefixes = self._prefixes([copy for copy in copies if copy[0] == SHARED])
        known = {copy: prefix for copy, prefix in prefixes.items() if prefix in memory}
        new = [copy for copy in copies if copy not in known]
        self._make_room([*known, *new])
        if known:
            pools = memory.recall(list(known.values()), FIRST_COLUMN + len(copies), FIRST_COLUMN)
            for layer, pool in zip(self.layers, pools, strict=True):
                layer.pool = pool
        self._read(new, fork)
        # Shared copies sort first, so the new ones among them follow the known ones.
        learnt = [prefixes[copy] for copy in new if copy in prefixes]
        memory.keep(learnt, [layer.pool for layer in self.layers], FIRST_COLUMN + len(known))

    def read_all(self, record: Sequence[int], all_blocks: bool) -> dict[int, torch.Tensor]:
        """Every node, unedited. Returns their states [1, node, d] at the `record` layers.

        Without `all_blocks`, nothing above those layers is computed.
        """
        copies = self._tree.shared_copies()
        self._make_room(copies)
        states = self._read(copies, None, record, all_blocks)
        return {layer: torch.cat([part[layer] for part in states], dim=1) for layer in record}

    def lay_out(
        self,
        copies: Sequence[Copy],
        cached: Sequence[Copy],
        fork: Fork | None,
        filled: slice | None = None,
    ) -> Pass:
        """The next pass: `copies`, which also see the `cached` ones."""
        seen = torch.tensor([self.columns[copy] for copy in cached], dtype=torch.long)
        seen = seen.to(self._forward.device)
        # Zero attention to a NaN is still NaN, so one edit's prompt could spoil another's.
        isolates = filled is not None and copies[0][0] != copies[-1][0]
        for layer in self.layers:
            layer.aim(seen, filled, isolates)
        plan = self._tree.lay_out(copies, cached, fork)
        plan.inputs.update(cache_inputs(self._forward, cache_of(self.layers)))
        return plan

    def _make_room(self, copies: list[Copy]) -> None:
        self.columns = {copy: column for column, copy in enumerate(copies, FIRST_COLUMN)}
        self.layers = [PooledKVLayer(FIRST_COLUMN + len(copies)) for _ in self._forward.blocks]

    def _read(
        self,
        copies: list[Copy],
        fork: Fork | None,
        record: Sequence[int] = (),
        all_blocks: bool = True,
    ) -> list[dict[int, torch.Tensor]]:
        """Each pass's states. The `copies` have one run of columns, with ancestors first."""
        states = []
        for chunk in split_evenly(copies, self._size):
            filled = slice(self.columns[chunk[0]], self.columns[chunk[-1]] + 1)
            plan = self.lay_out(chunk, self._earlier_ancestors(chunk), fork, filled)
            plan.record = record
            plan.fills_cache = all_blocks
            states.append(self._forward.run(plan).states)
        return states

    def _prefixes(self, shared: list[Copy]) -> dict[Copy, int]:
        """For each copy, a hash of its token and all before it. Ancestors come first."""
        by_node = {NO_PARENT: 0}
        for _, node in shared:
            by_node[node] = hash((by_node[self._tree.parents[node]], self._tree.tokens[node]))
        return {copy: by_node[copy[1]] for copy in shared}

    def _earlier_ancestors(self, chunk: list[Copy]) -> list[Copy]:
        inside = set(chunk)
        ancestors = set()
        for owner, node in chunk:
            parent = (owner, self._tree.parents[node])
            while parent[1] != NO_PARENT and parent not in inside and parent not in ancestors:
                ancestors.add(parent)
                parent = (owner, self._tree.parents[parent[1]])
        return sorted(ancestors)
