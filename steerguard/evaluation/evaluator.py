"""Measure edits on one share of a task: what they show, and each check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module

import numpy as np

from steerguard.core.edit import BASELINE, Edit
from steerguard.core.stats import Effect
from steerguard.engine.session import Line
from steerguard.evaluation import idleness
from steerguard.evaluation.checks import GAINS, HARMS
from steerguard.evaluation.judges.base import Said
from steerguard.evaluation.keeps import Keeper, Loss
from steerguard.evaluation.questions import QuestionSet
from steerguard.evaluation.replies import ReplyScorer
from steerguard.evaluation.scoring import SHOWS, Scorer, askings
from steerguard.evaluation.soundness import Excess, LongReader, excesses, plain_faults, sound_check
from steerguard.records.checks import Check, Generations, Shown
from steerguard.records.ranking import RankSettings


@dataclass(frozen=True)
class Showing:
    """1 where a reply has the behaviour, as [question, turn]."""

    questions: QuestionSet
    unsteered: np.ndarray
    steered: np.ndarray

    @property
    def gain(self) -> Effect:
        return self.questions.effect(self.steered - self.unsteered)

    @property
    def share(self) -> float:
        return float(self.questions.mean(self.steered))

    def record(self) -> Shown:
        return Shown(
            unsteered=float(self.questions.mean(self.unsteered)),
            steered=self.share,
            gain=self.gain,
            replies=self.steered.size,
        )


@dataclass(frozen=True)
class Evaluation:
    """Of one edit. `losses` and `generations` cost more, and are added when they are needed."""

    edit: Edit
    showing: Showing
    faults: list[Excess]
    losses: Sequence[Loss] = ()
    generations: Generations | None = None

    @property
    def is_sound(self) -> bool:
        return not self.faults or sound_check(self.faults).passed

    @property
    def lost(self) -> float | None:
        return max((loss.share for loss in self.losses if loss.share is not None), default=None)

    def with_reading(self, found: Sequence[Excess], generations: Generations) -> "Evaluation":
        """With the faults that were `found` in long replies."""
        faults = [*self.faults, *found]
        check = sound_check(faults)
        generations.fault = None if check.passed else check.detail
        return replace(self, faults=faults, generations=generations)


@dataclass(frozen=True)
class Evaluator:
    """`scorer` says where the behaviour shows. `by_answers` is for a task that has right ones."""

    scorer: Scorer
    questions: QuestionSet
    keepers: Sequence[Keeper]
    reader: LongReader
    settings: RankSettings
    by_answers: bool

    def sized(self, replies: int, most_questions: int | None = None) -> QuestionSet:
        """Enough for about this many `replies`: more questions first, and then more turns."""
        questions = self.questions.head(most_questions or replies)
        turns = max(round(replies / len(questions)), 1)
        is_sampled = isinstance(self.scorer, ReplyScorer) and self.settings.temperature > 0
        return replace(
            questions, turns=turns if is_sampled else min(turns, len(questions.templates))
        )

    def lines(self, edits: Sequence[Edit], questions: QuestionSet) -> list[Line]:
        """What `evaluate` and `with_losses` will have written, for `Session.write_ahead`."""
        judged = self.scorer.lines(askings([BASELINE, *edits], questions))
        return judged + [line for keeper in self.keepers for line in keeper.lines(edits)]

    def evaluate(self, edits: Sequence[Edit], questions: QuestionSet) -> list[Evaluation]:
        """From the judged replies alone."""
        showings = self.showings(edits, questions)
        return list(map(Evaluation, edits, showings, self._faults(edits, questions)))

    def with_losses(self, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
        edits = [evaluation.edit for evaluation in evaluations]
        by_edit = zip(evaluations, self._losses(edits), strict=True)
        return [replace(evaluation, losses=losses) for evaluation, losses in by_edit]

    def keeps(self, edit: Edit) -> bool:
        """Whether it would pass on known answers, without the cost of judged replies."""
        (losses,) = self._losses([edit])
        return all(loss.is_within(self.settings.tolerance) for loss in losses)

    def showings(self, edits: Sequence[Edit], questions: QuestionSet) -> list[Showing]:
        (scores,) = self.scorer.scores((edits, questions))
        unsteered = scores.baseline[..., SHOWS]
        return [Showing(questions, unsteered, steered) for steered in scores.steered[..., SHOWS]]

    def with_long_replies(self, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
        """More are read for those that would pass only because the first were so few."""
        readings = self.reader.read([evaluation.edit for evaluation in evaluations])
        completed = []
        for evaluation, (found, generations) in zip(evaluations, readings, strict=True):
            read = evaluation.with_reading(found, generations)
            is_harmless = all(check.passed for check in self.checks(read, HARMS))
            if is_harmless and any(excess.is_in_doubt for excess in found):
                (closer,) = self.reader.closer().read([evaluation.edit])
                read = evaluation.with_reading(*closer)
            completed.append(read)
        return completed

    def checks(self, evaluation: Evaluation, names: Sequence[str] = GAINS + HARMS) -> list[Check]:
        modules = (import_module(f"steerguard.evaluation.checks.{name}") for name in names)
        return [check for module in modules for check in module.checks(evaluation, self)]

    def said(self, edit: Edit, questions: QuestionSet) -> list[Said]:
        """The replies that were judged, which cost nothing to read again. A choice has none."""
        if not isinstance(self.scorer, ReplyScorer):
            return []
        return self.scorer.writer.said(askings([edit], questions))

    def _losses(self, edits: Sequence[Edit]) -> list[tuple[Loss, ...]]:
        """For each edit, one for each keeper."""
        with self.scorer.session.stage("Checking known answers"):
            by_keeper = [keeper.losses(edits) for keeper in self.keepers]
        return list(zip(*by_keeper, strict=True))

    def _faults(self, edits: Sequence[Edit], questions: QuestionSet) -> list[list[Excess]]:
        """In the replies that were judged."""
        if not isinstance(self.scorer, ReplyScorer):
            return [[] for _ in edits]
        writer = self.scorer.writer
        unsteered, *steered = (
            plain_faults(writer.session.codec, writer.replies(askings([edit], questions)))
            for edit in (BASELINE, *edits)
        )
        by_edit = zip(steered, idleness.excesses(writer, edits, questions), strict=True)
        return [[*excesses(unsteered, faults), *idle] for faults, idle in by_edit]
