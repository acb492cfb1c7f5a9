"""Reduce a pass's outputs [place, ...] to one number for each token, on the model's device."""

from __future__ import annotations

import torch

# Places reduced at once. On the CPU they stay in cache; a GPU wants few, large kernels.
CPU_PLACES = 16
GPU_PLACES = 1024
# An unused token may have a logit of -inf. This is as impossible, and gives 0 when weighed by 0.
IMPOSSIBLE = -1e30
# A smaller sum of probabilities is rounding.
LEAST_MASS = 1e-12


class Head:
    """Works on logits. Indices come on the host."""

    # Whether the outputs are the head's input, in place of logits.
    reads_states = False

    def log_probs(
        self, outputs: torch.Tensor, places: torch.Tensor, tokens: torch.Tensor
    ) -> torch.Tensor:
        """The log-probability of each of `tokens`, at its one of `places`."""
        count = _places_at_once(outputs)
        order = places.argsort(stable=True)
        chunks = places[order] // count
        within = (places[order] % count) * outputs.shape[1] + tokens[order]
        within, restoring = torch.stack([within, order.argsort()]).to(outputs.device)
        wanted = within.split(torch.bincount(chunks).tolist())
        picked = []
        for logits, indices in zip(outputs.split(count), wanted, strict=False):
            picked.append(logits.log_softmax(-1, dtype=torch.float32).flatten()[indices])
        return torch.cat(picked)[restoring]

    def logits(
        self, outputs: torch.Tensor, places: torch.Tensor, tokens: torch.Tensor
    ) -> torch.Tensor:
        """The logit of each of `tokens`, at its one of `places`."""
        return outputs[places.to(outputs.device), tokens.to(outputs.device)].float()

    def reference(self, outputs: torch.Tensor) -> torch.Tensor:
        """What `cross_entropies` needs to know of these distributions."""
        return outputs.detach().softmax(-1, dtype=torch.float32)

    def cross_entropies(
        self, outputs: torch.Tensor, references: torch.Tensor, matches: torch.Tensor
    ) -> torch.Tensor:
        """Of each place, against the row of `references` that `matches` names for it."""
        count = _places_at_once(outputs)
        entropies = []
        chunks = zip(outputs.split(count), matches.to(outputs.device).split(count), strict=True)
        for logits, rows in chunks:
            log_q = logits.log_softmax(-1, dtype=torch.float32).clamp(min=IMPOSSIBLE)
            entropies.append(-(references[rows] * log_q).sum(-1))
        return torch.cat(entropies)

    def teacher_slope(
        self,
        outputs: torch.Tensor,
        tokens: torch.Tensor,
        wanted: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        """The gradient at `outputs` of each place's KL from its forecast, times its weight.

        At the logits that is the model's distribution less the teacher's, which has the `wanted`
        probabilities for `tokens` [place, k], and shares what is left over as the model does.
        """
        slope = outputs.softmax(-1, dtype=torch.float32)
        listed = slope.gather(1, tokens)
        slope.scatter_(1, tokens, 0.0)
        left_over = (1 - wanted.sum(1)).clamp(min=0) / slope.sum(1).clamp(min=LEAST_MASS)
        slope *= (weights * (1 - left_over))[:, None]
        return slope.scatter_(1, tokens, (listed - wanted) * weights[:, None])


def _places_at_once(outputs: torch.Tensor) -> int:
    return CPU_PLACES if outputs.is_cpu else GPU_PLACES
