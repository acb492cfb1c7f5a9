"""demo, build, fit and rank."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from steerguard.cli import options as o
from steerguard.core.errors import InputError

if TYPE_CHECKING:
    from steerguard.core.vector import SteeringVector

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(
    out: o.OutFolder = Path("steerguard-demo"),
    model: o.Model = DEMO_MODEL,
    device: o.Device = None,
    dtype: o.Dtype = None,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Build a pool that makes a small model cheerful, rank it, and export the winner."""
    from steerguard.cli.output import command, emit
    from steerguard.exporting import export
    from steerguard.report.terminal import summary
    from steerguard.storage import files
    from steerguard.storage.run import PAGE, WORK
    from steerguard.tasks.embedded import demo_instruction, demo_rows

    task, winner, rows = out / "task.jsonl", out / "winner.safetensors", demo_rows()
    files.check_folder(out)
    for path in (task, winner, out / "pool"):
        if path.exists() and not force and not (out / WORK).exists():
            raise InputError(f"{path}: already exists; choose another --out, or pass --force to replace it")
    guard = o.open_guard(model, device, dtype)
    methods = ["caa", "instruction", "sae", "random"]
    pool = guard.build(rows, [guard.shape.depth // 2], methods, demo_instruction(), variants=1, count=3)
    ranking = guard.rank(pool, rows, out=out, force=force, instruction=demo_instruction())
    files.write(task, "".join(json.dumps(row) + "\n" for row in rows))
    _save_pool(pool, out / "pool", force=True)
    lines = [f"Report: {out / PAGE}"]
    if ranking.winner:
        export(out, winner, force=True)
        trial = command("steerguard", "generate", winner, "--model", model, "--prompt", "How was your week?")
        lines += [f"Exported: {winner}", f"Next: {trial}"]
    emit(as_json, ranking.result, summary(ranking.result), lines)


def build(
    model: o.Model,
    task: o.TaskFile,
    out: o.OutFolder,
    layers: o.Layers = "",
    methods: Annotated[str | None, typer.Option(help="From caa, instruction, sae and random, with commas.")] = None,
    instruction: Annotated[
        list[str] | None, typer.Option(help="Asks for the behaviour. Repeat it for paraphrases.")
    ] = None,
    variants: Annotated[int, typer.Option(help="Resampled or rephrased variants of each vector.")] = 2,
    questions: Annotated[int, typer.Option(help="The most select questions to read.")] = 256,
    sae: Annotated[str | None, typer.Option(help="An SAE's folder, or OWNER/NAME/FOLDER on the hub.")] = None,
    features: Annotated[str | None, typer.Option(help="SAE features: indices, or `all`. Default: by the task.")] = None,
    count: Annotated[int, typer.Option(help="SAE features or random vectors for each layer.")] = 8,
    columns: o.Columns = None,
    system: o.System = None,
    wording: o.Wording = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    dtype: o.Dtype = None,
    revision: o.Revision = None,
    template_arg: o.TemplateArg = None,
    remote: o.Remote = False,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Build candidate vectors from a task's select share."""
    from steerguard.cli.output import command, emit
    from steerguard.cli.vectors import listing
    from steerguard.storage import files
    from steerguard.tasks import load_task

    loaded, blocks = load_task(task, o.mapping(columns), system), o.whole_numbers("--layers", layers) if layers else []
    chosen = o.names(methods) if methods is not None else None
    files.check_folder(out)
    for method in chosen or (["sae"] if sae else ["caa"]):
        for layer in blocks:
            for path in out.glob(f"{method}*-L{layer}.safetensors") if method in ("caa", "instruction") else ():
                files.check_free(path, force)
    picked = features if features in (None, "all") else o.whole_numbers("--features", features or "")
    settings = {"variants": variants, "questions": questions, "count": count, "wording": wording, "seed": seed}
    guard = o.open_guard(model, device, dtype, revision, remote, template_arg)
    pool = guard.build(loaded, blocks, chosen, instruction or (), sae, features=picked, **settings)
    if not pool:
        raise InputError(f"{task}: every direction came out as zero: the model's states don't tell these answers apart")
    _save_pool(pool, out, force)
    extra = _carried(remote, template_arg, columns=columns, system=system, wording=wording, revision=revision)
    follow = command("steerguard", "rank", out, "--model", model, "--task", task, *extra, "--out", Path(f"{out}-run"))
    emit(as_json, *listing(pool), [f"Next: {follow}"])


def _carried(remote: bool, template_args: list[str] | None, **options: str | None) -> list[str]:
    """The options that the next command needs as well."""
    given = [*options.items(), *(("template-arg", pair) for pair in template_args or ())]
    return [word for name, value in given if value for word in (f"--{name}", value)] + ["--remote"] * remote


def _save_pool(pool: list["SteeringVector"], folder: Path, force: bool) -> None:
    from steerguard.formats.native import save_vector
    from steerguard.storage import files

    paths = [folder / f"{vector.name}.safetensors" for vector in pool]
    for path in paths:
        files.check_free(path, force)
    for vector, path in zip(pool, paths, strict=True):
        save_vector(vector, path, force)


def fit(
    model: o.Model,
    layers: o.Layers,
    out: o.OutFile,
    tasks: o.Tasks = None,
    data: o.Data = None,
    prompts: Annotated[int | None, typer.Option(help="Prompts for each task. Default: enough for 8·d states.")] = None,
    tokens: Annotated[int, typer.Option(help="Tokens to decode for each prompt.")] = 32,
    rho: o.Rho = 0.95,
    tau: o.Tau = None,
    m: o.M = None,
    temperature: o.Temperature = 0.0,
    seed: o.Seed = 0,
    device: o.Device = None,
    dtype: o.Dtype = None,
    revision: o.Revision = None,
    template_arg: o.TemplateArg = None,
    remote: o.Remote = False,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Fit the subspace that tasks share during decoding."""
    from steerguard.cli.output import emit
    from steerguard.cli.vectors import basis_listing
    from steerguard.storage import files

    files.check_free(out, force, tasks or ())
    blocks = o.whole_numbers("--layers", layers)
    plan = {
        "prompts": prompts,
        "tokens": tokens,
        "rho": rho,
        "tau": tau,
        "m": m,
        "temperature": temperature,
        "seed": seed,
    }
    basis = o.open_guard(model, device, dtype, revision, remote, template_arg).fit(blocks, tasks, data, **plan)
    basis.save(out)
    emit(as_json, *basis_listing(basis), [f"Wrote {out}"])


def rank(
    pool: Annotated[list[str], typer.Argument(help="Vector files, folders, manifests, or hf:OWNER/NAME/FOLDER.")],
    model: o.Model,
    task: o.TaskFile,
    out: o.OutFolder,
    positions: Annotated[
        str | None, typer.Option(help="decode (default), generated, all, prefill or prefill-last.")
    ] = None,
    window: Annotated[str | None, typer.Option(help="Steer only these decode steps: START,LENGTH.")] = None,
    target: Annotated[str | None, typer.Option(help="Rank for llama.cpp, easysteer, vllm-lens or hotwire.")] = None,
    basis: o.BasisFile = None,
    budget: Annotated[
        float, typer.Option(help="The damage that each candidate may do, in nats of KL per token.")
    ] = 0.1,
    as_given: Annotated[bool, typer.Option("--as-given", help="Keep the vectors' own strengths.")] = False,
    alphas: Annotated[str, typer.Option(help="The repairs to try. With 0 alone, no basis is fitted.")] = "0,0.5,1",
    top: o.Top = None,
    template: Annotated[list[str] | None, typer.Option(help="A wrapper around {prompt}. Repeat it for more.")] = None,
    instruction: Annotated[
        str | None, typer.Option(help="Also measure what asking for the behaviour achieves.")
    ] = None,
    words: Annotated[
        str | None, typer.Option(help="Score replies by these words: a list with commas, or a file.")
    ] = None,
    readout: o.ReadoutSpec = None,
    new_tokens: Annotated[int, typer.Option(help="The length of the replies that are scored.")] = 32,
    temperature: o.Temperature = 0.0,
    samples: Annotated[int, typer.Option(help="Sampled replies for each question.")] = 1,
    regret: Annotated[bool, typer.Option(help="Compare the prefill proxies, and try other doses.")] = True,
    thorough: Annotated[bool, typer.Option("--thorough", help="Lift every cap on questions and candidates.")] = False,
    by_kind: Annotated[bool, typer.Option("--by-kind", help="Group the printed table by kind.")] = False,
    layer: o.Layer = None,
    split: o.Split = False,
    columns: o.Columns = None,
    system: o.System = None,
    wording: o.Wording = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    dtype: o.Dtype = None,
    revision: o.Revision = None,
    template_arg: o.TemplateArg = None,
    remote: o.Remote = False,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Say which vector of a pool to deploy, or that none works. Run it again to resume."""
    from steerguard.cli.output import command, emit
    from steerguard.formats import load_bank
    from steerguard.report.terminal import summary
    from steerguard.serving.targets import target_named
    from steerguard.storage.run import PAGE
    from steerguard.tasks import load_task

    loaded, scorer = load_task(task, o.mapping(columns), system), o.readout(readout, words)
    settings: dict[str, Any] = {
        **({"positions": positions.lower()} if positions else {}),
        "window": o.window(window),
        "target": target,
        "budget": budget,
        "strength": "given" if as_given else "equal-kl",
        "alphas": o.names(alphas),
        "top": top,
        "templates": template or (),
        "instruction": instruction,
        "new_tokens": new_tokens,
        "temperature": temperature,
        "samples": samples,
        "regret": regret,
        "thorough": thorough,
        "wording": wording,
        "seed": seed,
    }
    guard = o.open_guard(model, device, dtype, revision, remote, template_arg)
    vectors = load_bank(pool, guard, layer, split)
    ranking = guard.rank(vectors, loaded, out=out, force=force, basis=basis, readout=scorer, **settings)
    if ranking.winner:
        engine = target_named(target or "safetensors")
        follow = command("steerguard", "export", out, "--format", engine.name, "--out", out / f"winner{engine.suffix}")
    else:
        wider = sorted({guard.shape.depth * part // 6 for part in (2, 3, 4)})
        more = ["--layers", ",".join(map(str, wider)), "--out", Path(f"{out}-wider")]
        more += _carried(
            remote,
            template_arg,
            columns=columns,
            system=system,
            wording=wording,
            revision=revision,
            instruction=instruction,
        )
        follow = command("steerguard", "build", "--model", model, "--task", task, *more)
    emit(as_json, ranking.result, summary(ranking.result, by_kind), [f"Report: {out / PAGE}", f"Next: {follow}"])
