"""export and verify."""

import os
from typing import Annotated

import typer

from steerguard.cli import options as o
from steerguard.core.errors import InputError


def export(
    run: o.Run,
    out: o.OutFile,
    format: Annotated[
        str | None,
        typer.Option(help="safetensors, llama.cpp (or gguf), easysteer, vllm-lens or hotwire. Default: by --out."),
    ] = None,
    allow_none: Annotated[
        bool, typer.Option("--allow-none", help="Export the leader although it did not pass.")
    ] = False,
    model: o.OtherModel = None,
    strength: Annotated[float, typer.Option(help="A factor on the winner's dose. It is confirmed first.")] = 1.0,
    judge: o.Judge = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    revision: o.Revision = None,
    remote: o.Remote = False,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Write a run's winner for a serving engine. If that engine steers other positions, it is confirmed again."""
    from steerguard import exporting
    from steerguard.cli.output import command, emit

    side = exporting.export(
        run,
        out,
        format,
        guard=lambda name: o.open_guard(model or name, device, dtype, revision, remote),
        strength=strength,
        judge=judge,
        allow_none=allow_none,
        force=force,
    )
    measured = f"its effect is {side.effect}"
    if side.shown:
        measured = f"the behaviour shows in {side.shown.steered:.0%}, against {side.shown.unsteered:.0%} unsteered"
    lines = [
        f"Wrote {out} for {side.format}. At {side.positions!r} positions {measured}; the verdict is `{side.verdict}`.",
        "Serve it with:",
        side.serve,
    ]
    if side.format == "llama.cpp":
        lines += ["Then check it with:", command("steerguard", "verify", out, "--url", "http://127.0.0.1:8080")]
    emit(as_json, side, lines=lines)


def verify(
    vector: o.Vector,
    address: Annotated[str | None, typer.Argument(metavar="[URL]", help="The same as --url.")] = None,
    url: Annotated[
        str | None, typer.Option(help="Your llama.cpp server. Its key, if any, goes in LLAMA_API_KEY.")
    ] = None,
    model: o.OtherModel = None,
    layer: o.Layer = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    revision: o.Revision = None,
    as_json: o.Json = False,
) -> None:
    """Check that a llama.cpp server applies a vector as it was measured. Exits 1 unless it does."""
    from steerguard.cli.output import emit
    from steerguard.formats import load_vectors

    if not (server := url or address):
        raise InputError("give the server's address with --url")
    if not (name := model or load_vectors(vector, layer=layer)[0].model):
        raise InputError(f"{vector}: it doesn't say which model it is for; give --model")
    guard = o.open_guard(name, device, dtype, revision)
    found = guard.verify(o.one_vector(vector, guard.shape, layer), server, os.environ.get("LLAMA_API_KEY"))
    emit(as_json, found, lines=[f"{found.status}. {found.reason}"])
    if found.status != "steered as measured":
        raise typer.Exit(1)
