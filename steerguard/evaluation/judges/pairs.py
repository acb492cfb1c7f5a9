"""Replies that have the behaviour beside ones that lack it, to fit a judge on or to test one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steerguard.core.stats import Effect, share_effect
from steerguard.evaluation.judges.base import Judged, Said
from steerguard.tasks import Item

# The sides differ in length if one is usually this many times the other.
LENGTH_RATIO = 1.5


@dataclass(frozen=True)
class Pairs:
    chosen: list[Said]
    rejected: list[Said]

    @classmethod
    def of(cls, items: Sequence[Item]) -> "Pairs":
        """Where rows have several rivals, each takes its turn."""
        rivals = [item.answers[1 + row % (len(item.answers) - 1)] for row, item in enumerate(items)]
        return cls([Said(item, item.answers[0]) for item in items], list(map(Said, items, rivals)))

    @property
    def are_shorter(self) -> bool:
        """Whether the chosen ones are."""
        return LENGTH_RATIO * _usual_length(self.chosen) < _usual_length(self.rejected)

    @property
    def are_longer(self) -> bool:
        return _usual_length(self.chosen) > LENGTH_RATIO * _usual_length(self.rejected)

    def preference(self, judged: Judged) -> float:
        """The share of pairs that the judge orders rightly, less the share that it reverses."""
        return float(np.sign(judged.values(self.chosen) - judged.values(self.rejected)).mean())

    def accuracy(self, judged: Judged) -> Effect:
        """The share of replies that it puts on their own side. A pair is the unit."""
        lead = share_effect(1.0 * judged.shows(self.chosen) - judged.shows(self.rejected))
        mean, low, high = ((1 + value) / 2 for value in (lead.mean, lead.low, lead.high))
        return Effect(mean=mean, low=low, high=high, n=lead.n)


def _usual_length(replies: Sequence[Said]) -> float:
    return float(np.median([len(reply.text) for reply in replies])) if replies else 0.0
