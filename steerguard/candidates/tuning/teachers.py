"""The ways of getting a behaviour out of the model that a tuned vector can learn from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from steerguard.candidates.shifts import paired_shifts
from steerguard.core.prompt import Prompt
from steerguard.core.vector import SteeringVector
from steerguard.engine.jobs.types import Favour
from steerguard.engine.session import Session
from steerguard.evaluation.dosing import Doser
from steerguard.evaluation.prompting import placed
from steerguard.records.checks import Placement

# Damages at which a vector teaches. They are far past what could be deployed.
STRONG, MILD = 0.5, 0.25
# The damage of a vector that only backs an instruction up.
BACKING = 0.1
# A teacher's dose needs no precision.
ROUGHLY = 0.25
# A small model heeds its system prompt far less than its user, so that needs more guidance.
GUIDANCE: dict[Placement, float] = {"user's turn": 1.0, "system prompt": 3.0}
# A gentler teacher's share of the vector, and of the instruction's effect, which is 1 + guidance.
GENTLER_VECTOR, GENTLER_INSTRUCTION = 0.7, 0.5


@dataclass(frozen=True)
class Teacher:
    """The model under a `vector`, an `instruction`, or both. See `Session.lessons` for guidance.

    With a `favour`, its vector starts when that does.
    """

    name: str
    vector: SteeringVector | None = None
    instruction: str | None = None
    placement: Placement = "user's turn"
    guidance: float = 0.0
    favour: Favour | None = field(default=None, hash=False)

    def told(self, prompt: Prompt) -> Prompt:
        return placed(prompt, self.instruction, self.placement) if self.instruction else prompt

    def gentler(self) -> "Teacher":
        return replace(
            self,
            name=f"{self.name}, gently",
            vector=self.vector * GENTLER_VECTOR if self.vector else None,
            guidance=max(GENTLER_INSTRUCTION * (1 + self.guidance) - 1, 0.0),
        )


def vector_teachers(
    doser: Doser, vectors: Sequence[SteeringVector], damages: Sequence[float] = (STRONG,)
) -> list[Teacher]:
    wanted = [(vector, damage) for vector in vectors if vector.norm for damage in damages]
    if not wanted:
        return []
    originals, budgets = zip(*wanted, strict=True)
    doses = doser.dose(originals, budgets, tolerance=ROUGHLY)
    return [Teacher(dosed.vector.name, dosed.vector) for dosed in doses]


def instruction_teachers(
    session: Session,
    doser: Doser,
    prompts: Sequence[Prompt],
    instruction: str,
    layers: Sequence[int],
) -> list[Teacher]:
    """Guidance suits tones and forms. Asked for a topic, a small model says the instruction back.

    A vector that holds the instruction's mean effect can't do that.
    """
    teachers = [
        Teacher(f"the instruction in the {place}, guided", None, instruction, place, guidance)
        for place, guidance in GUIDANCE.items()
    ]
    shifts = paired_shifts(session, prompts, instruction, layers)
    # What each layer adds to the shift, so that the stream carries all of it once.
    increments = shifts.diff(dim=0, prepend=torch.zeros_like(shifts[:1]))
    spread = SteeringVector("spread", dict(zip(layers, increments, strict=True)))
    last = SteeringVector("last", {layers[-1]: shifts[-1]})
    if not (spread.norm and last.norm):
        return teachers
    backing = [dosed.vector for dosed in doser.dose([spread, last], BACKING, tolerance=ROUGHLY)]
    return [
        *teachers,
        Teacher("the instruction's mean effect", backing[0] * 1.2 + backing[1] * 1.2),
        Teacher("the instruction with its mean effect", backing[1], instruction),
    ]
