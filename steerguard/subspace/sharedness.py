"""Is the shared set larger than tasks that share nothing would give?"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from steerguard.core.errors import InputError
from steerguard.core.stats import LEVEL, null_p
from steerguard.subspace.fit import Spectrum
from steerguard.subspace.moments import Moments, States, task_moments
from steerguard.subspace.shared import Subspace

# With fewer draws, no p-value is as low as 5%.
FEWEST_DRAWS = 19
# These need no refit, so they cost almost nothing.
PERMUTATIONS = 499


@dataclass(frozen=True)
class Sharedness:
    """The number of shared components, against two nulls.

    The scramble decides: the permutation null also rejects for tasks that share nothing.
    """

    size: int
    k: int
    tau: float
    scramble: tuple[int, ...]
    permutation: tuple[int, ...]

    @property
    def p_scramble(self) -> float:
        return null_p(self.size, self.scramble)

    @property
    def p_permutation(self) -> float:
        return null_p(self.size, self.permutation)

    @property
    def supported(self) -> bool:
        return self.p_scramble <= LEVEL

    @property
    def status(self) -> Literal["supported", "not supported", "inconclusive"]:
        if self.supported:
            return "supported"
        return "inconclusive" if self._capacity <= max(self._critical, 2) else "not supported"

    @property
    def reason(self) -> str:
        found = (
            f"{self.size} of {self.k} components are shared (scramble null: p = "
            f"{self.p_scramble:.3g})"
        )
        if self.status != "inconclusive":
            return f"{found}."
        return (
            f"{found}, but at tau = {self.tau:.3g} at most {self._capacity} could be, too few to "
            "tell from the null. Try a higher rho, which keeps more components."
        )

    @property
    def _capacity(self) -> int:
        # A task's shares sum to 1, so no more than 1/tau of them can reach tau.
        return min(int(1 / self.tau + 1e-9), self.k)

    @property
    def _critical(self) -> int:
        return sorted(self.scramble)[int((1 - LEVEL) * len(self.scramble))]


def scrambled(tasks: Mapping[str, Moments], draws: int, seed: int) -> Iterator[Spectrum]:
    """Refits after each task's coordinates got their own random signed permutation.

    They are only counted, so they are in float32, which is twice as fast.
    """
    scatters = {name: moments.scatter.float() for name, moments in tasks.items()}
    generator = torch.Generator().manual_seed(seed)
    for _ in range(draws):
        mixed = {}
        for name, moments in tasks.items():
            order = torch.randperm(len(moments.mean), generator=generator)
            signs = torch.randint(2, order.shape, generator=generator) * 2.0 - 1
            rows = scatters[name].index_select(0, order)
            permuted = rows.gather(1, order.expand(len(order), -1))
            scatter = permuted.mul_(signs).mul_(signs[:, None])
            mixed[name] = Moments(moments.count, moments.mean, scatter)
        yield Spectrum(mixed)


def against_nulls(subspace: Subspace, scramble: list[int], seed: int) -> Sharedness:
    """Add the permutation null, which shuffles each task's shares over the components."""
    generator = torch.Generator().manual_seed(seed)
    above = subspace.shares >= subspace.tau
    orders = torch.rand(PERMUTATIONS, *above.shape, generator=generator).argsort(-1)
    permutation = (above.expand_as(orders).gather(-1, orders).sum(1) >= subspace.m).sum(-1)
    return Sharedness(
        subspace.size, subspace.k, subspace.tau, tuple(scramble), tuple(permutation.tolist())
    )


def sharedness_test(
    tasks: Mapping[str, States],
    seed: int = 0,
    rho: float = 0.95,
    tau: float | None = None,
    m: int | None = None,
    draws: int = 99,
) -> Sharedness:
    """Test whether `tasks`, given as to `fit_subspace`, share a subspace."""
    if draws < FEWEST_DRAWS:
        raise InputError(f"draws is {draws}; a test at 5% needs at least {FEWEST_DRAWS}")
    moments = task_moments(tasks)
    subspace = Spectrum(moments).subspace(rho, tau, m)
    sizes = [null.subspace(rho, tau, m).size for null in scrambled(moments, draws, seed)]
    return against_nulls(subspace, sizes, seed)
