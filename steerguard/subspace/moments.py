"""All that is kept of a task's states: their count, mean and scatter, in float64."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch

from steerguard.core.errors import InputError, blaming

Array = torch.Tensor | np.ndarray
States: TypeAlias = "Moments | Array | Iterable[Array]"
# States that are widened to float64 at once.
CHUNK_ROWS = 2048
# Rows of a scatter matrix in one product: enough to keep the cores busy.
STRIP_ROWS = 128


@dataclass(frozen=True, eq=False)
class Moments:
    """`mean` is [d], and `scatter` [d, d] is the sum of the centred states' outer products."""

    count: int
    mean: torch.Tensor
    scatter: torch.Tensor

    @classmethod
    def of(cls, states: States) -> "Moments":
        """From an array [n, d], or from an iterable of them, which is read once and not kept."""
        if isinstance(states, Moments):
            return states
        total = None
        for chunk in _chunks(states):
            rows = chunk.cpu().double()
            # Centred before squaring: a state's mean can dwarf its spread.
            centred = rows - rows.mean(0)
            part = cls(len(rows), rows.mean(0), centred.T @ centred)
            total = part if total is None else total + part
        if total is None:
            raise InputError("there are no states")
        return total

    @classmethod
    def empty(cls, width: int) -> "Moments":
        zero = torch.zeros((), dtype=torch.float64)
        return cls(0, zero.expand(width), zero.expand(width, width))

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        gap = other.mean - self.mean
        share = other.count / max(count, 1)
        scatter = (self.scatter + other.scatter).addr_(gap, gap, alpha=self.count * share)
        return Moments(count, self.mean + share * gap, scatter)

    @property
    def covariance(self) -> torch.Tensor:
        return self.scatter / self.count


def task_moments(tasks: Mapping[str, States]) -> dict[str, Moments]:
    """Each task's moments, checked for a fit."""
    if len(tasks) < 2:
        raise InputError(f"a shared subspace needs at least two tasks, and there are {len(tasks)}")
    by_task = {}
    for name, states in tasks.items():
        with blaming(f"task {name!r}"):
            moments = by_task[name] = Moments.of(states)
            if not moments.scatter.diagonal().isfinite().all():
                raise InputError("its states hold NaN or infinite values")
            if moments.count < 2 or moments.scatter.trace() <= 0:
                raise InputError(f"its {moments.count} states don't vary")
    widths = sorted({len(moments.mean) for moments in by_task.values()})
    if len(widths) > 1:
        raise InputError(f"the tasks' states differ in width: {widths}")
    return by_task


def variances_along(moments: Moments, directions: torch.Tensor) -> torch.Tensor:
    """qᵀCq for each column q of `directions` [d, k]. Symmetry halves the products."""
    q = directions.to(moments.scatter.dtype)
    total = q.new_zeros(q.shape[1])
    for start in range(0, len(q), STRIP_ROWS):
        end = start + STRIP_ROWS
        on_diagonal = moments.scatter[start:end, start:end] @ q[start:end]
        image = on_diagonal.addmm_(moments.scatter[start:end, end:], q[end:], alpha=2)
        total += image.mul_(q[start:end]).sum(0)
    return total / moments.count


def energy(tasks: Iterable[Moments], directions: torch.Tensor) -> torch.Tensor:
    """Mean (qᵀh)² for each column q, uncentred, with tasks weighed equally."""
    q = directions.double()
    by_task = [variances_along(moments, q) + (moments.mean @ q) ** 2 for moments in tasks]
    return torch.stack(by_task).mean(0)


def _chunks(states: Array | Iterable[Array]) -> Iterator[torch.Tensor]:
    """An iterable may also hold single states [d]."""
    is_whole = hasattr(states, "shape")
    width = None
    for array in [states] if is_whole else states:
        rows = torch.as_tensor(array).detach()
        if rows.ndim == 1 and not is_whole:
            rows = rows[None]
        if rows.ndim != 2 or width not in (None, rows.shape[1]):
            raise InputError(f"states must be [n, d] with one d, and these are {list(rows.shape)}")
        if len(rows):
            width = rows.shape[1]
            yield from rows.split(CHUNK_ROWS)
