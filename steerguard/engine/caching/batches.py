"""The cache of a batch of lines that is being decoded, filled with all but each last prompt token.

A *reader* is (owner, prompt). Lines whose edits leave the prompt alone share one reader.
"""

import os
from collections.abc import Sequence
from typing import Protocol

import torch
import transformers

from steerguard.engine.caching import native
from steerguard.engine.caching.layers import PreallocatedKVLayer, cache_inputs, cache_of
from steerguard.engine.caching.tree import EMPTY_COLUMN, TreeCache
from steerguard.engine.jobs.forward import Forward, attention_masks, left_padded
from steerguard.engine.jobs.tree import TokenTree
from steerguard.engine.jobs.types import SHARED, DecodeLine, ModelInputs

PromptReader = tuple[int, tuple[int, ...]]


class Batch(Protocol):
    def __init__(
        self, forward: Forward, lines: Sequence[DecodeLine], steps: int, size: int
    ) -> None: ...

    def inputs(self, tokens: torch.Tensor) -> ModelInputs:
        """The next step's inputs, for `tokens` [row, 1]."""

    def keep(self, rows: list[int]) -> None:
        """Go on with only these rows, in this order."""


class TreeBatch:
    """For a model that packs: every token that prompts have in common is read once."""

    def __init__(
        self, forward: Forward, lines: Sequence[DecodeLine], steps: int, size: int
    ) -> None:
        self._forward = forward
        readers = _readers(forward, lines)
        prompts = {
            prompt: row for row, prompt in enumerate(sorted({tokens for _, tokens in readers}))
        }
        tree = TokenTree([{"prompt": tokens, "answers": ()} for tokens in prompts], forward.layout)
        pool = TreeCache(forward, tree, size)
        cells = {(owner, prompts[prompt]) for owner, prompt in readers}
        pool.read_prompts(tree.prompt_copies(cells, edits_prompt=True))

        paths = {
            (owner, row): [pool.columns[owner, node] for node in tree.prompts[row]]
            for owner, row in cells
        }
        by_row = [paths[owner, prompts[tokens]] for owner, tokens in readers]
        shared = _shared_columns(by_row, forward)
        padded = left_padded([path[len(shared) :] for path in by_row], EMPTY_COLUMN)
        columns = padded["input_ids"].to(forward.device)
        # A row's keys are the shared ones, then padding, then its own.
        self._shared = len(shared)
        self._length = self._shared + columns.shape[1]
        self._padding = (columns == EMPTY_COLUMN).sum(1, keepdim=True)
        self._cache = cache_of(
            _batch_layer(layer.pool, shared, columns, steps) for layer in pool.layers
        )

    def inputs(self, tokens: torch.Tensor) -> ModelInputs:
        columns = torch.arange(self._length + 1, device=tokens.device)
        is_shared = columns < self._shared
        positions = torch.where(is_shared, columns, columns - self._padding)[:, None]
        visible = is_shared | (positions >= self._shared)
        masks = attention_masks(visible, positions[..., -1:], positions, self._forward.layout)
        self._length += 1
        return {
            "input_ids": tokens,
            "position_ids": positions[..., -1],
            "attention_mask": masks,
            **cache_inputs(self._forward, self._cache),
        }

    def keep(self, rows: list[int]) -> None:
        moves = [(source, target) for target, source in enumerate(rows) if source != target]
        sources, targets = torch.tensor(moves).long().view(-1, 2).T.to(self._forward.device)
        self._padding[targets] = self._padding[sources]
        self._padding = self._padding[: len(rows)]
        for layer in self._cache.layers:
            if isinstance(layer, PreallocatedKVLayer):
                layer.move_rows(sources, targets, len(rows))
            elif layer.get_seq_length():
                layer.reorder_cache(torch.tensor(rows).to(self._forward.device))


class NativeBatch:
    """For any model whose own cache can be branched: equal prompts are read once."""

    def __init__(
        self, forward: Forward, lines: Sequence[DecodeLine], steps: int, size: int
    ) -> None:
        self._forward = forward
        readers = _readers(forward, lines)
        distinct = {reader: row for row, reader in enumerate(dict.fromkeys(readers))}
        owners = [owner for owner, _ in distinct]
        prompts = [prompt[:-1] for _, prompt in distinct]
        self._cache, self._mask = native.read_prompts(forward, owners, prompts, size)
        self.keep([distinct[reader] for reader in readers])

    def inputs(self, tokens: torch.Tensor) -> ModelInputs:
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
        return native.continuing(self._forward, self._cache, tokens, self._mask)

    def keep(self, rows: list[int]) -> None:
        kept = torch.tensor(rows).to(self._forward.device)
        self._cache.reorder_cache(kept)
        self._mask = self._mask[kept]


def _readers(forward: Forward, lines: Sequence[DecodeLine]) -> list[PromptReader]:
    edits_prompt = forward.editor.edits["edits_prompt"]
    return [
        (line["edit"] if edits_prompt[line["edit"]] else SHARED, tuple(line["prompt"]))
        for line in lines
    ]


def _shared_columns(paths: list[list[int]], forward: Forward) -> list[int]:
    """The start of every row's path, if it is to be held once."""
    shared = list(os.path.commonprefix(paths))
    fewest = forward.layout.get("fewest_spared")
    return shared if fewest and len(shared) * (len(paths) - 1) >= fewest else []


def _batch_layer(
    pool: list[torch.Tensor], shared: list[int], columns: torch.Tensor, steps: int
) -> transformers.DynamicLayer:
    if not pool:  # the block makes no keys, or no prompt had a token to read
        return transformers.DynamicLayer()
    keys, values = (_rows_of(side, columns, steps) for side in pool)
    prefix = (pool[0][:, :, shared], pool[1][:, :, shared]) if shared else None
    return PreallocatedKVLayer(keys, values, columns.shape[1], prefix)


def _rows_of(pool: torch.Tensor, columns: torch.Tensor, steps: int) -> torch.Tensor:
    """[row, head, column, width] from a `pool` [1, head, column, width], with room for `steps`."""
    rows, length = columns.shape
    room = pool.new_empty(rows, pool.shape[1], length + steps, pool.shape[3])
    room[:, :, :length] = pool[0][:, columns.to(pool.device)].transpose(0, 1)
    return room
