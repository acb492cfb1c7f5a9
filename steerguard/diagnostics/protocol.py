"""A whole diagnosis, from checked input to its record."""

from collections.abc import Mapping

from steerguard.core.errors import InputError
from steerguard.core.vector import SteeringVector
from steerguard.diagnostics import (
    ablations,
    contents,
    generation,
    h1,
    h2,
    h3,
    patchback,
    repair,
    stability,
)
from steerguard.diagnostics.site import Site
from steerguard.diagnostics.statuses import untested
from steerguard.diagnostics.study import Study, fit_plan
from steerguard.engine.session import Session
from steerguard.evaluation.rows import check_lengths, check_rivals
from steerguard.fitting.basis import TOKENS
from steerguard.records.diagnostics import PARTS, DiagnoseResult, DiagnoseSettings, LayerResult
from steerguard.tasks import Task
from steerguard.tasks.split import Split
from steerguard.tasks.task import FEWEST_PER_SHARE, one_per_question
from steerguard.tasks.templates import BARE, CONFIRM


def check(
    session: Session,
    tasks: Mapping[str, Task],
    settings: DiagnoseSettings,
    vector: SteeringVector | None,
    vector_task: Task | None,
) -> None:
    """Refuse whatever can be refused without running the model."""
    session.shape.check_layers(settings.layers)
    for part in settings.parts:
        if part not in PARTS:
            raise InputError(f"there is no part {part!r}; choose from {', '.join(PARTS)}")
    fit_plan(tasks, settings)
    writes_answers = bool({"generation", "transfer"} & set(settings.parts))
    for task in tasks.values():
        count = len(one_per_question(task.items))
        if count < FEWEST_PER_SHARE:
            raise InputError(
                f"{task.name}: too few questions: it has {count}, and needs {FEWEST_PER_SHARE}"
            )
        room = generation.TOKENS.get(task.form, TOKENS) if writes_answers else TOKENS + 1
        check_lengths(session, task, task.items, [BARE], room)
    if (vector is None) != (vector_task is None):
        raise InputError(
            "diagnosing a repair needs both the vector and the task that it is meant for"
        )
    if vector and vector_task:
        vector.check_fits(session.shape)
        vector.check_nonzero()
        check_rivals(vector_task)
        held_out = Split.of(vector_task, settings.seed).confirm.items
        check_lengths(session, vector_task, held_out, CONFIRM, 0)


def diagnose(
    session: Session,
    tasks: Mapping[str, Task],
    settings: DiagnoseSettings,
    vector: SteeringVector | None,
    vector_task: Task | None,
) -> DiagnoseResult:
    profile = stability.profile_layers(session.shape.depth) if "stability" in settings.parts else []
    vector_layers = vector.layers if vector else ()
    study = Study(session, tasks, settings, [*settings.layers, *profile, *vector_layers])
    layers = [_at(Site(study, layer)) for layer in settings.layers]
    tables = [stability.by_layer(study)] if profile else []
    if vector and vector_task:
        tables.append(repair.repairs(study, vector, vector_task))
    notes = []
    if unscored := [name for name in tasks if name not in study.battery.questions]:
        notes.append(f"These tasks shape the basis but are not scored: {', '.join(unscored)}.")
    return DiagnoseResult(
        model=session.stamp,
        dtype=session.dtype,
        settings=settings,
        h1=layers[0].h1,
        h2=layers[0].h2,
        h3=layers[0].h3,
        layers=layers,
        tables=tables,
        notes=notes,
    )


def _at(site: Site) -> LayerResult:
    parts = site.study.settings.parts
    result = LayerResult(layer=site.layer, k=site.subspace.k, size=site.subspace.size)
    if "h1" in parts:
        result.h1, result.tables = h1.existence(site)
    if "stability" in parts:
        result.tables.append(stability.by_temperature(site))
    if reason := _why_not_ablate(site):
        result.h2 = untested(h2.RULE, reason) if "h2" in parts else None
        result.h3 = untested(h3.RULE, reason) if "h3" in parts else None
        return result

    _score_ahead(site)
    if "h2" in parts:
        result.h2, tables = h2.causality(site)
        result.tables += tables
    if "sweep" in parts:
        result.tables.append(ablations.sweep(site))
    if "loto" in parts and len(site.moments) > 2:
        result.tables.append(ablations.leave_one_out(site))
    if "readouts" in parts:
        result.tables.append(ablations.readouts(site))
    if "generation" in parts:
        result.tables += generation.generations(site)
    if "patchback" in parts:
        with site.study.session.stage("Patching back"):
            result.tables += patchback.patchback(site)
    if "contents" in parts:
        result.tables += contents.contents(site)
    if "h3" in parts:
        result.h3, tables = h3.transfer(site)
        result.tables += tables
    if "transfer" in parts:
        result.tables += h3.variations(site)
    return result


def _why_not_ablate(site: Site) -> str | None:
    if not site.subspace.size:
        return "No component is shared, so there is nothing to remove."
    return None if site.study.battery.questions else "No task has answers to score."


def _score_ahead(site: Site) -> None:
    """H2 and H3 put the same prompts, which one call reads once. The store keeps the scores.

    The first round shows which tasks are at chance, and the second leaves those out.
    """
    study = site.study
    rounds = (
        {"h2": h2.on_every_task, "h3": h3.on_every_task},
        {"h2": h2.on_pooled_tasks, "h3": h3.on_pooled_tasks},
    )
    for by_part in rounds:
        wanted = [by_part[part] for part in by_part if part in study.settings.parts]
        asked = [asking for askings in wanted for asking in askings(site)]
        if asked:
            with study.session.stage(f"Ablating layer {site.layer}"):
                study.battery.scorer.leads(asked)
