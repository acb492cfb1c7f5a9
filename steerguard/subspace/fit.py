"""Find the components of the pooled covariance that carry variance in every task."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from steerguard.errors import InputError
from steerguard.subspace.moments import Moments, task_moments


@dataclass(frozen=True, eq=False)
class Subspace:
    """The top k `components` [d, k], each task's `shares` of variance on them [T, k], and which are `shared`."""

    tasks: tuple[str, ...]
    components: torch.Tensor
    variances: torch.Tensor
    shares: torch.Tensor
    shared: torch.Tensor
    rho: float
    tau: float
    m: int

    @property
    def basis(self) -> torch.Tensor:
        """Q, orthonormal, [d, |S|]."""
        return self.components[:, self.shared]

    @property
    def k(self) -> int:
        return self.components.shape[1]

    @property
    def size(self) -> int:
        return len(self.shared)

    @property
    def chance(self) -> float:
        """The overlap of a random direction."""
        return math.sqrt(self.size / len(self.components))

    def most_shared(self, rank: int) -> torch.Tensor:
        """The `rank` components that would be shared at the highest tau."""
        least = self.shares.topk(self.m, dim=0).values[-1]
        return self.components[:, least.topk(min(rank, self.k)).indices]

    def overlap(self, vector: Any) -> float:
        """‖Qᵀv‖ / ‖v‖."""
        v = self._checked(vector)
        if not v.any():
            raise InputError("a zero vector has no overlap")
        return float((v @ self.basis.double()).norm() / v.norm())

    def repair(self, vector: Any, alpha: float = 1.0, top: int | None = None) -> Any:
        """v − αQQᵀv, as the kind of array that came in. With `top`, Q is that many leading components instead."""
        if not 0 <= alpha <= 1:
            raise InputError(f"alpha is {alpha}; it must be from 0 to 1")
        if top is not None and not 0 < top <= self.k:
            raise InputError(f"top is {top}; this basis has components 1 to {self.k}")
        v, q = self._checked(vector), (self.basis if top is None else self.components[:, :top]).double()
        repaired = v - alpha * q @ (v @ q)
        given = torch.as_tensor(vector)
        repaired = repaired.to(given) if given.is_floating_point() else repaired
        return repaired if isinstance(vector, torch.Tensor) else repaired.numpy()

    def _checked(self, vector: Any) -> torch.Tensor:
        v = torch.as_tensor(vector).detach().cpu().double()
        if v.shape != (len(self.components),):
            raise InputError(f"the vector has shape {list(v.shape)}, but the basis has width {len(self.components)}")
        return v


class Spectrum:
    """The eigendecomposition of the tasks' mean covariance. Any rho, tau and m can be read off it."""

    def __init__(self, tasks: Mapping[str, Moments]) -> None:
        self.tasks = dict(tasks)
        pooled = torch.zeros_like(next(iter(tasks.values())).scatter)
        for own in tasks.values():
            pooled.add_(own.scatter, alpha=1 / (own.count * len(tasks)))
        values, vectors = torch.linalg.eigh(pooled)
        self.variances, self.vectors = values.flip(0).clamp(min=0), vectors.flip(1)
        self._loads = torch.empty(len(tasks), 0, dtype=torch.float64)

    def k(self, rho: float) -> int:
        """The fewest components that hold a share `rho` of the variance."""
        if not 0 < rho <= 1:
            raise InputError(f"rho is {rho}; it must be above 0 and at most 1")
        held = self.variances.cumsum(0)
        return int((held < (rho - 1e-12) * held[-1]).sum()) + 1

    def shares(self, k: int) -> torch.Tensor:
        """r[t, i]: task t's variance along component i, over its sum on the top k."""
        known = self._loads.shape[1]
        if k > known:
            q = self.vectors[:, known:k].contiguous()
            loads = [(own.scatter @ q).mul_(q).sum(0) / own.count for own in self.tasks.values()]
            self._loads = torch.cat([self._loads, torch.stack(loads)], dim=1)
        return self._loads[:, :k] / self._loads[:, :k].sum(1, keepdim=True)

    def subspace(self, rho: float = 0.95, tau: float | None = None, m: int | None = None) -> Subspace:
        """Shared means a share of at least `tau` (3/k by default) in at least `m` tasks (all by default)."""
        k = self.k(rho)
        tau, m = 3 / k if tau is None else tau, len(self.tasks) if m is None else m
        if not tau > 0:
            raise InputError(f"tau is {tau}; it must be above 0")
        if not 1 <= m <= len(self.tasks):
            raise InputError(f"m is {m}; it must be from 1 to the number of tasks, {len(self.tasks)}")
        shares = self.shares(k)
        shared = ((shares >= tau).sum(0) >= m).nonzero()[:, 0]
        components = self.vectors[:, :k].float().contiguous()
        return Subspace(tuple(self.tasks), components, self.variances[:k].clone(), shares, shared, rho, tau, m)


def fit_subspace(
    tasks: Mapping[str, Any], rho: float = 0.95, tau: float | None = None, m: int | None = None
) -> Subspace:
    """The subspace that `tasks` share. Each gives states [n, d], an iterable of such chunks, or its `Moments`."""
    return Spectrum(task_moments(tasks)).subspace(rho, tau, m)
