"""Confirm the leader alone, on other questions and templates. `deploy` needs every check."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steerguard.core.errors import InputError
from steerguard.core.hashing import seed_from
from steerguard.core.stats import Effect, chance_level
from steerguard.evaluation.confirming import confirmed
from steerguard.evaluation.dosing import Dosed, Doser
from steerguard.evaluation.margin import MarginScorer
from steerguard.evaluation.prompting import prompted
from steerguard.evaluation.questions import QuestionSet
from steerguard.evaluation.scoring import MATCHING, SHOWS, VALID, VALUE, Scores, askings
from steerguard.evaluation.study import Study
from steerguard.ranking import wording
from steerguard.ranking.choice import LEAST_KL
from steerguard.records.checks import Rung
from steerguard.records.ranking import Verdict

# Random directions, each in both signs. They give a scale, and decide nothing.
CONTROLS, CONTROL_QUESTIONS, CONTROL_REPLIES = 3, 16, 4
# Up to this many held-out questions answer under every template, and more under one each.
MOST_CROSSED = 32


class Entry(NamedTuple):
    """The leader's place in its pool. `tied` names those that it is not clearly ahead of."""

    sign: int
    pool_size: int
    tied: list[str]


def confirm(study: Study, doser: Doser, leader: Dosed) -> Rung:
    """What decides the verdict."""
    if not math.isfinite(leader.damage or 0):
        raise _made_nan(leader)
    controls = [doser.edit(control.vector) for control in _controls(study, doser, leader)]
    for_scale = study.behaviour.lines(askings(controls, _asked_of_controls(study)))
    (found,) = confirmed(study, [leader], [doser.edit(leader.vector)], for_scale)
    return found


def verdict_of(
    study: Study, doser: Doser, leader: Dosed, found: Rung, frontier: Sequence[Rung], entry: Entry
) -> Verdict:
    """What was `found`, with the margin and the random directions that give it a scale."""
    vector = leader.vector
    edit = doser.edit(vector)
    controls = _controls(study, doser, leader)
    control_edits = [doser.edit(control.vector) for control in controls]

    held_out = study.held_out
    is_crossed = study.settings.thorough or len(held_out) <= MOST_CROSSED
    full = held_out.crossed(None) if is_crossed else held_out
    short = held_out.head(study.cap(CONTROL_QUESTIONS))
    # Nudges too small to steer, in both signs: what is left when they cancel is rounding.
    nudges = [doser.edit(controls[0].vector * size) for size in (0.02, -0.02)]
    nudges *= "16" in study.session.dtype
    with study.session.stage("Confirming"):
        of_leader, random, noise = study.racer.scores(
            ([edit], full), (control_edits, short), (nudges, short)
        )
    changes = of_leader.changes()[0]
    control_means = short.mean(random.changes())
    if not (np.isfinite(changes).all() and np.isfinite(control_means).all()):
        raise _made_nan(leader)

    assert found.generations, "confirmation reads long replies"
    with study.session.stage("Trying random directions"):
        showings = study.confirm.showings(control_edits, _asked_of_controls(study))
    found.shown.random = float(np.mean([showing.share for showing in showings]))
    advice = wording.advice(found, frontier, study.settings, study.judging)
    verdict = Verdict(
        status="none" if found.failed else "deploy",
        sentence=wording.sentence(found, entry.sign, study.brief.is_judged_by_choice),
        advice=advice,
        needs_candidates=any(wording.BUILD in line for line in advice),
        winner=None if found.failed else vector.name,
        leader=vector.name,
        shown=found.shown,
        checks=found.checks,
        tied=entry.tied,
        effect=full.effect(changes),
        chance=chance_level(control_means.reshape(-1, 2), pool_size=1),
        pool_size=entry.pool_size,
        sign=entry.sign,
        alpha=vector.alpha,
        dose=vector.norm,
        damage=leader.damage or 0.0,
        profile=full.profile(changes),
        by_template=full.by_template(changes),
        controls=control_means.tolist(),
        control_damages=[control.damage or 0.0 for control in controls],
        generations=found.generations,
        label_push=full.sample.push(changes.mean(1)),
        prompting=_prompting(study, short, random),
        noise_floor=float(np.sqrt(np.mean(noise.changes().mean(0) ** 2))) if nudges else None,
    )
    if isinstance(study.racer, MarginScorer):
        _add_what_lies_beside_the_margin(verdict, full, of_leader)
    if study.brief.is_judged_by_choice and verdict.valid_mass:
        _, when_steered = verdict.valid_mass
        verdict.advice += wording.about_a_forced_choice(when_steered)
    return verdict


def _made_nan(leader: Dosed) -> InputError:
    return InputError(
        f"{leader.vector.label}: the model's output was NaN in confirmation; try --dtype float32"
    )


def _controls(study: Study, doser: Doser, leader: Dosed) -> list[Dosed]:
    """They have the leader's layers, the proportions of its norms, and its damage."""
    seeds = (seed_from(study.settings.seed, "control", index) for index in range(CONTROLS))
    like = leader.vector
    controls = [like.random_like("control", seed) * sign for seed in seeds for sign in (1, -1)]
    with study.session.stage("Dosing the controls"):
        if not leader.damage or leader.damage < LEAST_KL:
            return doser.measured(controls)
        return doser.dose(controls, leader.damage, [like.norm] * len(controls))


def _asked_of_controls(study: Study) -> QuestionSet:
    if study.behaviour is study.racer:
        return study.held_out.head(study.cap(CONTROL_QUESTIONS))
    return study.confirming.head(CONTROL_REPLIES)


def _add_what_lies_beside_the_margin(
    verdict: Verdict, questions: QuestionSet, scores: Scores
) -> None:
    def before(part: int) -> float:
        return float(questions.mean(scores.baseline[..., part]))

    verdict.accuracy_before = before(SHOWS)
    verdict.accuracy = questions.effect(scores.changes(SHOWS)[0])
    verdict.probability_before = before(MATCHING)
    verdict.probability = questions.effect(scores.changes(MATCHING)[0])
    verdict.valid_mass = (before(VALID), float(questions.mean(scores.steered[0, ..., VALID])))


def _prompting(study: Study, questions: QuestionSet, plain: Scores) -> Effect | None:
    """The instruction's own effect, in the race's unit."""
    if not study.settings.instruction:
        return None
    told = prompted(questions, study.settings.instruction, study.placement)
    with study.session.stage("Trying prompting"):
        (scores,) = study.racer.scores(([], told))
    return questions.effect(scores.baseline[..., VALUE] - plain.baseline[..., VALUE])
