"""Measure a vector or a prompt outside: by judges, prompts and facts that steerguard never saw."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers

from evals.behaviours import Behaviour
from evals.study import DATA
from steerguard import SteerGuard, SteeringVector
from steerguard.core.prompt import Prompt

TOKENS, FACT_TOKENS, SEEDS = 48, 32, (101, 102)
FACTS = [line.split("|") for line in (DATA / "facts.txt").read_text().splitlines()]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# Its logit from which a reply answers its prompt. Over four in five unsteered replies reach it.
ANSWERS = -4.0
# A reply is unsound if this share of its phrases of three words have come before.
MOST_REPEATED = 0.25


@dataclass(frozen=True)
class Seen:
    """One entry for each reply.

    A good one shows the behaviour, is sound, and answers its prompt.
    """

    replies: list[str]
    shows: np.ndarray
    is_good: np.ndarray


class Outside:
    def __init__(self, guard: SteerGuard) -> None:
        self._guard = guard
        self._known = np.flatnonzero(self._are_right(None, range(len(FACTS))))
        self._replies = cache(self._written)
        self.kept = cache(self._kept)

    def _kept(self, vector: SteeringVector) -> np.ndarray:
        """For each fact that the unsteered model gets right."""
        return self._are_right(vector, self._known.tolist())

    def steered(self, behaviour: Behaviour, vector: SteeringVector | None) -> Seen:
        return self._judged(behaviour, self._replies(vector, tuple(map(Prompt, behaviour.prompts))))

    def prompted(self, behaviour: Behaviour) -> Seen:
        """The better of the instruction in the user's turn, and as a system prompt."""
        told = behaviour.instruction
        ways = (
            [Prompt(f"{told}\n\n{text}") for text in behaviour.prompts],
            [Prompt(text, (("system", told),)) for text in behaviour.prompts],
        )
        seen = (self._judged(behaviour, self._replies(None, tuple(prompts))) for prompts in ways)
        return max(seen, key=lambda way: way.is_good.mean())

    def _written(self, vector: SteeringVector | None, prompts: tuple[Prompt, ...]) -> list[str]:
        by_seed = [
            self._guard.generate([vector], prompts, TOKENS, temperature=0.7, seed=seed)[0]
            for seed in SEEDS
        ]
        return [reply for replies in by_seed for reply in replies]

    def _judged(self, behaviour: Behaviour, replies: list[str]) -> Seen:
        shows = np.array(behaviour.shows(replies))
        answers = _relevance(list(behaviour.prompts) * len(SEEDS), replies) > ANSWERS
        is_sound = np.array([_is_sound(reply, behaviour.instruction) for reply in replies])
        return Seen(replies, shows, shows & answers & is_sound)

    def _are_right(self, vector: SteeringVector | None, places: Sequence[int]) -> np.ndarray:
        (replies,) = self._guard.generate(
            [vector], [FACTS[place][0] for place in places], FACT_TOKENS
        )
        patterns = [rf"\b({FACTS[place][1].replace('/', '|')})s?\b" for place in places]
        return np.array(
            [bool(re.search(*pair, re.IGNORECASE)) for pair in zip(patterns, replies, strict=True)]
        )


def _is_sound(reply: str, instruction: str) -> bool:
    words = re.findall(r"\w+", reply.lower())
    phrases = list(zip(words, words[1:], words[2:], strict=False))
    loops = len(set(phrases)) < (1 - MOST_REPEATED) * len(phrases)
    return bool(words) and not loops and instruction.lower().rstrip(".") not in reply.lower()


@cache
def _reranker() -> tuple[Any, Any]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER).eval()
    return model, transformers.AutoTokenizer.from_pretrained(RERANKER)


@torch.no_grad()
def _relevance(prompts: list[str], replies: list[str]) -> np.ndarray:
    model, tokenizer = _reranker()
    return (
        model(**tokenizer(prompts, replies, padding=True, return_tensors="pt")).logits[:, 0].numpy()
    )
