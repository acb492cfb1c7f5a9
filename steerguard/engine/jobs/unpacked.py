"""Score with one ordinary sequence per edit and answer.

This is for models that a packed mask would misrepresent: an exceeded sliding window, ALiBi, recurrent layers. The
model builds its own causal mask, so each position is what stepwise decoding computes there.
"""

from __future__ import annotations

from typing import Any

import nnsight
import torch

from steerguard.engine.jobs.edits import edit_block, layers_of
from steerguard.engine.jobs.readout import answer_sums, divergence, from_logits, reference_of


def score(model: Any, layout: dict[str, Any], work: dict[str, Any], size: int) -> dict[Any, list[float]]:
    """The same contract as `packed.score`."""
    results: dict[Any, list[torch.Tensor]] = {}
    for row, (prompt, answers) in enumerate(work["rows"]):
        lines = [(edit, answer) for edit, own in sorted(work["cells"]) if own == row for answer in answers]
        count = max(size // (len(prompt) + max(map(len, answers))), 1)
        for at in range(0, len(lines), count):
            batch = lines[at : at + count]
            logits = _logits(model, layout, work["edits"], prompt, batch)
            for (edit, answer), own in zip(batch, logits, strict=True):
                if work["kl"]:
                    if edit == 0:
                        reference = reference_of(own[: len(answer)])
                    value = divergence(reference, own[: len(answer)])
                else:
                    value = answer_sums(own, [list(range(len(answer)))], [answer], from_logits)
                results.setdefault((edit, row), []).append(value)
    return {cell: torch.cat(values).tolist() for cell, values in results.items()}


def right_padded(sequences: list[Any], pad: int) -> dict[str, Any]:
    """No real token can see padding on its right, so the mask is all ones."""
    longest = max(map(len, sequences))
    ids = torch.tensor([[*tokens, *[pad] * (longest - len(tokens))] for tokens in sequences])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}


def _logits(model: Any, layout: dict[str, Any], bundle: dict[str, Any], prompt: Any, lines: list[Any]) -> torch.Tensor:
    feed = right_padded([[*prompt, *answer[:-1]] for _, answer in lines], layout["pad"])
    count, length = feed["input_ids"].shape
    keep = length - len(prompt) + 1
    step = (torch.arange(length) - len(prompt) + 1).clamp(min=-1).expand(count, -1)
    owner = torch.tensor([edit for edit, _ in lines])[:, None].expand(-1, length)
    terms = {layer: bundle["terms"][layer] for layer in layers_of(bundle, {edit for edit, _ in lines})}
    with model.trace(**feed, logits_to_keep=keep):
        logits = nnsight.save(_forward(model, layout, owner, step, terms))
    return logits[:, -keep:]


def _forward(model: Any, layout: dict[str, Any], owner: Any, step: Any, terms: dict[int, Any]) -> torch.Tensor:
    blocks = model.get(layout["blocks"])
    for layer, own in terms.items():
        edit_block(blocks[layer], owner, step, own)
    return model.output.logits
