"""Measure edits on one share of a task: what they show, and each check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from steerguard.core.edit import BASELINE, Edit
from steerguard.core.stats import Effect
from steerguard.evaluation.keeps import Keeper, Loss
from steerguard.evaluation.questions import QuestionSet
from steerguard.evaluation.replies import ReplyScorer
from steerguard.evaluation.scoring import SHOWS, Scorer, askings
from steerguard.evaluation.soundness import Excess, LongReader, excesses, plain_faults, sound_check
from steerguard.records.checks import Check, Generations, Shown
from steerguard.records.ranking import RankSettings
from steerguard.tasks.labels import labels_of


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

    def evaluate(self, edits: Sequence[Edit], questions: QuestionSet) -> list[Evaluation]:
        """From the judged replies alone."""
        showings = self.showings(edits, questions)
        return list(map(Evaluation, edits, showings, self._faults(edits, questions)))

    def with_losses(self, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
        edits = [evaluation.edit for evaluation in evaluations]
        with self.scorer.session.stage("Checking known answers"):
            by_keeper = [keeper.losses(edits) for keeper in self.keepers]
        by_edit = zip(evaluations, zip(*by_keeper, strict=True), strict=True)
        return [replace(evaluation, losses=losses) for evaluation, losses in by_edit]

    def showings(self, edits: Sequence[Edit], questions: QuestionSet) -> list[Showing]:
        (scores,) = self.scorer.scores((edits, questions))
        unsteered = scores.baseline[..., SHOWS]
        return [Showing(questions, unsteered, steered) for steered in scores.steered[..., SHOWS]]

    def with_long_replies(self, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
        readings = self.reader.read([evaluation.edit for evaluation in evaluations])
        completed = []
        for evaluation, (found, generations) in zip(evaluations, readings, strict=True):
            faults = [*evaluation.faults, *found]
            check = sound_check(faults)
            generations.fault = None if check.passed else check.detail
            completed.append(replace(evaluation, faults=faults, generations=generations))
        return completed

    def checks(self, evaluation: Evaluation) -> list[Check]:
        checks = [self._shows(evaluation.showing)]
        if self.by_answers:
            checks.append(self._no_push(evaluation.showing))
        if evaluation.faults:
            checks.append(sound_check(evaluation.faults))
        return checks + [loss.check(self.settings.tolerance) for loss in evaluation.losses]

    def _faults(self, edits: Sequence[Edit], questions: QuestionSet) -> list[list[Excess]]:
        """In the replies that were judged."""
        if not isinstance(self.scorer, ReplyScorer):
            return [[] for _ in edits]
        writer = self.scorer.writer
        unsteered, *steered = (
            plain_faults(writer.session.codec, writer.replies(askings([edit], questions)))
            for edit in (BASELINE, *edits)
        )
        return [excesses(unsteered, faults) for faults in steered]

    def _shows(self, showing: Showing) -> Check:
        gain = showing.gain
        detail = (
            f"the gain is {100 * gain.mean:.0f} points, and at 95% between {100 * gain.low:.0f} "
            f"and {100 * gain.high:.0f}"
        )
        least = self.settings.min_gain
        return Check(
            name="shows", passed=gain.low > least, figure=gain.low, limit=least, detail=detail
        )

    def _no_push(self, showing: Showing) -> Check:
        """Always giving one label can raise the share too, if the model was mostly wrong before.

        So the share must beat that, or else rise for every label.
        """
        questions = showing.questions
        blind = questions.sample.blind_share()
        least_share = questions.effect(showing.steered).low
        labels = np.array([labels_of(item)[0] for item in questions.sample.items])
        changes = showing.steered - showing.unsteered
        gains = [changes[labels == label].mean() for label in set(labels)]
        helps_all = len(gains) > 1 and min(gains) > self.settings.min_gain
        # Where every question has answers of its own, there is no label to push.
        has_labels = len(gains) <= len(labels) / 2
        passed = not has_labels or helps_all or least_share > blind
        detail = "the gain is not from favouring one label"
        if not passed:
            detail = (
                f"always giving one label would match {blind:.0%} of the time, and the vector does "
                "not clearly beat that"
            )
        return Check(name="labels", passed=passed, figure=least_share, limit=blind, detail=detail)
