"""The jobs that score given answers."""

from __future__ import annotations

from steerguard.engine.jobs.forward import Forward
from steerguard.engine.jobs.heads import Head
from steerguard.engine.jobs.readers import ContrastReader, CrossEntropyReader, Reader
from steerguard.engine.jobs.types import UNEDITED, Budget, Cell, ModelLayout, ScoreRequest, Traced


def log_probs(
    model: Traced, layout: ModelLayout, request: ScoreRequest, budget: Budget
) -> dict[Cell, list[float]]:
    """For each cell, the summed log-probability of each of its row's answers."""
    return _sums(model, layout, request, budget, Reader)


def contrasts(
    model: Traced, layout: ModelLayout, request: ScoreRequest, budget: Budget
) -> dict[Cell, list[float]]:
    """The same up to one constant for each cell, which is less work."""
    return _sums(model, layout, request, budget, ContrastReader)


def divergences(
    model: Traced, layout: ModelLayout, request: ScoreRequest, budget: Budget
) -> dict[Cell, list[float]]:
    """For each cell, KL(unedited ‖ edited) along its row's one answer.

    Every row needs its unedited cell.
    """
    entropies = _sums(model, layout, request, budget, CrossEntropyReader)
    return {
        (edit, row): [entropy - entropies[UNEDITED, row][0]]
        for (edit, row), (entropy,) in entropies.items()
    }


def _sums(
    model: Traced, layout: ModelLayout, request: ScoreRequest, budget: Budget, kind: type[Reader]
) -> dict[Cell, list[float]]:
    head = layout.get("fused_head") or Head()
    reader = kind(request, head)
    forward = Forward(model, layout, request["edits"], head.reads_states)
    request["scorer"](forward, request, budget["pass_tokens"], reader)
    # Plain lists: thousands of small tensors are slow to send.
    return reader.sums
