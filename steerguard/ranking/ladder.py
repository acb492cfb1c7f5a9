"""The doses at which a contender may be tried in the finals."""

import math
from dataclasses import dataclass

from steerguard.core.vector import TUNED, SteeringVector
from steerguard.evaluation.dosing import Doser
from steerguard.ranking.choice import Standing

# Each step multiplies the dose by this, and so about doubles the damage.
STEP = math.sqrt(2)
# Steps from the race's dose: where a climb starts, and how far it may go.
FIRST_STEP, LOWEST_STEP, HIGHEST_STEP = 1, -3, 5


@dataclass(frozen=True)
class Arm:
    """A contender, at `step` on its ladder."""

    standing: Standing
    step: float

    @property
    def vector(self) -> SteeringVector:
        return self.standing.dosed.vector * STEP**self.step

    @property
    def is_tuned(self) -> bool:
        return self.standing.dosed.vector.kind == TUNED

    def moved(self, steps: float) -> "Arm":
        return Arm(self.standing, self.step + steps)

    def is_gentler_than(self, other: "Arm") -> bool:
        """Arms at one step do equal damage, and so about equal harm, unless only one is tuned."""
        return self.step < other.step or (self.is_tuned and not other.is_tuned)


@dataclass(frozen=True)
class Ladder:
    """With a fixed dose, it has that one step."""

    doser: Doser
    is_fixed: bool

    def __contains__(self, arm: Arm) -> bool:
        if self.is_fixed:
            return arm.step == 0
        vector = arm.vector
        is_too_long = arm.step > 0 and vector.norm > self.doser.ceiling(vector.unit())
        return LOWEST_STEP <= arm.step <= HIGHEST_STEP and not is_too_long

    def first(self, standing: Standing) -> Arm:
        arm = Arm(standing, FIRST_STEP)
        return arm if arm in self else Arm(standing, 0)

    def below(self, arm: Arm) -> list[Arm]:
        """The next one down, if there is any."""
        lower = arm.moved(-1)
        return [lower] if lower in self else []
