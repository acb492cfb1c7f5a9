"""rank, evaluate and compare."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from steerguard.cli import options as o
from steerguard.core.errors import InputError

if TYPE_CHECKING:
    from steerguard.records import RankResult

Positions = Annotated[str | None, typer.Option(help="decode, generated, all, prefill or prefill-last.")]
Window = Annotated[str | None, typer.Option(help="Steer only these decode steps: START,LENGTH.")]
Template = Annotated[list[str] | None, typer.Option(help="A wrapper around {prompt}. Repeat it for more.")]
Instruction = Annotated[
    str | None, typer.Option(help="Asks for the behaviour, to compare with. Default: the one that built the vectors.")
]
Words = Annotated[str | None, typer.Option(help="Judge replies by these words: a list with commas, or a file.")]
Checks = Annotated[list[str] | None, typer.Option("--check", help="Tasks of your own that must not get worse.")]
Tolerance = Annotated[float, typer.Option(help="The share of right answers that may be lost.")]
MinGain = Annotated[float, typer.Option(help="The least gain, as a share of replies, that is worth deploying.")]
NewTokens = Annotated[int | None, typer.Option(help="The length of the judged replies. Default: 48, or the task's.")]
Samples = Annotated[int | None, typer.Option(help="Replies for each held-out question and template.")]
Thorough = Annotated[bool, typer.Option("--thorough", help="Lift the caps on questions and candidates.")]


def rank(
    pool: Annotated[list[str], typer.Argument(help="Vector files, folders, manifests, or hf:OWNER/NAME/FOLDER.")],
    model: o.Model,
    task: o.TaskFile,
    out: o.OutFolder,
    judge: o.Judge = None,
    words: Words = None,
    check: Checks = None,
    tolerance: Tolerance = 0.1,
    min_gain: MinGain = 0.05,
    instruction: Instruction = None,
    positions: Positions = None,
    window: Window = None,
    target: Annotated[str | None, typer.Option(help="Rank for llama.cpp, easysteer, vllm-lens or hotwire.")] = None,
    budget: Annotated[float | None, typer.Option(help="Fix the dose at this damage, in nats of KL per token.")] = None,
    as_given: Annotated[bool, typer.Option("--as-given", help="Keep the vectors' own strengths.")] = False,
    basis: o.BasisFile = None,
    alphas: Annotated[str, typer.Option(help="The repairs to try. With 0 alone, no basis is fitted.")] = "0,0.5,1",
    top: o.Top = None,
    template: Template = None,
    new_tokens: NewTokens = None,
    temperature: o.Temperature = 0.7,
    samples: Samples = None,
    regret: Annotated[bool, typer.Option(help="Compare the prefill proxies.")] = True,
    thorough: Thorough = False,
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
    """Say which vector of a pool to deploy and how strongly, or that none works. Run it again to resume."""
    from steerguard.cli.output import carried, command, emit
    from steerguard.formats import load_bank
    from steerguard.report.terminal import summary
    from steerguard.serving.targets import target_named
    from steerguard.storage.run import PAGE
    from steerguard.tasks import load_task

    loaded = load_task(task, o.mapping(columns), system)
    judged_by = o.judge(judge, words)
    settings: dict[str, Any] = {
        **({"positions": positions.lower()} if positions else {}),
        "window": o.window(window),
        "target": target,
        "budget": budget,
        "strength": "given" if as_given else "equal-kl",
        "tolerance": tolerance,
        "min_gain": min_gain,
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
    ranking = guard.rank(
        vectors, loaded, out=out, force=force, basis=basis, judge=judged_by, check=check or (), **settings
    )
    lines = [f"Report: {out / PAGE}"]
    if ranking.winner:
        engine = target_named(target or "safetensors")
        winner = out / f"winner{engine.suffix}"
        lines.append(f"Next: {command('steerguard', 'export', out, '--format', engine.name, '--out', winner)}")
    elif layers := _other_layers(ranking.result, can_build=loaded.form != "prompts"):
        told = ranking.result.settings.instruction
        given = carried(
            remote, template_arg, columns=columns, system=system, wording=wording, revision=revision, instruction=told
        )
        more = ["--layers", layers, "--out", Path(f"{out}-wider"), *given]
        lines.append(f"Next: {command('steerguard', 'build', '--model', model, '--task', task, *more)}")
    emit(as_json, ranking.result, summary(ranking.result, by_kind), lines)


def _other_layers(result: "RankResult", can_build: bool) -> str:
    """Layers that the pool lacks, if new candidates are what the verdict calls for."""
    if not result.verdict.needs_candidates or not (can_build or result.settings.instruction):
        return ""
    tried = {layer for candidate in result.candidates for layer in candidate.layers}
    spread = {result.model.depth * twelfths // 12 for twelfths in (4, 6, 8, 10)}
    return ",".join(map(str, sorted(spread - tried)))


def evaluate(
    vector: o.Vector,
    model: o.Model,
    task: o.TaskFile,
    out: o.OutFolder,
    strength: Annotated[str, typer.Option(help="Factors on the vector, with commas.")] = "0.5,1,2",
    judge: o.Judge = None,
    words: Words = None,
    check: Checks = None,
    tolerance: Tolerance = 0.1,
    min_gain: MinGain = 0.05,
    instruction: Instruction = None,
    positions: Positions = None,
    window: Window = None,
    template: Template = None,
    new_tokens: NewTokens = None,
    temperature: o.Temperature = 0.7,
    samples: Samples = None,
    thorough: Thorough = False,
    layer: o.Layer = None,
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
    """Measure what one vector shows and breaks at each strength, with no choosing."""
    from steerguard.cli.output import emit
    from steerguard.report.terminal import summary
    from steerguard.storage.run import PAGE
    from steerguard.tasks import load_task

    try:
        strengths = list(map(float, o.names(strength)))
    except ValueError:
        raise InputError(f"--strength is {strength!r}; write it as 0.5,1,2") from None
    loaded = load_task(task, o.mapping(columns), system)
    judged_by = o.judge(judge, words)
    settings: dict[str, Any] = {
        **({"positions": positions.lower()} if positions else {}),
        **({"window": o.window(window)} if window else {}),
        "tolerance": tolerance,
        "min_gain": min_gain,
        "templates": template or (),
        "instruction": instruction,
        "new_tokens": new_tokens,
        "temperature": temperature,
        "samples": samples,
        "thorough": thorough,
        "wording": wording,
        "seed": seed,
    }
    guard = o.open_guard(model, device, dtype, revision, remote, template_arg)
    steering = o.one_vector(vector, guard.shape, layer)
    frontier = guard.evaluate(
        steering, loaded, strengths, out=out, force=force, judge=judged_by, check=check or (), **settings
    )
    emit(as_json, frontier.result, summary(frontier.result), [f"Report: {out / PAGE}"])


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Folders of `rank` or `evaluate`.")], as_json: o.Json = False
) -> None:
    """Set runs side by side, with no model."""
    from steerguard.cli.output import emit
    from steerguard.records.stored import load_measured
    from steerguard.report.comparison import comparison
    from steerguard.report.terminal import turned

    table = comparison({str(run): load_measured(run) for run in runs})
    emit(as_json, {"runs": table.rows, "note": table.note}, turned(table))
