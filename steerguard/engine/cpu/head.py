"""A head for the CPU that holds few logits at once: each tile is summed while in cache."""

import math
from typing import Any

import torch

from steerguard.engine.cpu import linear
from steerguard.engine.jobs.heads import Head

# Tokens of the vocabulary in one tile.
TILE = 1024
# Answer tokens picked at once. A row may have thousands of answers.
PICKS = 4096
# Places whose whole logits are held at once. Enough for quick products, and few enough that the
# allocator uses their memory again.
TAUGHT_PLACES = 112


class FusedHead(Head):
    """Works on the head's input, for a model whose logits are that times `weight`."""

    reads_states = True

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight

    def log_probs(
        self, outputs: torch.Tensor, places: torch.Tensor, tokens: torch.Tensor
    ) -> torch.Tensor:
        picked = self.logits(outputs, places, tokens)
        best = picked.new_zeros(len(outputs))
        best.scatter_reduce_(0, places, picked, "amax", include_self=False)
        return (picked - best[places] - self._log_sums(outputs, best)[places]).clamp_(max=0)

    def logits(
        self, outputs: torch.Tensor, places: torch.Tensor, tokens: torch.Tensor
    ) -> torch.Tensor:
        chunks = zip(places.split(PICKS), tokens.split(PICKS), strict=True)
        return torch.cat([(outputs[at] * self._weight[read]).sum(-1) for at, read in chunks])

    def reference(self, outputs: torch.Tensor) -> torch.Tensor:
        """The mean row of the head under each distribution. Times a state, it is the mean logit."""
        probabilities = linear.product(outputs, self._weight).softmax(-1)
        return linear.product(probabilities, self._weight.T)

    def cross_entropies(
        self, outputs: torch.Tensor, references: torch.Tensor, matches: torch.Tensor
    ) -> torch.Tensor:
        return self._log_sums(outputs, (outputs * references[matches]).sum(-1))

    @torch.no_grad()
    def teacher_slope(
        self,
        outputs: torch.Tensor,
        tokens: torch.Tensor,
        wanted: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        count = math.ceil(len(outputs) / TAUGHT_PLACES)
        parts = (tensor.tensor_split(count) for tensor in (outputs, tokens, wanted, weights))
        slopes = []
        for states, *lesson in zip(*parts, strict=True):
            at_logits = super().teacher_slope(linear.product(states, self._weight), *lesson)
            slopes.append(linear.product(at_logits, self._weight.T))
        return torch.cat(slopes)

    def _log_sums(self, states: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
        """log Σ exp(logit - base), in float64.

        `base` is at most the largest logit and seldom far below, which saves a pass to find that.
        """
        # exp2 is the quicker kernel.
        scaled = states / math.log(2)
        shift = base[:, None] / math.log(2)
        total = torch.zeros(len(states), dtype=torch.float64)
        for weights in self._weight.split(TILE):
            total += linear.product(scaled, weights).sub_(shift).exp2_().sum(1)
        log_sums = total.log()
        overflowed = log_sums.isinf()  # the base is over 88 nats below the largest logit
        if overflowed.any():
            logits = linear.product(states[overflowed], self._weight)
            log_sums[overflowed] = logits.logsumexp(-1).double() - base[overflowed]
        return log_sums


@torch.no_grad()
def fused_head(twin: Any) -> FusedHead | None:
    """None if the model does anything more to its logits, such as capping them."""
    head = twin.get_output_embeddings()
    if not linear.is_plain(head) or head.bias is not None or head._forward_pre_hooks:
        return None
    given = []
    with head.register_forward_pre_hook(lambda _, args: given.append(args[0])):
        logits = twin(torch.arange(3)[None], use_cache=False).logits
    return FusedHead(head.weight) if torch.equal(logits, head.forward(given[0])) else None
