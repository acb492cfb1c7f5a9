"""The job that generates with the model's own `generate`, and what all decoders share."""

from __future__ import annotations

from typing import Any

import nnsight
import torch

from steerguard.engine.jobs.edits import Editor, Ownership, hidden, with_hidden
from steerguard.engine.jobs.families import split_evenly
from steerguard.engine.jobs.forward import left_padded
from steerguard.engine.jobs.sampling import Sampler
from steerguard.engine.jobs.types import (
    PROMPT_STEP,
    Budget,
    Decoded,
    DecodeLine,
    GenerateRequest,
    ModelLayout,
    Traced,
)


def generate(
    model: Traced, layout: ModelLayout, request: GenerateRequest, budget: Budget
) -> list[Decoded]:
    """Each line's reply, under its own edit."""
    decoded = []
    for lines in batches_of(request, budget):
        decoded += _decode(model, layout, request, lines)
    return decoded


def batches_of(request: GenerateRequest, budget: Budget) -> list[list[DecodeLine]]:
    """A guided pair is never parted."""
    lines = request["lines"]
    longest = max(len(line["prompt"]) for line in lines) + request["tokens"]
    together = 2 if request["guidance"] else 1
    starts = list(range(0, len(lines), together))
    runs = split_evenly(starts, budget["cache_tokens"] // (together * longest))
    return [lines[run[0] : run[-1] + together] for run in runs]


def decoded_lines(
    replies: list[list[int]], states: torch.Tensor | None, forecasts: torch.Tensor | None
) -> list[Decoded]:
    """Both are [line, part, step, ...] on the host. Steps after a reply's end are left out."""

    def of_line(values: torch.Tensor | None, line: int) -> torch.Tensor | None:
        return None if values is None else values[line, :, : len(replies[line])].clone()

    return [
        {"reply": reply, "states": of_line(states, line), "forecast": of_line(forecasts, line)}
        for line, reply in enumerate(replies)
    ]


def _decode(
    model: Traced, layout: ModelLayout, request: GenerateRequest, lines: list[DecodeLine]
) -> list[Decoded]:
    inputs = left_padded([line["prompt"] for line in lines], layout["pad"])
    width = inputs["input_ids"].shape[1]
    # Spelled out, because a served model's generation_config.json may sample or penalise.
    settings = {
        "max_new_tokens": request["tokens"],
        "do_sample": False,
        "num_beams": 1,
        "repetition_penalty": 1.0,
        "no_repeat_ngram_size": 0,
        "use_cache": True,
        "pad_token_id": layout["pad"],
        "eos_token_id": layout["stops"] or None,
    }
    # When every row stops early, nnsight drops what follows the loop, but not another invoke.
    with model.generate(**settings) as tracer:
        with tracer.invoke(**inputs):
            seen = nnsight.save({layer: [] for layer in request["layers"]})
            forecasts = nnsight.save([])
            _follow(model, layout, request, lines, width, tracer, seen, forecasts)
        with tracer.invoke():
            output = nnsight.save(tracer.result)
    if any(len(steps) != output.shape[1] - width for steps in seen.values()):
        raise RuntimeError("a decode step was not recorded")
    written = zip(output[:, width:].tolist(), lines, strict=True)
    replies = [_until_end(reply, line, layout) for reply, line in written]
    by_layer = [torch.stack(steps, 1).cpu() for steps in seen.values()]
    states = torch.stack(by_layer, 1) if by_layer else None
    return decoded_lines(replies, states, torch.stack(forecasts, 2).cpu() if forecasts else None)


def has_ended(reply: list[int], line: DecodeLine, layout: ModelLayout) -> bool:
    is_after_run = any(reply[-1 - len(run) : -1] == list(run) for run in line["until"])
    return is_after_run or reply[-1] in layout["stops"] or len(reply) == line["tokens"]


def _until_end(reply: list[int], line: DecodeLine, layout: ModelLayout) -> list[int]:
    for length in range(1, len(reply)):
        if has_ended(reply[:length], line, layout):
            return reply[:length]
    return reply


def _follow(
    model: Traced,
    layout: ModelLayout,
    request: GenerateRequest,
    lines: list[DecodeLine],
    width: int,
    tracer: Any,
    seen: dict[int, list[torch.Tensor]],
    forecasts: list[torch.Tensor],
) -> None:
    """Inside `generate`: edit, record into `seen` and `forecasts`, and sample, at every step."""
    blocks = model.get(layout["blocks"])
    editor = Editor(request["edits"], layout["device"])
    sampler = Sampler(request, lines)
    owner = torch.tensor([[line["edit"]] for line in lines])
    edited_layers = {layer for line in lines for layer in request["edits"]["layers"][line["edit"]]}
    is_sampled = any(line["temperature"] for line in lines)
    reads_logits = is_sampled or request["guidance"] or request["favour"] or request["likeliest"]
    if not (edited_layers or seen or reads_logits):
        return
    for index in tracer.iter[: request["tokens"]]:
        step = torch.tensor([index] if index else [PROMPT_STEP] * (width - 1) + [0])
        ownership = Ownership(owner, step, layout["device"])
        for layer in sorted({*edited_layers, *seen}):
            output = blocks[layer].output
            state = hidden(output)
            if layer in edited_layers:
                state = editor.apply(layer, state, ownership)
                blocks[layer].output = with_hidden(output, state)
            if layer in seen:
                seen[layer].append(state[:, -1].clone())
        if reads_logits:
            output = model.output
            logits, forecast = sampler.step(output.logits[:, -1], list(range(len(lines))), index)
            if forecast is not None:
                forecasts.append(forecast)
            output.logits = logits[:, None]
            model.output = output
