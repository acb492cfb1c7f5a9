"""Generate with the model's own cache, each row under its own edit, and reduce the states seen on the way."""

from __future__ import annotations

import math
from typing import Any

import nnsight
import torch

from steerguard.engine.jobs.edits import edit_block, layers_of


def generate(model: Any, layout: dict[str, Any], work: dict[str, Any], size: int) -> dict[str, Any]:
    """Decode work["lines"], each (edit, prompt, seed, group), for up to work["tokens"] tokens.

    Returns `replies`, each ending on its stop token if it reached one. At each of work["layers"] it also returns,
    with work["keep"] "moments", the count, sum and second moment of every group's generated-token states; with
    "states", each line's states from step 0 on.
    """
    return in_batches(work, size, lambda lines: _decode(model, layout, work, lines))


def in_batches(work: dict[str, Any], size: int, decode: Any) -> dict[str, Any]:
    """`decode(lines)` gives their replies, and their states [line, step, d] by layer."""
    result: dict[str, Any] = {"replies": [], "states": [], "moments": {}}
    longest = max(len(line[1]) for line in work["lines"]) + work["tokens"]
    batches = math.ceil(len(work["lines"]) / max(size * 24 // longest, 1))
    count = math.ceil(len(work["lines"]) / batches)
    for at in range(0, len(work["lines"]), count):
        lines = work["lines"][at : at + count]
        replies, states = decode(lines)
        result["replies"] += replies
        # Step j holds the reply's token j. A finished row steps on over padding, which is left out.
        ends = [len(reply) for reply in replies]
        if work["keep"] == "states":
            for row, end in enumerate(ends):
                result["states"].append(torch.stack([own[row, :end].float().cpu() for own in states.values()]))
        elif work["keep"] == "moments":
            for layer, own in states.items():
                for group in sorted({line[3] for line in lines}):
                    rows = [own[row, 1:end] for row, end in enumerate(ends) if lines[row][3] == group]
                    x = torch.cat(rows).to("cpu" if own.device.type == "mps" else own.device).double()
                    sums = [torch.tensor(len(x)), x.sum(0).cpu(), (x.T @ x).cpu()]
                    before = result["moments"].get((group, layer), [0, 0, 0])
                    result["moments"][group, layer] = [a + b for a, b in zip(before, sums, strict=True)]
    return result


def _decode(model: Any, layout: dict[str, Any], work: dict[str, Any], lines: list[Any]) -> tuple[Any, Any]:
    width = max(len(line[1]) for line in lines)
    feed = {
        "input_ids": torch.tensor([[layout["pad"]] * (width - len(line[1])) + list(line[1]) for line in lines]),
        "attention_mask": torch.tensor([[0] * (width - len(line[1])) + [1] * len(line[1]) for line in lines]),
    }
    # Spelled out, because a served model's generation_config.json may ask for sampling or penalties.
    settings = {
        "max_new_tokens": work["tokens"],
        "do_sample": False,
        "num_beams": 1,
        "repetition_penalty": 1.0,
        "no_repeat_ngram_size": 0,
        "use_cache": True,
        "pad_token_id": layout["pad"],
        "eos_token_id": layout["stops"] or None,
    }
    # The result has its own invoke: when every row stops early, nnsight drops whatever follows the loop.
    with model.generate(**settings) as tracer:
        with tracer.invoke(**feed):
            seen = nnsight.save({layer: [] for layer in work["layers"]})
            _follow(model, layout, work, lines, width, tracer, seen)
        with tracer.invoke():
            output = nnsight.save(tracer.result)
    replies = []
    for reply in output[:, width:].tolist():
        ends = [index + 1 for index, token in enumerate(reply) if token in layout["stops"]]
        replies.append(reply[: ends[0]] if ends else reply)
    if any(len(steps) != output.shape[1] - width for steps in seen.values()):
        raise RuntimeError("a decode step was not recorded")
    return replies, {layer: torch.stack(steps, 1) for layer, steps in seen.items()}


def _follow(
    model: Any, layout: dict[str, Any], work: dict[str, Any], lines: list[Any], width: int, tracer: Any, seen: Any
) -> None:
    blocks = model.get(layout["blocks"])
    owner = torch.tensor([line[0] for line in lines])[:, None]
    terms = {layer: work["edits"]["terms"][layer] for layer in layers_of(work["edits"], {line[0] for line in lines})}
    generators = [torch.Generator().manual_seed(line[2]) for line in lines]
    if not (terms or seen or work["temperature"]):
        return
    for index in tracer.iter[: work["tokens"]]:
        step = torch.tensor([index] if index else [-1] * (width - 1) + [0]).expand(len(lines), -1)
        for layer in sorted({*terms, *seen}):
            state = edit_block(blocks[layer], owner.expand_as(step), step, terms.get(layer))
            if layer in seen:
                seen[layer].append(state[:, -1].clone())
        if work["temperature"]:
            output = model.output
            output.logits = noised(output.logits[:, -1:], work["temperature"], generators)
            model.output = output


def noised(logits: torch.Tensor, temperature: float, generators: list[Any]) -> torch.Tensor:
    """Greedy choice under Gumbel noise is sampling, and each row's own generator makes it repeatable."""
    uniform = torch.stack([torch.rand(logits.shape[1:], generator=generator) for generator in generators])
    return logits.float() / temperature - (-uniform.to(logits.device).log()).log()
