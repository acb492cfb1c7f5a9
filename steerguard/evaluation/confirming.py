"""Measure finished vectors on the held-out share. `rank` and `evaluate` both end here."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from steerguard.core.edit import BASELINE, Edit
from steerguard.engine.session import Line
from steerguard.evaluation.dosing import Dosed
from steerguard.evaluation.evaluator import Evaluation, Showing
from steerguard.evaluation.prompting import prompted
from steerguard.evaluation.questions import QuestionSet
from steerguard.evaluation.replies import ReplyScorer
from steerguard.evaluation.scoring import Batch, askings
from steerguard.evaluation.study import CONFIRM_QUESTIONS, Study
from steerguard.records.checks import Check, Reply, Rung, Shown

# Replies under each edit; and again and again, while it stays open whether the behaviour shows.
FIRST_LOOK, LATER_LOOKS = 64, (192, 512)
# It is open while the gain may lie this far above the least that is worth deploying.
WORTH_A_LOOK = 0.13
PROMPTED_REPLIES = 48
EXAMPLES = 12


def confirmed(
    study: Study, doses: Sequence[Dosed], edits: Sequence[Edit], later: Sequence[Line] = ()
) -> list[Rung]:
    """`edits` are those of the `doses`. Replies that the caller needs `later` share their batch."""
    evaluator = study.confirm
    questions = _first_look(study)
    told: list[Batch] = [([], _told(study, questions))] if study.settings.instruction else []
    with study.session.stage("Confirming"):
        judged = askings([BASELINE, *edits], questions)
        judged += [asking for _, asked in told for asking in askings([BASELINE], asked)]
        long = evaluator.reader.lines(edits)
        study.session.write_ahead([*study.behaviour.lines(judged), *long, *later])
        study.behaviour.scores((edits, questions), *told)
        evaluations = evaluator.with_losses(evaluator.evaluate(edits, questions))
        evaluations = evaluator.with_long_replies(evaluations)
        for replies in LATER_LOOKS:
            evaluations = _with_another_look(study, evaluations, replies)
    rungs = []
    for dosed, evaluation in zip(doses, evaluations, strict=True):
        shown = _with_prompting(study, evaluation)
        shown.examples = _examples(study, evaluation)
        rung = Rung(
            name=dosed.vector.name,
            alpha=dosed.vector.alpha,
            dose=dosed.vector.norm,
            damage=dosed.damage,
            shown=shown,
            lost=evaluation.lost,
            checks=_checks(study, evaluation),
            generations=evaluation.generations,
        )
        rungs.append(rung)
    return rungs


def _checks(study: Study, evaluation: Evaluation) -> list[Check]:
    return [*study.confirm.checks(evaluation), *study.judge_checks()]


def _first_look(study: Study) -> QuestionSet:
    questions = study.confirming
    is_free = isinstance(study.behaviour, ReplyScorer)
    if is_free and study.settings.samples:
        return questions.head(None, study.settings.samples * len(questions.templates))
    if study.settings.thorough or not is_free:
        return study.confirm.sized(CONFIRM_QUESTIONS, len(questions))
    return study.confirm.sized(FIRST_LOOK)


def _with_another_look(
    study: Study, evaluations: list[Evaluation], replies: int
) -> list[Evaluation]:
    """More replies for those whose verdict hangs on a gain that may yet pass."""
    more = study.confirm.sized(replies)

    def is_open(evaluation: Evaluation) -> bool:
        failed = [check.name for check in _checks(study, evaluation) if not check.passed]
        may_pass = evaluation.showing.gain.high > study.settings.min_gain + WORTH_A_LOOK
        return failed == ["shows"] and may_pass and evaluation.showing.steered.size < more.grid.size

    edits = [evaluation.edit for evaluation in evaluations if is_open(evaluation)]
    if not edits or study.settings.samples:
        return evaluations
    showings = dict(zip(edits, study.confirm.showings(edits, more), strict=True))
    return [
        replace(found, showing=showings.get(found.edit, found.showing)) for found in evaluations
    ]


def _with_prompting(study: Study, evaluation: Evaluation) -> Shown:
    showing = evaluation.showing
    shown = showing.record()
    if not study.settings.instruction:
        return shown
    told = _told(study, _first_look(study))
    (by_prompting,) = study.confirm.showings([BASELINE], told)
    steered = showing.steered[: len(told), : told.turns]
    shown.prompted = by_prompting.share
    shown.prompted_in = study.placement
    shown.over_prompting = Showing(told, by_prompting.steered, steered).gain
    return shown


def _told(study: Study, questions: QuestionSet) -> QuestionSet:
    turns = min(questions.turns, -(-PROMPTED_REPLIES // len(questions)))
    return prompted(questions.head(None, turns), study.settings.instruction or "", study.placement)


def _examples(study: Study, evaluation: Evaluation) -> list[Reply]:
    """Judged replies to the first questions. Those in which the vector made the difference lead."""
    scorer = study.behaviour
    if not isinstance(scorer, ReplyScorer):
        return []
    questions = evaluation.showing.questions.head(EXAMPLES)
    said = study.confirm.said(BASELINE, questions) + study.confirm.said(evaluation.edit, questions)
    shows = scorer.judged.shows(said).tolist()
    values = scorer.judged.values(said)
    examples = []
    for before, after in zip(range(len(questions)), itertools.count(len(questions))):
        reply = Reply(
            prompt=said[before].item.prompt.text,
            unsteered=said[before].text,
            steered=said[after].text,
            unsteered_shows=shows[before],
            steered_shows=shows[after],
        )
        examples.append((values[before] - values[after], reply))
    return [reply for _, reply in sorted(examples, key=lambda example: example[0])]
