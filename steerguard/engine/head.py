"""A faster language-model head for the CPU, used only on our own copy of a model's modules."""

from typing import Any

import torch

_TILE = 1024


class TiledHead(torch.nn.Linear):
    """The same product, a tile of the vocabulary at a time, into memory that is kept between passes.

    A pass's logits are too large for the allocator to reuse, and faulting fresh pages in for one very wide product
    costs a sixth of a packed pass. The logits hold only until the next call, by when every job has reduced them.
    """

    _room: torch.Tensor | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        states = input.reshape(-1, self.in_features)
        if self._room is None or len(self._room) < len(states):
            self._room = None
            # Rows a multiple of 4,096 bytes apart would compete for the same cache lines.
            self._room = states.new_empty(len(states), self.out_features + 16)[:, : self.out_features]
        logits = self._room[: len(states)]
        for weights, tile in zip(self.weight.split(_TILE), logits.split(_TILE, dim=1), strict=True):
            torch.mm(states, weights.T, out=tile)
        return logits.view(*input.shape[:-1], -1)


def tile_head(model: Any) -> None:
    head = model.get_output_embeddings()
    plain = type(head) is torch.nn.Linear and head.bias is None and "forward" not in vars(head)
    if plain and head.weight.device.type == "cpu" and head.weight.dtype == torch.float32:
        head.__class__ = TiledHead
