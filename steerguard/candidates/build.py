"""`build`: choose the layers if none are given, and make a pool there."""

from steerguard.candidates.contrast import contrast_vectors
from steerguard.candidates.layers import best_layers
from steerguard.candidates.pool import brief_for, build_pool, method_named, method_names
from steerguard.candidates.settings import BuildSettings
from steerguard.core.errors import InputError
from steerguard.core.vector import SteeringVector
from steerguard.engine.session import Session
from steerguard.evaluation.study import Study
from steerguard.formats.sae import SAE
from steerguard.tasks import Task


def build(
    session: Session, task: Task, settings: BuildSettings, sae: SAE | None
) -> list[SteeringVector]:
    if task.has_contrasts:
        return contrast_vectors(session, task, settings)
    settings = settings.but(instructions=settings.instructions or task.instructions)
    methods = map(method_named, method_names(task, settings, sae))
    if not (settings.layers or sae) and any(method.needs_layers for method in methods):
        brief = brief_for(task, settings)
        brief.check(session)
        settings = settings.but(layers=best_layers(Study(session, brief)))
    pool = build_pool(session, task, settings, sae)
    if not pool:
        raise InputError(
            f"{task.name}: every direction came out as zero: the model's states don't tell these "
            "answers apart"
        )
    return pool
