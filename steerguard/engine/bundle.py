"""Edits in the plain form that travels to a job."""

from collections.abc import Sequence
from typing import Any

import torch

from steerguard.core.edit import Edit


def bundle(edits: Sequence[Edit]) -> dict[str, Any]:
    """Per layer: one matrix for the edits that only add a vector there, and a list of the other terms."""
    layers = [sorted({term.layer for term in edit.terms}) for edit in edits]
    terms = {}
    for layer in sorted({layer for own in layers for layer in own}):
        # One more slot than edits, so that owner -1 finds the empty slot 0.
        slots, spans, shifts, others = [0] * (len(edits) + 1), [(1, 0)], [], []
        for index, edit in enumerate(edits):
            own = [term for term in edit.terms if term.layer == layer]
            if len(own) == 1 and own[0].basis is None and own[0].shift is not None and own[0].shift.ndim == 1:
                slots[index] = len(spans)
                spans.append(own[0].span)
                shifts.append(own[0].shift)
            else:
                others += [(index, *term.span, term.shift, term.basis, term.alpha) for term in own]
        terms[layer] = {
            "slots": torch.tensor(slots),
            "spans": torch.tensor(spans),
            "shifts": torch.stack([torch.zeros_like(shifts[0]), *shifts]) if shifts else None,
            "others": others,
        }
    return {"terms": terms, "layers": layers, "own_prompt": [edit.first_step < 0 for edit in edits]}
