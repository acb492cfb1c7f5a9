"""Find the components of the pooled covariance that carry variance in every task."""

from collections.abc import Mapping

import torch

from steerguard.core.errors import InputError
from steerguard.subspace.moments import Moments, States, task_moments, variances_along
from steerguard.subspace.shared import Subspace

# By default a task uses a component if it holds this many times an even share of its variance.
EVEN_SHARES = 3
# So that a `rho` of 1 is reached in spite of rounding.
ROUNDING = 1e-12


class Spectrum:
    """The eigenvectors of the tasks' mean covariance. Any rho, tau and m can be read off it.

    `variances` is [d], from the largest down, and `vectors` [d, d] has one in each column.
    """

    def __init__(self, tasks: Mapping[str, Moments]) -> None:
        self.tasks = dict(tasks)
        pooled = torch.zeros_like(next(iter(tasks.values())).scatter)
        for moments in tasks.values():
            pooled.add_(moments.scatter, alpha=1 / (moments.count * len(tasks)))
        values, vectors = torch.linalg.eigh(pooled)
        self.variances: torch.Tensor = values.flip(0).clamp(min=0)
        self.vectors: torch.Tensor = vectors.contiguous().flip(1)
        self._loads = torch.empty(len(tasks), 0, dtype=torch.float64)

    def k(self, rho: float) -> int:
        """The fewest components that hold a share `rho` of the variance."""
        if not 0 < rho <= 1:
            raise InputError(f"rho is {rho}; it must be above 0 and at most 1")
        held = self.variances.cumsum(0)
        return int((held < (rho - ROUNDING) * held[-1]).sum()) + 1

    def subspace(
        self, rho: float = 0.95, tau: float | None = None, m: int | None = None
    ) -> Subspace:
        """Shared means a share of at least `tau` in at least `m` tasks: by default 3/k, in all."""
        k = self.k(rho)
        tau = EVEN_SHARES / k if tau is None else tau
        count = len(self.tasks)
        m = count if m is None else m
        if not tau > 0:
            raise InputError(f"tau is {tau}; it must be above 0")
        if not 1 <= m <= count:
            raise InputError(f"m is {m}; it must be from 1 to the number of tasks, {count}")
        shares = self._shares(k)
        return Subspace(
            tasks=tuple(self.tasks),
            components=self.vectors[:, :k].float().contiguous(),
            variances=self.variances[:k].clone(),
            shares=shares,
            shared=((shares >= tau).sum(0) >= m).nonzero()[:, 0],
            rho=rho,
            tau=tau,
            m=m,
        )

    def _shares(self, k: int) -> torch.Tensor:
        """[task, k]: each task's variance along a component, over its sum on the top k."""
        known = self._loads.shape[1]
        if k > known:
            further = self.vectors[:, known:k].contiguous()
            loads = [variances_along(moments, further) for moments in self.tasks.values()]
            self._loads = torch.cat([self._loads, torch.stack(loads)], dim=1)
        return self._loads[:, :k] / self._loads[:, :k].sum(1, keepdim=True)


def fit_subspace(
    tasks: Mapping[str, States], rho: float = 0.95, tau: float | None = None, m: int | None = None
) -> Subspace:
    """The subspace that `tasks` share. Each gives states [n, d], chunks of them, or `Moments`."""
    return Spectrum(task_moments(tasks)).subspace(rho, tau, m)
