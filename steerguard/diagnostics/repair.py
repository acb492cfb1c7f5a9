"""What repair does to one vector, beside removing other subspaces and beside merely shrinking it."""

from collections.abc import Callable
from dataclasses import replace

import torch

from steerguard.core.vector import SteeringVector
from steerguard.diagnostics.study import Site, Study
from steerguard.extraction.questions import settle_wording
from steerguard.ranking.dosing import Doser
from steerguard.ranking.scoring import Exam, Scorer
from steerguard.records import Table
from steerguard.records.base import Cell
from steerguard.records.ranking import RankSettings
from steerguard.tasks import Task
from steerguard.tasks.labels import Split
from steerguard.tasks.templates import CONFIRM

_ALPHAS = (0.25, 0.5, 0.75, 1.0)
_BASES: dict[str, Callable[[Site], torch.Tensor]] = {
    "shared": lambda site: site.subspace.basis,
    "random": lambda site: site.random(site.subspace.size),
    "top components": lambda site: site.subspace.components[:, : site.subspace.size],
    "prefill": lambda site: site.prefill_basis[:, : site.subspace.size],
}


def repairs(study: Study, vector: SteeringVector, task: Task) -> Table:
    """On the task's confirm share, at the vector's own strength and positions."""
    session, sites = study.session, [Site(study, layer) for layer in vector.layers]
    variants = {("nothing", 0.0): vector}
    for name, basis_at in _BASES.items():
        bases = {site.layer: basis_at(site) for site in sites}
        for alpha in _ALPHAS:
            layers = {layer: vector[layer] - alpha * q @ (vector[layer] @ q) for layer, q in bases.items()}
            variants[name, alpha] = replace(vector, layers=layers)
    variants.update(
        {("shrunk to the same norm", a): vector * (variants["shared", a].norm / vector.norm) for a in _ALPHAS}
    )

    task = settle_wording(session, task)
    exam = Exam(Split.of(task, study.settings.seed).confirm.head(study.settings.questions), CONFIRM, crossed=True)
    doser = Doser(session, list(vector.layers), vector.positions, vector.window)
    with session.stage("Sweeping the repair"):
        changes = Scorer(session, task, None, RankSettings()).changes(list(map(doser.edit, variants.values())), exam)
        rows: list[dict[str, Cell]] = []
        for ((name, alpha), own), change, kl in zip(
            variants.items(), changes, doser.damage(list(variants.values())), strict=True
        ):
            profile = exam.profile(change)
            rows.append(
                {
                    "removed": name,
                    "alpha": alpha,
                    "norm": own.norm,
                    "damage": float(kl),
                    "effect": profile.effect,
                    "gain": exam.effect(change - changes[0]),
                    "spread": profile.spread,
                    "worst": profile.worst,
                    "wrong way": profile.wrong_way,
                    **{f"template {template!r}": effect.mean for template, effect in exam.by_template(change).items()},
                }
            )
    note = f"{vector.name} on held-out questions of {task.name}, in nats of margin. Nothing is dosed afresh."
    return Table(key="repair", title="Repair of one vector", note=note, rows=rows)
