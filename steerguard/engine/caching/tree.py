"""The keys and values of a token tree, read a pass at a time, in memory linear in its size."""

from collections.abc import Sequence

import torch

from steerguard.engine.caching.layers import PooledKVLayer, cache_inputs, cache_of
from steerguard.engine.jobs.families import split_evenly
from steerguard.engine.jobs.forward import Fork, Forward, Pass
from steerguard.engine.jobs.tree import NO_PARENT, Copy, TokenTree

# It holds zeros, for padding.
EMPTY_COLUMN = 0


class TreeCache:
    """`columns` gives the column of each copy in every one of `layers`."""

    def __init__(self, forward: Forward, tree: TokenTree, size: int) -> None:
        self._forward = forward
        self._tree = tree
        self._size = size
        self.columns: dict[Copy, int] = {}
        self.layers: list[PooledKVLayer] = []

    def fill(
        self,
        copies: list[Copy],
        fork: Fork | None = None,
        record: Sequence[int] = (),
        all_blocks: bool = True,
    ) -> dict[int, torch.Tensor]:
        """Read `copies`, ancestors first. Returns their states [1, copy, d] at the `record` layers.

        Without `all_blocks`, nothing above those layers is computed.
        """
        self.columns = {copy: column for column, copy in enumerate(copies, EMPTY_COLUMN + 1)}
        self.layers = [PooledKVLayer(len(copies) + 1) for _ in self._forward.blocks]
        states = []
        for chunk in split_evenly(copies, self._size):
            filled = slice(self.columns[chunk[0]], self.columns[chunk[-1]] + 1)
            plan = self.lay_out(chunk, self._earlier_ancestors(chunk), fork, filled)
            plan.record = record
            plan.fills_cache = all_blocks
            states.append(self._forward.run(plan).states)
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

    def _earlier_ancestors(self, chunk: list[Copy]) -> list[Copy]:
        inside = set(chunk)
        ancestors = set()
        for owner, node in chunk:
            parent = (owner, self._tree.parents[node])
            while parent[1] != NO_PARENT and parent not in inside and parent not in ancestors:
                ancestors.add(parent)
                parent = (owner, self._tree.parents[parent[1]])
        return sorted(ancestors)
