"""repair."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from steerguard.cli import groups, parsing
from steerguard.cli import options as o
from steerguard.core.errors import InputError, blaming

if TYPE_CHECKING:
    from steerguard.core.vector import SteeringVector
    from steerguard.subspace import Basis


class Repair(NamedTuple):
    """`facts` say what changed for `--json`, and `change` says it in a sentence."""

    vector: "SteeringVector"
    facts: dict[str, object]
    change: str


def repair(
    *,
    vector: o.Vector,
    out: o.OutFile,
    tune: Annotated[bool, typer.Option("--tune", help="Tune it, in place of projecting.")] = False,
    model: o.OtherModel = None,
    task: Annotated[
        str | None, typer.Option(help="A task on which to see whether the repair helped.")
    ] = None,
    basis: o.BasisFile = None,
    alpha: Annotated[
        float, typer.Option(help="How much of the shared part to remove, from 0 to 1.")
    ] = 1.0,
    top: o.Top = None,
    layers: Annotated[
        str, typer.Option(help="The blocks to tune. Default: all but the first and last.")
    ] = "",
    target: o.Target = None,
    judging: groups.Judging,
    check: o.Checks = None,
    layer: o.Layer = None,
    any_model: o.AnyModel = False,
    seed: o.Seed = 0,
    reading: groups.Reading,
    loading: groups.Loading,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Project the shared subspace out of a vector, or tune it to keep known answers."""
    from steerguard.cli.output import emit
    from steerguard.formats.writing import check_name, save_vector
    from steerguard.report.choosing import repair_sentence
    from steerguard.service.keywords import MeasureKeywords
    from steerguard.storage import owning
    from steerguard.subspace import Basis

    if not model and (tune or task or not basis):
        raise InputError(
            "give --model; only a projection with --basis and no --task does without it"
        )
    check_name(out)
    checks = check or ()
    owning.check_free(out, force, filter(None, [vector, basis, task, *checks]))
    loaded = reading.task(task) if task else None
    judge = judging.chosen()
    settings: MeasureKeywords = {"target": target, "seed": seed}
    blocks = parsing.layers(layers)
    fitted = Basis.load(basis) if basis else None
    guard = loading.guard(model) if model else None
    shape = guard.shape if guard else fitted and fitted.model
    assert shape, "there is a model or a basis"
    before = parsing.one_vector(vector, shape, layer)
    if not any_model:
        with blaming(vector):
            before.check_made_for(shape.name)

    if guard and tune:
        tuned = guard.tune(before, loaded, layers=blocks, judge=judge, check=checks, **settings)
        after, facts, change = _tuned(before, tuned)
    else:
        with blaming(basis or model):
            if guard:
                fitted = fitted or guard.fit(before.layers)
                fitted.check_model(guard.stamp)
            assert fitted, "without a model there is a basis"
            after, facts, change = _projected(before, fitted, alpha, top)
    save_vector(after, out, force)

    finding = "Whether that helps is not measured: --task would show it."
    if guard and loaded:
        both = guard.evaluate_repair(before, after, loaded, judge=judge, check=checks, **settings)
        facts.update(before=both.rungs[0], after=both.rungs[1])
        finding = repair_sentence(*both.rungs)
    facts.update(norm=before.norm, norm_after=after.norm)
    emit(as_json, facts, lines=[change, finding, f"Wrote {out}"])


def _tuned(before: "SteeringVector", after: "SteeringVector") -> Repair:
    from steerguard.report.cells import layers_text

    now, earlier = (layers_text(list(vector.layers)) for vector in (after, before))
    change = f"{after.origin}. Its blocks are {now}, and were {earlier}."
    return Repair(after, {"layers": list(after.layers)}, change)


def _projected(before: "SteeringVector", basis: "Basis", alpha: float, top: int | None) -> Repair:
    from steerguard.subspace.basis import LEAST_REMAINDER

    after = basis.repair(before, alpha, top)
    if after.norm < LEAST_REMAINDER * before.norm:
        raise InputError(
            f"{before.label} lies inside the subspace, so nothing is left after this repair"
        )
    overlap = basis.overlap(before)
    chance = basis.chance(before)
    left = basis.overlap(after)
    change = (
        f"Overlap {overlap:.3f} (chance {chance:.3f}) is now {left:.3f}. The norm went from "
        f"{before.norm:.3g} to {after.norm:.3g}."
    )
    if not top and basis.is_empty(before.layers):
        change = "No component is shared at this vector's layers, so nothing was repaired."
    return Repair(after, {"overlap": overlap, "chance": chance, "overlap_after": left}, change)
