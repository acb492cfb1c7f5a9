"""Score tasks under ablations, and compare what the ablations cost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypedDict

import numpy as np
import scipy

from steerguard.core.edit import BASELINE, Edit
from steerguard.core.errors import InputError
from steerguard.core.stats import LEVEL, Effect, bootstrap_effect, sign_flip_p
from steerguard.engine.text import Row
from steerguard.evaluation.margin import MarginScorer
from steerguard.evaluation.questions import QuestionSet
from steerguard.evaluation.scoring import Asking, askings
from steerguard.tasks import Item
from steerguard.tasks.templates import BARE

ANSWER_PREFIX = "The answer is"
BASE = "baseline"
# A test may say `not supported` if it would have found this loss of accuracy, which is about half
# of the paper's, with this chance.
SOUGHT, POWER = 0.1, 0.8

# Edits by name. An arm may have an edit of its own for each task.
Arms = Mapping[str, Edit | Mapping[str, Edit]]


class Costs(TypedDict):
    accuracy: float
    cost: Effect
    margin_lost: Effect


@dataclass(frozen=True)
class Battery:
    """The `questions` on which each task is scored."""

    scorer: MarginScorer
    questions: Mapping[str, QuestionSet]
    seed: int

    @cached_property
    def usable(self) -> list[str]:
        """A task at chance has no accuracy to lose, and can show nothing."""
        (unedited,) = self.outcome({}, list(self.questions)).leads.values()
        return [
            task
            for task, questions in self.questions.items()
            if questions.effect((unedited[task] > 0)[:, None] * 1.0).low > self.chance(task)
        ]

    @property
    def pooled(self) -> list[str]:
        """The tasks behind the tables: all of them, if none is above chance."""
        return self.usable or list(self.questions)

    def items(self, task: str) -> Sequence[Item]:
        return self.questions[task].sample.items

    def rows(self, task: str) -> list[Row]:
        return [self.scorer.row(item, BARE) for item in self.items(task)]

    def chance(self, task: str) -> float:
        return float(np.mean([1 / len(item.answers) for item in self.items(task)]))

    def count(self, tasks: Sequence[str]) -> int:
        return sum(len(self.questions[task]) for task in tasks)

    def prefixed(self) -> "Battery":
        """With each answer after a few forced words, so that decode steps precede it."""

        def with_prefix(item: Item) -> Item:
            return replace(item, answers=tuple(f"{ANSWER_PREFIX} {text}" for text in item.answers))

        by_task = {task: asked.changed(with_prefix) for task, asked in self.questions.items()}
        return replace(self, questions=by_task)

    def askings(self, arms: Arms, tasks: Sequence[str]) -> list[Asking]:
        """In the order [arm, task, question], with the unedited model first."""
        asked = []
        for arm in (BASELINE, *arms.values()):
            for task in tasks:
                edit = arm if isinstance(arm, Edit) else arm[task]
                asked += askings([edit], self.questions[task])
        return asked

    def outcome(self, arms: Arms, tasks: Sequence[str] | None = None) -> "Outcome":
        """On `tasks`, or else on those that are pooled."""
        tasks = tasks or self.pooled
        flat = self.scorer.leads(self.askings(arms, tasks))
        if not np.isfinite(flat).all():
            raise InputError("the model's output was NaN under an ablation; try --dtype float32")
        ends = np.cumsum([len(self.questions[task]) for task in tasks])
        leads = {
            arm: dict(zip(tasks, np.split(of_arm, ends[:-1]), strict=True))
            for arm, of_arm in zip((BASE, *arms), flat.reshape(len(arms) + 1, -1), strict=True)
        }
        return Outcome(self, leads, tasks)


@dataclass(frozen=True)
class Outcome:
    """`leads[arm][task]` has each right answer's lead in nats. Figures pool over `tasks`."""

    battery: Battery
    leads: Mapping[str, Mapping[str, np.ndarray]]
    tasks: Sequence[str]

    def on(self, tasks: Sequence[str]) -> "Outcome":
        return replace(self, tasks=tasks)

    def accuracy(self, arm: str) -> float:
        return float(self._right(arm).mean())

    def cost(self, arm: str) -> Effect:
        """The accuracy that `arm` loses, in points."""
        return bootstrap_effect(100 * self._lost(arm, BASE), self.battery.seed)

    def costs(self, arm: str) -> Costs:
        margin_lost = (self._flat(BASE) - self._flat(arm)) * self._weights
        return Costs(
            accuracy=self.accuracy(arm),
            cost=self.cost(arm),
            margin_lost=bootstrap_effect(margin_lost, self.battery.seed),
        )

    def p(self, arm: str, against: str = BASE) -> float:
        """That `arm` loses more than `against` does."""
        return sign_flip_p(self._lost(arm, against), self.battery.seed)

    def flipped(self, arm: str) -> np.ndarray:
        """Marks the questions that were right, and that `arm` makes wrong."""
        return (self._flat(BASE) > 0) & (self._flat(arm) <= 0)

    def lack_of_power(self, arm: str, against: str = BASE) -> str | None:
        """If the questions were too few to show `SOUGHT`, a sentence on how many it takes."""
        lost = self._lost(arm, against)
        # An effect of that size changes at least as many answers.
        variance = max(float(np.mean(lost**2)), SOUGHT) - SOUGHT**2
        standard_errors = scipy.stats.norm.isf(LEVEL) + scipy.stats.norm.ppf(POWER)
        needed = math.ceil(variance * standard_errors**2 / SOUGHT**2)
        if len(lost) >= needed:
            return None
        tasks = len(self.tasks)
        return (
            f"{len(lost)} questions from {tasks} of {len(self.battery.questions)} tasks are too "
            f"few to show {100 * SOUGHT:.0f} points: that takes {needed}, or --questions "
            f"{math.ceil(needed / tasks)}."
        )

    @property
    def _weights(self) -> np.ndarray:
        """They average 1 in each task, and balance the directions of label answers."""
        by_task = (self.battery.questions[task] for task in self.tasks)
        return np.concatenate([questions.weights * len(questions) for questions in by_task])

    def _flat(self, arm: str) -> np.ndarray:
        return np.concatenate([self.leads[arm][task] for task in self.tasks])

    def _right(self, arm: str) -> np.ndarray:
        return (self._flat(arm) > 0) * self._weights

    def _lost(self, arm: str, against: str) -> np.ndarray:
        return self._right(against) - self._right(arm)
