"""A faster language-model head for the CPU, used only on our own copy of a model's modules."""

import math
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

    def from_states(self, states: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """The log-probability of each token at its row of `states`. Each tile of logits is summed while in cache."""
        pairs = zip(rows.split(4096), tokens.split(4096), strict=True)  # a row may have thousands of answers
        picked = torch.cat([torch.linalg.vecdot(states[own], self.weight[read]) for own, read in pairs])
        # Counted from the row's best picked logit, which saves a pass to find the largest of all.
        base = picked.new_zeros(len(states)).scatter_reduce_(0, rows, picked, "amax", include_self=False)
        scaled, shift = states / math.log(2), base[:, None] / math.log(2)
        tile, total = states.new_empty(len(states), _TILE // 2), torch.zeros(len(states), dtype=torch.float64)
        for weights in self.weight.split(tile.shape[1]):
            total += torch.mm(scaled, weights.T, out=tile[:, : len(weights)]).sub_(shift).exp2_().sum(1)
        above = total.log()
        if (far := above.isinf()).any():  # that logit is over 88 nats below the largest
            above[far] = self(states[far]).logsumexp(-1).double() - base[far]
        return (picked - base[rows] - above[rows]).clamp_(max=0)


def tile_head(model: Any) -> Any:
    """Returns the head's `from_states`, if the model does nothing more to its logits."""
    head = model.get_output_embeddings()
    plain = type(head) is torch.nn.Linear and head.bias is None and "forward" not in vars(head)
    if not (plain and head.weight.device.type == "cpu" and head.weight.dtype == torch.float32):
        return None
    head.__class__, given = TiledHead, []
    with head.register_forward_pre_hook(lambda _, args: given.append(args[0])):
        logits = model(torch.arange(3, device=model.device)[None], use_cache=False).logits.clone()
    return head.from_states if torch.equal(logits, head.forward(given[0])) else None
