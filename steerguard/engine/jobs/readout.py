"""Reduce logits to a few numbers before they leave the model's side."""

from __future__ import annotations

from typing import Any

import torch


def from_logits(logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The log-probability of each token at its row, for rising `rows`. Rows go a few at a time, to stay in cache."""
    count = 16 if logits.device.type == "cpu" else 1024
    places = (rows % count * logits.shape[1] + tokens).to(logits.device).split(torch.bincount(rows // count).tolist())
    parts = zip(logits.split(count), places, strict=False)
    return torch.cat([part.log_softmax(-1, dtype=torch.float32).take(own) for part, own in parts])


def answer_sums(outputs: torch.Tensor, reads: list[list[int]], targets: list[list[int]], pick: Any) -> torch.Tensor:
    """For each answer, the summed log-probability of its tokens `targets`, which `pick` finds at its rows `reads`."""
    rows, order = torch.tensor([row for answer in reads for row in answer]).sort()
    tokens = torch.tensor([token for answer in targets for token in answer])[order]
    owner = torch.repeat_interleave(torch.tensor([len(answer) for answer in reads]))[order]
    return torch.zeros(len(reads), dtype=torch.float64).index_add_(0, owner, pick(outputs, rows, tokens).cpu().double())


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
