"""Balance tasks whose answers are labels.

A vector that just pushes toward "Yes" helps every question whose matching answer is Yes. Weighing the directions of
each label set equally cancels that push, which can be many times the effect on the behaviour.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steerguard.core.errors import InputError
from steerguard.core.hashing import digest
from steerguard.tasks.task import FEWEST_PER_SHARE, Item, Task, one_per_question

_LABEL = re.compile(r"(option )?[(\[]?[a-z][)\].:]?|(yes|no|true|false)[.!]?", re.IGNORECASE)
Stratum = tuple[tuple[str, ...], str] | None


@dataclass(frozen=True)
class Sample:
    """Questions, each with its stratum: (label set, matching label), or None where the answers are no labels."""

    items: tuple[Item, ...]
    strata: tuple[Stratum, ...]

    @classmethod
    def of(cls, items: Sequence[Item], seed: int = 0) -> "Sample":
        """Drop label sets seen in one direction only, and shuffle so that every leading part is balanced too."""
        items = sorted(items, key=lambda item: digest(seed, item.key, item.digest))
        seen = Counter((tuple(sorted(item.answers)), item.answers[0]) for item in items if item.answers)
        queues: dict[Stratum, list[Item]] = defaultdict(list)
        for item in items:
            labels = tuple(sorted(item.answers))
            counts = [seen[labels, label] for label in labels]
            if not (labels and all(map(_LABEL.fullmatch, labels))) and sum(count > 1 for count in counts) < 2:
                queues[None].append(item)
            elif sum(count > 0 for count in counts) > 1:
                queues[labels, item.answers[0]].append(item)
        places = []
        for group in {stratum and stratum[0] for stratum in queues}:
            own = sorted((stratum for stratum in queues if (stratum and stratum[0]) == group), key=repr)
            rounds = list(itertools.zip_longest(*(queues[stratum] for stratum in own)))
            for turn, row in enumerate(rounds):
                # A round, one question of each direction, stays together. Sets are spread evenly over the order.
                place = ((turn + 0.5) / len(rounds), repr(group))
                places += [(place, item, stratum) for item, stratum in zip(row, own, strict=True) if item]
        places.sort(key=lambda entry: entry[0])
        return cls(tuple(entry[1] for entry in places), tuple(entry[2] for entry in places))

    def __len__(self) -> int:
        return len(self.items)

    def head(self, count: int | None) -> "Sample":
        return Sample(self.items[:count], self.strata[:count])

    def weights(self, among: np.ndarray | None = None) -> np.ndarray:
        """Weights that sum to 1 over the questions `among`, with a set's share split equally over its directions."""
        among = np.ones(len(self), bool) if among is None else among
        counts = Counter(itertools.compress(self.strata, among))
        weight: dict[Stratum, float] = {}
        for stratum, count in counts.items():
            siblings = [n for other, n in counts.items() if stratum and other and other[0] == stratum[0]]
            weight[stratum] = 1.0 if stratum is None else sum(siblings) / len(siblings) / count * (len(siblings) > 1)
        weights = np.array([weight.get(stratum, 0.0) for stratum in self.strata]) * among
        weights = weights if weights.any() else among.astype(float)
        return weights / weights.sum()

    def push(self, effects: np.ndarray) -> tuple[str, float] | None:
        """For the commonest pair of labels: the one that the effects favour whatever the question, and by how much."""
        pairs = Counter(stratum[0] for stratum in self.strata if stratum and len(stratum[0]) == 2)
        if not pairs:
            return None
        labels = pairs.most_common(1)[0][0]
        sides = [effects[[stratum == (labels, label) for stratum in self.strata]] for label in labels]
        if not all(map(len, sides)):
            return None
        push = float(sides[0].mean() - sides[1].mean()) / 2
        return labels[push < 0], abs(push)


@dataclass(frozen=True)
class Split:
    """The two shares, ready to score, and the counts of the rows left out."""

    select: Sample
    confirm: Sample
    repeated: int
    one_direction: int

    @classmethod
    def of(cls, task: Task, seed: int, balanced: bool = True) -> "Split":
        shares = [one_per_question(task.share(confirm)) for confirm in (False, True)]
        if balanced:
            select, confirm = (Sample.of(share, seed) for share in shares)
        else:
            mixed = [sorted(share, key=lambda item: digest(seed, item.key)) for share in shares]
            select, confirm = (Sample(tuple(share), (None,) * len(share)) for share in mixed)
        distinct = sum(map(len, shares))
        dropped = distinct - len(select) - len(confirm)
        if min(len(select), len(confirm)) < FEWEST_PER_SHARE:
            remedy = "Add questions: about 40 distinct ones is enough."
            if dropped:
                remedy = (
                    f"{dropped} were left out because their labels match in one direction only (always 'Yes', say), "
                    "so that the behaviour can't be told from a push toward that label. Add the other kind."
                )
            raise InputError(
                f"{task.name}: too few questions: {len(select)} to select and {len(confirm)} to confirm, and each "
                f"share needs {FEWEST_PER_SHARE}. {remedy}"
            )
        return cls(select, confirm, len(task.items) - distinct, dropped)
