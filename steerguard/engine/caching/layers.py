"""The layers of the caches that we fill ourselves, and how a cache is handed to a model."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from steerguard.engine.cpu import decoding
from steerguard.engine.jobs.forward import Forward
from steerguard.engine.jobs.types import ModelInputs

# transformers' own class, whose layers differ by architecture.
Cache = Any
KeysAndValues = tuple[torch.Tensor, torch.Tensor]


def takes(forward: Forward, name: str) -> bool:
    """Whether the model's forward has this parameter."""
    return name in inspect.signature(type(forward.model._module).forward).parameters


def cache_inputs(forward: Forward, cache: Cache) -> ModelInputs:
    # transformers 5.24 renamed it. Before that, Mamba and its kin had a name of their own.
    name = next((name for name in ("cache", "cache_params") if takes(forward, name)), None)
    return {name or "past_key_values": cache, "use_cache": True}


def cache_of(layers: Iterable[transformers.DynamicLayer]) -> Cache:
    cache = transformers.DynamicCache()
    cache.layers.extend(layers)
    return cache


class PooledKVLayer(transformers.DynamicLayer):
    """One block's keys and values for the copies of a tree, a column for each.

    `aim` chooses the columns that the next pass sees, and those that it fills.
    """

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.columns = columns
        self.pool: list[torch.Tensor] = []
        self.aim(torch.empty(0, dtype=torch.long), None, False)

    def aim(self, seen: torch.Tensor, filled: slice | None, isolates: bool) -> None:
        """With `isolates`, a NaN in one copy is hidden from the others in the pass."""
        self._seen = seen
        self._filled = filled
        self._isolates = isolates

    def get_seq_length(self) -> int:
        return len(self._seen)

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: object, **kwargs: object
    ) -> KeysAndValues:
        """Both are [1, head, token, width]."""
        if not self.pool:
            self.pool = [
                side.new_zeros(1, side.shape[1], self.columns, side.shape[3])
                for side in (keys, values)
            ]
        return self._joined(self.pool[0], keys), self._joined(self.pool[1], values)

    def _joined(self, pool: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        if self._filled:
            pool[:, :, self._filled] = new
        joined = torch.cat([pool.index_select(2, self._seen.to(pool.device)), new], dim=2)
        return joined.nan_to_num_(0.0, 0.0, 0.0) if self._isolates else joined


class PreallocatedKVLayer(transformers.DynamicLayer):
    """One block's keys and values [row, head, column, width], of which `length` columns are used.

    Growing them at every step would cost as much as the step itself. A `prefix` has one row, which
    precedes them all. Only `cpu.decoding` can attend to it.
    """

    def __init__(
        self, keys: torch.Tensor, values: torch.Tensor, length: int, prefix: KeysAndValues | None
    ) -> None:
        super().__init__()
        self._prefix = prefix
        self.lazy_initialization(keys, values)
        self._all_keys = keys
        self._all_values = values
        self._show(len(keys), length)

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: object, **kwargs: object
    ) -> KeysAndValues:
        self._show(len(keys), self.keys.shape[2] + 1)
        self.keys[:, :, -1:] = keys
        self.values[:, :, -1:] = values
        if self._prefix:
            decoding.prefixes[self.keys] = self._prefix
        return self.keys, self.values

    def move_rows(self, sources: torch.Tensor, targets: torch.Tensor, rows: int) -> None:
        """Overwrite some rows with others, and keep only the first `rows`."""
        for side in (self.keys, self.values):
            side[targets.to(side.device)] = side[sources.to(side.device)]
        self._show(rows, self.keys.shape[2])

    def _show(self, rows: int, length: int) -> None:
        self.keys = self._all_keys[:rows, :, :length]
        self.values = self._all_values[:rows, :, :length]
