"""The job that generates with the model's own `generate`, and what all decoders share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import nnsight
import torch

from steerguard.engine.jobs.edits import Editor, Ownership, hidden, with_hidden
from steerguard.engine.jobs.families import split_evenly
from steerguard.engine.jobs.forward import left_padded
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
    longest = max(len(line["prompt"]) for line in request["lines"]) + request["tokens"]
    return split_evenly(request["lines"], budget["cache_tokens"] // longest)


def with_states(replies: list[list[int]], states: torch.Tensor | None) -> list[Decoded]:
    """`states` are [line, layer, step, d]. The steps after a reply's end are left out."""
    if states is None:
        return [{"reply": reply, "states": None} for reply in replies]
    pairs = zip(replies, states.cpu(), strict=True)
    return [{"reply": reply, "states": steps[:, : len(reply)].clone()} for reply, steps in pairs]


class Sampler:
    """Greedy choice under Gumbel noise is sampling.

    Each seed has a stream of noise on the device. So a line repeats whatever shares its batch, and
    lines with one seed meet the same noise under every edit.
    """

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature
        self.streams: dict[int, torch.Generator] = {}

    def noised(self, logits: torch.Tensor, seeds: Sequence[int]) -> torch.Tensor:
        """One step's `logits` [line, vocabulary], of which the largest is now a sample."""
        if not self.temperature:
            return logits
        device = logits.device
        noise = {}
        for seed in dict.fromkeys(seeds):
            if seed not in self.streams:
                self.streams[seed] = torch.Generator(device).manual_seed(seed)
            uniform = torch.rand(logits.shape[1], generator=self.streams[seed], device=device)
            noise[seed] = uniform.log_().neg_().log_().neg_()
        gumbel = torch.stack([noise[seed] for seed in seeds])
        return gumbel.add_(logits.float() / self.temperature)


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
            _follow(model, layout, request, lines, width, tracer, seen)
        with tracer.invoke():
            output = nnsight.save(tracer.result)
    if any(len(steps) != output.shape[1] - width for steps in seen.values()):
        raise RuntimeError("a decode step was not recorded")
    replies = [_until_stop(reply, layout["stops"]) for reply in output[:, width:].tolist()]
    by_layer = [torch.stack(steps, 1).cpu() for steps in seen.values()]
    return with_states(replies, torch.stack(by_layer, 1) if by_layer else None)


def _until_stop(reply: list[int], stops: list[int]) -> list[int]:
    for index, token in enumerate(reply):
        if token in stops:
            return reply[: index + 1]
    return reply


def _follow(
    model: Traced,
    layout: ModelLayout,
    request: GenerateRequest,
    lines: list[DecodeLine],
    width: int,
    tracer: Any,
    seen: dict[int, list[torch.Tensor]],
) -> None:
    """Inside `generate`: edit, record into `seen`, and add noise, at every step."""
    blocks = model.get(layout["blocks"])
    editor = Editor(request["edits"], layout["device"])
    sampler = Sampler(request["temperature"])
    owner = torch.tensor([[line["edit"]] for line in lines])
    edited_layers = {layer for line in lines for layer in request["edits"]["layers"][line["edit"]]}
    if not (edited_layers or seen or request["temperature"]):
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
        if request["temperature"]:
            output = model.output
            noised = sampler.noised(output.logits[:, -1], [line["seed"] for line in lines])
            output.logits = noised[:, None]
            model.output = output
