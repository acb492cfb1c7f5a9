"""What one call has computed without an edit, so that it need not compute that again.

A ranking, a diagnosis or a tuning puts the same prompts again and again, under other edits.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

import torch

from steerguard.engine.jobs.types import States

# It holds this many tokens at most, and this share of what a generation's cache may.
MOST_TOKENS, SHARE_OF_THE_CACHE = 8192, 1 / 4

# By block, its keys and its values [1, head, column, width]. A block that makes none has nothing.
Pools = list[list[torch.Tensor]]


class PromptMemory:
    """The keys and values of prompts, and the states that branches fork from.

    A *prefix* is a hash of a token with all before it. What was used longest ago gives way.
    """

    def __init__(self, cache_tokens: int, device: torch.device) -> None:
        self._device = device
        self._capacity = min(MOST_TOKENS, int(SHARE_OF_THE_CACHE * cache_tokens))
        self._columns: OrderedDict[int, int] = OrderedDict()
        self._pools: Pools = []
        self._states: OrderedDict[Hashable, States] = OrderedDict()

    def __contains__(self, prefix: int) -> bool:
        return prefix in self._columns

    def recall(self, prefixes: Sequence[int], room: int, first: int) -> Pools:
        """New pools of `room` columns, which hold the `prefixes` from column `first` on."""
        for prefix in prefixes:
            self._columns.move_to_end(prefix)
        columns = torch.tensor([self._columns[prefix] for prefix in prefixes]).to(self._device)

        def filled(held: torch.Tensor) -> torch.Tensor:
            pool = held.new_zeros(1, held.shape[1], room, held.shape[3])
            pool[:, :, first : first + len(columns)] = held[:, :, columns.to(held.device)]
            return pool

        return [list(map(filled, sides)) for sides in self._pools]

    def keep(self, prefixes: Sequence[int], pools: Pools, first: int) -> None:
        """The `prefixes` are new, and stand in the `pools` from column `first` on."""
        prefixes = prefixes[: self._capacity]
        if not prefixes:
            return
        if not self._pools:
            self._pools = [list(map(self._room_like, sides)) for sides in pools]
        columns = torch.tensor(list(map(self._column_for, prefixes))).to(self._device)
        for held_sides, sides in zip(self._pools, pools, strict=True):
            for held, side in zip(held_sides, sides, strict=True):
                held[:, :, columns.to(held.device)] = side[:, :, first : first + len(columns)]

    def states(self, key: Hashable, compute: Callable[[], States]) -> States:
        """They must not be changed in place."""
        found = self._states.pop(key) if key in self._states else compute()
        self._states[key] = found
        while sum(map(_count, self._states.values())) > self._capacity:
            self._states.popitem(last=False)
        return found

    def _room_like(self, side: torch.Tensor) -> torch.Tensor:
        # Otherwise a gradient's request could not write to it.
        with torch.inference_mode(False):
            return side.new_empty(1, side.shape[1], self._capacity, side.shape[3])

    def _column_for(self, prefix: int) -> int:
        column = len(self._columns)
        if column == self._capacity:
            _, column = self._columns.popitem(last=False)
        self._columns[prefix] = column
        return column


def _count(states: States) -> int:
    return sum(state.shape[1] for state in states.values())
