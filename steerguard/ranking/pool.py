"""Put a pool in an order of its own, and find the members that are the same candidate."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from steerguard.core import limits
from steerguard.core.errors import InputError
from steerguard.core.stamp import Shape
from steerguard.core.vector import SteeringVector

_SAME = 1e-4


@dataclass(frozen=True)
class Pool:
    """`distinct` race. Each of `copies` is (vector, index of the distinct one that it repeats, their relative sign)."""

    distinct: list[SteeringVector]
    copies: list[tuple[SteeringVector, int, int]]

    @classmethod
    def of(cls, vectors: Sequence[SteeringVector], shape: Shape, any_scale: bool, any_sign: bool) -> "Pool":
        if not vectors:
            raise InputError("the pool is empty")
        limits.check("candidates", len(vectors), limits.POOL)
        for vector in vectors:
            vector.check_fits(shape)
            vector.check_nonzero()
        uses = Counter(vector.name for vector in vectors)
        named = [v if uses[v.name] == 1 else replace(v, name=f"{v.name}#{v.digest[:6]}") for v in vectors]
        named = sorted({vector.name: vector for vector in named}.values(), key=lambda vector: vector.name)
        twins = _twins(named, any_scale, any_sign)
        place = {old: new for new, old in enumerate(index for index in range(len(named)) if index not in twins)}
        copies = [(named[index], place[first], sign) for index, (first, sign) in sorted(twins.items())]
        return cls([named[index] for index in place], copies)

    @property
    def layers(self) -> list[int]:
        return sorted({layer for vector in self.distinct for layer in vector.layers})

    def size_for(self, index: int) -> int:
        """N for the chance level: a vector that won a larger pool before is still the best of that many."""
        earlier = [vector.pool_size for vector, first, _ in self.copies if first == index]
        return max(len(self.distinct), self.distinct[index].pool_size, *earlier)


def _twins(vectors: list[SteeringVector], any_scale: bool, any_sign: bool) -> dict[int, tuple[int, int]]:
    """For each repeat, its first occurrence and sign. Equal directions are neighbours once sorted by one projection."""
    groups = defaultdict(list)
    for index, vector in enumerate(vectors):
        groups[tuple(vector.layers)].append(index)
    twins: dict[int, tuple[int, int]] = {}
    for members in groups.values():
        probe = torch.randn(len(vectors[members[0]].flat), generator=torch.Generator().manual_seed(0))
        marks = sorted((abs(float(vectors[index].unit().flat @ probe)), index) for index in members)
        near = defaultdict(list)
        for at, (mark, index) in enumerate(marks):
            for other in range(at + 1, len(marks)):
                if marks[other][0] - mark > 2e-5:
                    break
                near[max(index, marks[other][1])].append(min(index, marks[other][1]))
        for index in sorted(near):
            for first in sorted(set(near[index]) - twins.keys()):
                a, b = (vectors[i].unit().flat if any_scale else vectors[i].flat for i in (first, index))
                sign = -1 if any_sign and a @ b < 0 else 1
                if (a - sign * b).norm() <= _SAME * a.norm():
                    twins[index] = first, sign
                    break
    return twins
