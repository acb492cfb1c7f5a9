"""Ask a model what dtype it runs in, and whether packing is exact on it."""

from __future__ import annotations

from typing import Any

import nnsight
import torch

from steerguard.engine.jobs import packed, unpacked
from steerguard.engine.jobs.packed import read_and_leave
from steerguard.engine.jobs.unpacked import right_padded


def dtype_of(model: Any, layout: dict[str, Any], work: dict[str, Any], size: int) -> torch.dtype:
    with model.trace(**right_padded([[layout["pad"]]], layout["pad"])):
        found = nnsight.save(read_and_leave(model, layout, [0]))
    return found[0][0].dtype


def packing_error(model: Any, layout: dict[str, Any], work: dict[str, Any], size: int) -> float:
    """The largest gap between packed and ordinary scores of `work`, in nats per token."""
    plain = unpacked.score(model, layout, work, size)
    try:
        together = packed.score(model, layout, work, size)
    except Exception as error:  # a model that takes no 4D mask says so in its own way
        if "memory" in str(error):
            raise
        return float("inf")
    gaps = []
    for cell, values in plain.items():
        lengths = torch.tensor([len(answer) for answer in work["rows"][cell[1]][1]])
        gaps.append((torch.tensor(values) - torch.tensor(together[cell])).abs() / lengths)
    return float(torch.cat(gaps).max())
