"""Check that free generations under a vector are still text: no loops, and no collapse or runaway in length."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from steerguard.core.edit import BASELINE, Edit
from steerguard.core.prompt import Prompt
from steerguard.engine.session import Line, Session
from steerguard.records.ranking import Generations, Reply
from steerguard.tasks.embedded import neutral_prompts
from steerguard.tasks.labels import Sample

TOKENS = 48
_EACH = 6


def check_prompts(sample: Sample, confirm: bool) -> list[Prompt]:
    """Some of a share's questions, and neutral prompts that neither dosing nor the other share has used."""
    neutral = neutral_prompts()[-2 * _EACH :]
    return [*(item.prompt for item in sample.items[:_EACH]), *neutral[confirm::2]]


def repetition(tokens: Sequence[Any]) -> float:
    """The share of a reply's bigrams that it has used before."""
    bigrams = list(zip(tokens, tokens[1:], strict=False))
    return 1 - len(set(bigrams)) / len(bigrams) if bigrams else 0.0


def fault_in(repeats: tuple[float, float], length: tuple[float, float]) -> str | None:
    if repeats[1] > repeats[0] + 0.1:
        return f"{repeats[1]:.0%} of their bigrams are repeats, against {repeats[0]:.0%} unsteered"
    if not length[0] / 2 <= length[1] <= length[0] * 2:
        return f"they average {length[1]:.0f} tokens, against {length[0]:.0f} unsteered"
    return None


def free_generations(session: Session, edit: Edit, prompts: Sequence[Prompt]) -> Generations:
    codec = session.codec
    tokens = [codec.prompt(prompt, TOKENS) for prompt in prompts]
    with session.stage("Checking free generations"):
        replies = session.generate([Line(own, prompt) for own in (BASELINE, edit) for prompt in tokens], TOKENS)
    before, after = replies[: len(prompts)], replies[len(prompts) :]
    repeats = float(np.mean(list(map(repetition, before)))), float(np.mean(list(map(repetition, after))))
    length = float(np.mean(list(map(len, before)))), float(np.mean(list(map(len, after))))
    pairs = [
        Reply(prompt=prompt.text, unsteered=codec.text(plain), steered=codec.text(steered))
        for prompt, plain, steered in zip(prompts, before, after, strict=True)
    ]
    return Generations(repetition=repeats, length=length, fault=fault_in(repeats, length), replies=pairs)
