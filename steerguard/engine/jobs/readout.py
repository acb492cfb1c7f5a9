"""Reduce logits to a few numbers before they leave the model's side."""

from __future__ import annotations

import torch


def normalisers(logits: torch.Tensor) -> torch.Tensor:
    """logsumexp of each row in float32, by the fused log_softmax, a few rows at a time so that it stays in cache."""
    parts = logits.split(8 if logits.device.type == "cpu" else 1024)
    return torch.cat([part.amax(-1).float() - part.log_softmax(-1, dtype=torch.float32).amax(-1) for part in parts])


def answer_sums(logits: torch.Tensor, reads: list[list[int]], targets: list[list[int]]) -> torch.Tensor:
    """For each answer, the summed log-probability of its tokens `targets`, read at the rows `reads` of `logits`."""
    rows = torch.tensor([row for answer in reads for row in answer], device=logits.device)
    tokens = torch.tensor([token for answer in targets for token in answer], device=logits.device)
    picked = (logits[rows, tokens].float() - normalisers(logits)[rows]).cpu().double()
    owner = torch.repeat_interleave(torch.tensor([len(answer) for answer in reads]))
    return torch.zeros(len(reads), dtype=torch.float64).index_add_(0, owner, picked)


def reference_of(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The unedited distribution along one reply, and its summed negative entropy."""
    logp = logits.float().log_softmax(-1)
    p = logp.exp()
    return p, torch.where(p > 0, p * logp, 0.0).sum(-1).double().sum()


def divergence(reference: tuple[torch.Tensor, torch.Tensor], logits: torch.Tensor) -> torch.Tensor:
    """KL(unedited ‖ edited), summed along one reply. Logits of -inf, for unused tokens, count as impossible."""
    p, negative_entropy = reference
    logq = logits.float().log_softmax(-1).clamp_(min=-1e30)
    return (negative_entropy - logq.mul_(p).sum(-1).double().sum()).cpu().reshape(1)
