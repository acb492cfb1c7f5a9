"""A task, ready to measure edits on: its judge, its scorers, and an evaluator for each share."""

from dataclasses import replace
from functools import cached_property

from steerguard.core.edit import BASELINE
from steerguard.engine.session import Session
from steerguard.evaluation import keeps
from steerguard.evaluation.brief import Brief
from steerguard.evaluation.evaluator import Evaluator
from steerguard.evaluation.judges.base import Judged, Said
from steerguard.evaluation.judges.fitted import FittedJudge
from steerguard.evaluation.judges.pairs import Pairs
from steerguard.evaluation.judges.rules import ExtractedAnswer
from steerguard.evaluation.margin import MarginScorer
from steerguard.evaluation.prompting import better_placement, prompted
from steerguard.evaluation.questions import QuestionSet
from steerguard.evaluation.replies import ReplyScorer, Writer
from steerguard.evaluation.rows import settle_wording
from steerguard.evaluation.scoring import Scorer, askings
from steerguard.evaluation.soundness import LengthWanted, LongReader
from steerguard.records.checks import Check, Judging, Placement
from steerguard.tasks.embedded import Share, open_prompts
from steerguard.tasks.templates import split_templates

SELECT_QUESTIONS, CONFIRM_QUESTIONS = 60, 200
# Unsteered select replies, which show a judge what is usual.
USUAL_REPLIES = 20
PLACEMENT_REPLIES = 12
# The low end of a judge's accuracy on held-out pairs must be above this.
LEAST_ACCURACY = 0.55
# A judge agrees with the pairs if it prefers the chosen reply in this share more than the other.
AGREEMENT = 0.25


class Study:
    """Each part is made on first need. Only `confirm` and the judge's test read held-out rows."""

    def __init__(self, session: Session, brief: Brief) -> None:
        self.session = session
        self.settings = brief.settings
        self.task = settle_wording(session, brief.task, self.settings.wording)
        self.checked_tasks = tuple(settle_wording(session, task) for task in brief.checks)
        self.brief = brief if self.task is brief.task else replace(brief, task=self.task)
        self.split = self.brief.split

        select_templates, confirm_templates = split_templates(self.settings.templates)
        selecting = self.split.select.head(self.cap(SELECT_QUESTIONS))
        self.selecting = QuestionSet(selecting, select_templates)
        confirming = self.split.confirm.head(self.cap(CONFIRM_QUESTIONS))
        self.confirming = QuestionSet(confirming, confirm_templates)
        tokens = self.brief.reply_tokens(session)
        self._writer = Writer(
            session, self.task, tokens, self.settings.temperature, self.settings.seed
        )

    def cap(self, count: int) -> int | None:
        return None if self.settings.thorough else count

    @cached_property
    def behaviour(self) -> Scorer:
        """Says where the behaviour shows."""
        if self.brief.is_judged_by_choice:
            return self._margin
        return ReplyScorer(self._writer, self.judged)

    @cached_property
    def racer(self) -> Scorer:
        """The margin, unless the task has no pairs, or the user's judge is about something else."""
        judge = self.brief.judge
        if not self.brief.has_pairs:
            return self.behaviour
        if judge is None or isinstance(judge, ExtractedAnswer):
            return self._margin
        agrees = Pairs.of(self.selecting.sample.items).preference(self.judged) >= AGREEMENT
        return self._margin if agrees else self.behaviour

    @cached_property
    def held_out(self) -> QuestionSet:
        """For the `racer`. A pair of replies that is used again is no new evidence for a margin."""
        fresh = self.split.with_new_replies() if isinstance(self.racer, MarginScorer) else None
        if fresh is None:
            return self.confirming
        return replace(self.confirming, sample=fresh.head(self.cap(CONFIRM_QUESTIONS)))

    @cached_property
    def select(self) -> Evaluator:
        return self._evaluator("select", self.selecting)

    @cached_property
    def confirm(self) -> Evaluator:
        return self._evaluator("confirm", self.confirming)

    @cached_property
    def placement(self) -> Placement:
        """Where the instruction works better."""
        questions = self.selecting.head(PLACEMENT_REPLIES)
        return better_placement(self.behaviour, questions, self.settings.instruction or "")

    @cached_property
    def judging(self) -> Judging:
        if self.brief.is_judged_by_choice:
            return Judging(name="the likeliest answer")
        judge = self.judged.judge
        is_fitted = isinstance(judge, FittedJudge)
        has_test = is_fitted or (self.brief.has_pairs and not isinstance(judge, ExtractedAnswer))
        accuracy = None
        if has_test:
            with self.session.stage("Testing the judge"):
                accuracy = self._pairs(self.held_out.head(SELECT_QUESTIONS)).accuracy(self.judged)
        tokens = self._writer.tokens
        return Judging(name=judge.name, is_fitted=is_fitted, tokens=tokens, accuracy=accuracy)

    def judge_checks(self) -> list[Check]:
        accuracy = self.judging.accuracy
        if accuracy is None or self.judged.judge.is_rule:
            return []
        detail = (
            f"the judge is right on {accuracy.mean:.0%} of held-out examples, and at 95% on at "
            f"least {accuracy.low:.0%}"
        )
        passed = accuracy.low > LEAST_ACCURACY
        return [
            Check(
                name="judge",
                asks="Can the judge tell the behaviour?",
                needs=f"surely over {LEAST_ACCURACY:.0%}",
                passed=passed,
                figure=accuracy.low,
                limit=LEAST_ACCURACY,
                detail=detail,
            )
        ]

    @cached_property
    def _margin(self) -> MarginScorer:
        are_replies = self.task.form == "choice" and not self.split.is_choice
        return MarginScorer(self.session, self.task, whole_replies=are_replies)

    @cached_property
    def _usual_replies(self) -> list[Said]:
        with self.session.stage("Writing unsteered replies"):
            return self._writer.said(askings([BASELINE], self.selecting.head(USUAL_REPLIES)))

    @cached_property
    def judged(self) -> Judged:
        judge = self.brief.judge
        has_right_answers = self.task.form in ("open", "code")
        if isinstance(judge, ExtractedAnswer) or (judge is None and has_right_answers):
            judge = ExtractedAnswer(self.task.form)
        if judge is None:
            examples = QuestionSet(self.split.select, self.selecting.templates)
            count = CONFIRM_QUESTIONS if self.brief.has_pairs else SELECT_QUESTIONS
            judge = FittedJudge(self._pairs(examples.head(count)), self._usual_replies)
        return Judged(judge, self.session, self._usual_replies)

    def _pairs(self, questions: QuestionSet) -> Pairs:
        """The task's own, or else prompted replies against plain ones."""
        if self.brief.has_pairs:
            return Pairs.of(questions.sample.items)
        told = prompted(questions, self.settings.instruction or "", "user's turn")
        with self.session.stage("Writing example replies"):
            said = self._writer.said([*askings([BASELINE], told), *askings([BASELINE], questions)])
        return Pairs(said[: len(questions)], said[len(questions) :])

    @cached_property
    def _length_wanted(self) -> LengthWanted:
        """By the pairs' own lengths, or by what the judge makes of cut and of doubled replies."""
        if self.brief.is_judged_by_choice:
            return LengthWanted(shorter=True)
        pairs = Pairs.of(self.selecting.sample.items if self.brief.has_pairs else ())
        usual = self._usual_replies
        cut = [Said(item, text[: len(text) // 8]) for item, text in usual]
        doubled = [Said(item, f"{text} {text}") for item, text in usual]
        before, when_cut, when_doubled = (
            self.judged.shows(s).mean() for s in (usual, cut, doubled)
        )
        wants_answers = isinstance(self.judged.judge, ExtractedAnswer)
        return LengthWanted(
            shorter=wants_answers or pairs.are_shorter or when_cut > before + 0.5,
            longer=pairs.are_longer or when_doubled > before + 0.5,
        )

    def _evaluator(self, share: Share, questions: QuestionSet) -> Evaluator:
        is_confirm = share == "confirm"
        most = self.cap(CONFIRM_QUESTIONS if is_confirm else SELECT_QUESTIONS)
        keepers = [keeps.embedded_keeper(self.session, share)]
        for task in self.checked_tasks:
            keepers.append(keeps.task_keeper(self.session, task, share, most))

        sources = (questions.sample.items, open_prompts(share))
        long_writer = Writer(self.session, self.task, self.brief.long_tokens(self.session))
        reader = LongReader(long_writer, sources, self._length_wanted)

        by_answers = self.brief.is_judged_by_choice or (
            self.split.is_choice and isinstance(self.brief.judge, ExtractedAnswer)
        )
        return Evaluator(self.behaviour, questions, keepers, reader, self.settings, by_answers)
