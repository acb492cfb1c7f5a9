"""A tuned vector from each kind of source: a given vector, an instruction, or a task's pairs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from steerguard.candidates.pool import build_pool, contrast_methods
from steerguard.candidates.settings import BuildSettings
from steerguard.candidates.tuning.teachers import (
    MILD,
    STRONG,
    Teacher,
    instruction_teachers,
    vector_teachers,
)
from steerguard.candidates.tuning.tuner import Tuner, teaching_layers, usual_layers
from steerguard.core.errors import InputError
from steerguard.core.vector import TUNED, SteeringVector
from steerguard.engine.session import GradientsUnavailable, Session
from steerguard.evaluation.brief import Brief
from steerguard.evaluation.rows import settle_wording
from steerguard.tasks import Task

# Prompts over which an instruction's mean effect is taken.
SHIFT_PROMPTS = 24


def tuned(
    session: Session,
    brief: Brief,
    vector: SteeringVector | None,
    layers: Sequence[int],
) -> SteeringVector:
    """From `vector`, or else from the brief's instruction and pairs."""
    is_judged = bool(brief.has_pairs or brief.judge or not vector)
    tuner = Tuner.for_brief(session, brief, is_judged)
    with needing_gradients():
        if vector:
            return from_vector(tuner, vector, layers)
        task = settle_wording(session, brief.task, brief.settings.wording)
        return from_scratch(tuner, task, layers)


@contextmanager
def needing_gradients() -> Iterator[None]:
    try:
        yield
    except GradientsUnavailable as refusal:
        raise InputError(f"tuning needs gradients: {refusal}") from None


def from_vector(tuner: Tuner, vector: SteeringVector, layers: Sequence[int] = ()) -> SteeringVector:
    """By default it is tuned at the usual layers and at its own."""
    layers = layers or sorted({*usual_layers(tuner.session.shape), *vector.layers})
    with tuner.session.stage("Dosing the teachers"):
        teachers = vector_teachers(tuner.doser, [vector], (STRONG, MILD))
    return tuner.tune(f"{vector.name}-{TUNED}", teachers, layers)


def from_scratch(tuner: Tuner, task: Task, layers: Sequence[int] = ()) -> SteeringVector:
    """From the instruction in the tuner's settings, from the task's pairs, or from both."""
    shape = tuner.session.shape
    taught_at = layers or teaching_layers(shape)
    teachers = teachers_of_instruction(tuner, taught_at)
    if task.has_pairs:
        teachers += _teachers_of_pairs(tuner, task, taught_at)
    return tuner.tune(TUNED, teachers, layers or usual_layers(shape))


def teachers_of_instruction(tuner: Tuner, layers: Sequence[int]) -> list[Teacher]:
    instruction = tuner.settings.instruction
    if not instruction:
        return []
    prompts = [item.prompt for item in tuner.items[:SHIFT_PROMPTS]]
    with tuner.session.stage("Reading the instruction"):
        teachers = instruction_teachers(tuner.session, tuner.doser, prompts, instruction, layers)
        return tuner.audition.with_gentler(teachers, tuner.items)


def _teachers_of_pairs(tuner: Tuner, task: Task, layers: Sequence[int]) -> list[Teacher]:
    """Amid the `layers`, where a vector carries a theme, and near the top, for words."""
    at = {layers[len(layers) // 2], layers[len(layers) * 14 // 15]}
    settings = BuildSettings(
        layers=tuple(sorted(at)),
        methods=contrast_methods(task),
        variants=0,
        seed=tuner.settings.seed,
    )
    pool = build_pool(tuner.session, task, settings)
    over_answers = [vector for vector in pool if "-last" not in vector.name]
    with tuner.session.stage("Dosing the teachers"):
        return vector_teachers(tuner.doser, over_answers)
