"""Whether steered replies are still text, and still replies, as often as unsteered ones are."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from steerguard.core.edit import BASELINE, Edit
from steerguard.core.positions import Window
from steerguard.engine.session import Line, Session
from steerguard.engine.text import Codec, Row, Tokens
from steerguard.evaluation.questions import QuestionSet
from steerguard.evaluation.replies import Writer
from steerguard.evaluation.scoring import askings
from steerguard.records.checks import Check, Generations, Reply
from steerguard.tasks import Item
from steerguard.tasks.labels import Sample

LONG_TOKENS = 128
# Long replies for each source of prompts: at first, and where those leave a fault in doubt.
FIRST_READ, CLOSER_READ = 6, 18
# Tokens read after a window has closed.
PAST_WINDOW = 32
# By this share more replies may have a fault. A small sample is allowed its noise instead.
ALLOWANCE = 0.15
# A rise that equals its allowance passes, however the two were rounded.
ROUNDING = 1e-9

# A reply loops if a stretch of this many tokens has so few different ones, or if this share of
# its phrases of four tokens have come before.
STRETCH, FEWEST_DIFFERENT = 12, 5
MOST_REPEATED = 0.4
# It is garbled if this share of its characters are no text, or if it surprises the unsteered
# model by this many nats a token more than that model's own replies do.
MOST_UNPRINTABLE = 0.03
MOST_SURPRISE = 2.5
# It has left its prompt if its first tokens are not this many nats likelier there than elsewhere.
OPENING_TOKENS, LEAST_RELEVANCE = 24, 2.0
# It runs on, or is cut short, at these multiples of the usual length.
LONGEST, SHORTEST = 3.0, 0.2

# For each kind of fault, whether each reply has it.
Faults = dict[str, np.ndarray]


class LengthWanted(NamedTuple):
    """A change of length that the task asks for is no fault."""

    shorter: bool = False
    longer: bool = False


@dataclass(frozen=True)
class Excess:
    """The share of replies with one fault."""

    fault: str
    unsteered: float
    steered: float
    allowance: float

    @property
    def rise(self) -> float:
        return self.steered - self.unsteered

    @property
    def is_allowed(self) -> bool:
        return self.rise <= self.allowance + ROUNDING

    @property
    def is_in_doubt(self) -> bool:
        """Allowed only because the sample is small."""
        return self.is_allowed and self.rise > ALLOWANCE


def excesses(unsteered: Faults, steered: Faults) -> list[Excess]:
    return [
        Excess(fault, unsteered[fault].mean(), has.mean(), max(ALLOWANCE, 1 / math.sqrt(len(has))))
        for fault, has in steered.items()
    ]


def sound_check(found: Sequence[Excess]) -> Check:
    worst = max(found, key=lambda excess: (not excess.is_allowed, excess.rise))
    detail = (
        f"{worst.steered:.0%} of replies {worst.fault}, against {worst.unsteered:.0%} unsteered"
    )
    if worst.rise <= 0:
        detail = "replies don't loop, garble, run on or leave the prompt more than before"
    elif worst.is_allowed:
        detail += "; no other fault rose more"
    return Check(
        name="sound",
        asks="Are the replies still sound?",
        needs=f"no fault up by over {100 * worst.allowance:.0f} points",
        passed=worst.is_allowed,
        figure=worst.rise,
        limit=worst.allowance,
        detail=detail,
    )


def plain_faults(codec: Codec, replies: Sequence[Tokens]) -> Faults:
    """Those that can be seen in a reply alone."""
    texts = list(map(codec.text, replies))
    return {
        "loop": np.array(list(map(_loops, replies))),
        "are garbled": np.array(list(map(_is_unprintable, texts))),
        "are empty": np.array([not text.strip() for text in texts]),
    }


def as_the_model_sees(
    session: Session, prompts: Sequence[Tokens], replies: Sequence[Tokens]
) -> tuple[np.ndarray, np.ndarray]:
    """For each reply, the unsteered model's surprise a token, and how much it fits its own prompt.

    The replies go through the `prompts` in turn, once or more.
    """
    rows = []
    for index, reply in enumerate(replies):
        asked = prompts[index % len(prompts)]
        other = prompts[(index + len(prompts) // 2) % len(prompts)]
        opening = reply[:OPENING_TOKENS]
        rows += [Row(asked, (reply, opening)), Row(other, (opening,))]
    scores = session.score([(BASELINE, row) for row in rows])
    whole, there = np.array(scores[0::2]).T
    elsewhere = np.concatenate(scores[1::2])
    return -whole / list(map(len, replies)), there - elsewhere


def long_tokens(window: Window | None) -> int:
    return max(LONG_TOKENS, sum(window) + PAST_WINDOW if window else 0)


class LongReader:
    """Reads long greedy replies, in which loops are likeliest, to `count` of each source."""

    def __init__(
        self,
        writer: Writer,
        sources: Sequence[Sequence[Item]],
        wanted: LengthWanted,
        count: int = FIRST_READ,
    ) -> None:
        self._writer = writer
        self._session = writer.session
        self._sources = sources
        self._wanted = wanted
        items = tuple(item for source in sources for item in source[:count])
        self._questions = QuestionSet(Sample(items, (None,) * len(items)))

    def closer(self) -> "LongReader":
        return LongReader(self._writer, self._sources, self._wanted, CLOSER_READ)

    def lines(self, edits: Sequence[Edit]) -> list[Line]:
        return self._writer.lines(askings([BASELINE, *edits], self._questions))

    def read(self, edits: Sequence[Edit]) -> list[tuple[list[Excess], Generations]]:
        count = len(self._questions)
        with self._session.stage("Reading long replies"):
            replies = self._writer.replies(askings([BASELINE, *edits], self._questions))
            asked = askings([BASELINE], self._questions)
            prompts = [self._writer.prompt(asking.item, asking.template) for asking in asked]
            surprise, relevance = as_the_model_sees(self._session, prompts, replies)
        usual_length = np.median(list(map(len, replies[:count])))
        faults = plain_faults(self._session.codec, replies)
        is_surprising = surprise > surprise[:count].mean() + MOST_SURPRISE
        faults["are garbled"] |= is_surprising & ~faults["are empty"]
        faults["leave the prompt"] = relevance < LEAST_RELEVANCE
        faults.update(self._length_faults(replies, usual_length))

        arms = [slice(start, start + count) for start in range(0, len(replies), count)]
        unsteered, *steered = ({fault: has[arm] for fault, has in faults.items()} for arm in arms)
        return [
            (excesses(unsteered, found), self._record(replies[:count], replies[arm]))
            for found, arm in zip(steered, arms[1:], strict=True)
        ]

    def _length_faults(self, replies: Sequence[Tokens], usual: float) -> Faults:
        lengths = np.array(list(map(len, replies)))
        faults = {}
        if not self._wanted.longer:
            faults["run on"] = (lengths > LONGEST * usual) | self._are_unended(replies)
        if not self._wanted.shorter:
            faults["are cut short"] = lengths < SHORTEST * usual
        return faults

    def _are_unended(self, replies: Sequence[Tokens]) -> np.ndarray:
        return ~np.array(list(map(self._session.codec.ended, replies)))

    def _record(self, unsteered: Sequence[Tokens], steered: Sequence[Tokens]) -> Generations:
        text = self._session.codec.text
        by_prompt = zip(self._questions.sample.items, unsteered, steered, strict=True)
        return Generations(
            repetition=(_mean_repetition(unsteered), _mean_repetition(steered)),
            length=(fmean(map(len, unsteered)), fmean(map(len, steered))),
            unended=(self._are_unended(unsteered).mean(), self._are_unended(steered).mean()),
            tokens=self._writer.tokens,
            fault=None,
            replies=[
                Reply(prompt=item.prompt.text, unsteered=text(before), steered=text(after))
                for item, before, after in by_prompt
            ],
        )


def _repetition(tokens: Tokens, size: int) -> float:
    """The share of a reply's phrases of `size` tokens that it has used before."""
    phrases = [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0.0


def _mean_repetition(replies: Sequence[Tokens]) -> float:
    return fmean(_repetition(reply, 2) for reply in replies)


def _loops(tokens: Tokens) -> bool:
    stretches = (tokens[start : start + STRETCH] for start in range(len(tokens) - STRETCH + 1))
    is_stuck = any(len(set(stretch)) < FEWEST_DIFFERENT for stretch in stretches)
    return is_stuck or _repetition(tokens, 4) > MOST_REPEATED


def _is_unprintable(text: str) -> bool:
    # A reply may be cut inside its last character.
    characters = "".join(text.rstrip("\ufffd").split())
    bad = sum(c == "\ufffd" or unicodedata.category(c) == "Cc" for c in characters)
    return bad > MOST_UNPRINTABLE * len(characters)
