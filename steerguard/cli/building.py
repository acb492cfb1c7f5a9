"""demo, build and fit."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from steerguard.candidates.methods import NAMES
from steerguard.cli import groups, parsing
from steerguard.cli import options as o

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# So small a model loses more than the usual tenth of its answers at any dose that is plain to see.
DEMO_TOLERANCE = 0.2
DEMO_METHODS = ("caa", "instruction", "sae", "random")


def demo(
    *,
    out: o.OutFolder = Path("steerguard-demo"),
    model: o.Model = DEMO_MODEL,
    weights: groups.Weights,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Build a pool that makes a small model gloomy, rank it, and export the winner."""
    from steerguard.cli.output import command, emit
    from steerguard.formats.writing import save_pool
    from steerguard.guard import export
    from steerguard.report.terminal import summary
    from steerguard.storage.run import PAGE, run_folder
    from steerguard.tasks.embedded import demo_instruction, demo_rows

    winner = out / "winner.safetensors"
    rows = demo_rows()
    task_file = {"task.jsonl": "".join(json.dumps(row) + "\n" for row in rows)}
    run_folder(out).check([*task_file, winner.name])
    guard = weights.guard(model)
    layer = 2 * guard.shape.depth // 3
    pool = guard.build(rows, [layer], DEMO_METHODS, demo_instruction(), variants=1, count=3)
    ranking = guard.rank(pool, rows, out=out, force=force, tolerance=DEMO_TOLERANCE, regret=False)
    run_folder(out).write(task_file)
    save_pool(pool, out / "pool", force=True)
    lines = [
        f"The demo's model is tiny, so it ran with --tolerance {DEMO_TOLERANCE}.",
        f"Report: {out / PAGE}",
    ]
    if ranking.winner:
        export(out, winner, force=True)
        trial = command("generate", winner, "--model", model, "--prompt", "How was your week?")
        lines += [f"Exported: {winner}", f"Next: {trial}"]
    emit(as_json, ranking.result, summary(ranking.result), lines)


def build(
    *,
    model: o.Model,
    task: o.TaskFile,
    out: o.OutFolder,
    layers: o.Layers = "",
    methods: Annotated[str | None, typer.Option(help=f"From {', '.join(NAMES)}.")] = None,
    instruction: Annotated[
        list[str] | None, typer.Option(help="Asks for the behaviour. Repeat it for paraphrases.")
    ] = None,
    variants: Annotated[
        int, typer.Option(help="Resampled or rephrased variants of each vector.")
    ] = 2,
    questions: Annotated[int, typer.Option(help="The most select questions to read.")] = 256,
    sae: Annotated[
        str | None, typer.Option(help="An SAE's folder, or OWNER/NAME/FOLDER on the hub.")
    ] = None,
    features: Annotated[
        str | None, typer.Option(help="SAE features: indices, or `all`. Default: by the task.")
    ] = None,
    count: Annotated[int, typer.Option(help="SAE features or random vectors for each layer.")] = 8,
    wording: o.Wording = None,
    seed: o.Seed = 0,
    reading: groups.Reading,
    loading: groups.Loading,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Build candidate vectors from a task's select share. Without --layers, two are chosen."""
    from steerguard.cli.listings import of_vectors
    from steerguard.cli.output import command, emit
    from steerguard.formats.writing import save_pool
    from steerguard.storage import owning

    loaded = reading.task(task)
    blocks = parsing.layers(layers)
    chosen = None if methods is None else parsing.names(methods)
    # As far as the files' names can be foreseen, refuse now what could not be written.
    stems = chosen or ([] if sae else ["caa"])
    foreseen = [f"{stem}-L{layer}.safetensors" for stem in stems for layer in blocks]
    folder = owning.Folder.at(out)
    folder.check(foreseen, force or not folder.ledger.complete)
    indices = _features(features)
    pool = loading.guard(model).build(
        loaded,
        blocks,
        chosen,
        instruction or (),
        sae,
        features=indices,
        variants=variants,
        questions=questions,
        count=count,
        wording=wording,
        seed=seed,
    )
    save_pool(pool, out, force)
    lines = [f"Note: {note}" for note in loaded.notes]
    if not loaded.has_contrasts:
        carried = reading.carried() + loading.carried()
        carried += parsing.spelled(wording=wording, instruction=pool[0].instruction)
        run = Path(f"{out}-run")
        ranking = command("rank", out, "--model", model, "--task", task, *carried, "--out", run)
        lines.append(f"Next: {ranking}")
    emit(as_json, *of_vectors(pool), lines)


def _features(text: str | None) -> list[int] | Literal["all"] | None:
    if text is None:
        return None
    return "all" if text == "all" else parsing.whole_numbers("--features", text)


def fit(
    *,
    model: o.Model,
    layers: o.Layers,
    out: o.OutFile,
    sharing: groups.Sharing,
    prompts: Annotated[
        int | None, typer.Option(help="Prompts for each task. Default: enough for 8·d states.")
    ] = None,
    tokens: Annotated[int, typer.Option(help="Tokens to decode for each prompt.")] = 32,
    temperature: o.Temperature = 0.0,
    loading: groups.Loading,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Fit the subspace that tasks share during decoding."""
    from steerguard.cli.listings import of_basis
    from steerguard.cli.output import emit
    from steerguard.storage import owning

    owning.check_free(out, force, sharing.tasks or ())
    blocks = parsing.layers(layers)
    basis = loading.guard(model).fit(
        blocks,
        sharing.tasks,
        sharing.data,
        prompts=prompts,
        tokens=tokens,
        temperature=temperature,
        **sharing.keywords(),
    )
    basis.save(out)
    emit(as_json, *of_basis(basis), [f"Wrote {out}"])
