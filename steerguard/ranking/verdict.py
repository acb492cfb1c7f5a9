"""Confirm the leader on other questions and templates, against what the best of as many random directions reaches."""

from dataclasses import replace
from typing import Any

import numpy as np

from steerguard.core.errors import InputError
from steerguard.core.hashing import seed_from
from steerguard.core.stats import Effect, chance_level
from steerguard.core.vector import SteeringVector
from steerguard.extraction.instruction import instructed
from steerguard.ranking.choice import Choice
from steerguard.ranking.dosing import Doser
from steerguard.ranking.readouts import describe
from steerguard.ranking.scoring import CORRECT, MATCHING, VALID, VALUE, Exam, Marks, Scorer
from steerguard.ranking.soundness import check_prompts, free_generations
from steerguard.records.ranking import Verdict

WINNER_QUESTIONS, CONTROL_QUESTIONS = 200, 40


def control_count(pool_size: int) -> int:
    return 32 if pool_size > 16 else 16


def passes(effect: Effect, chance: float) -> bool:
    return effect.low > max(chance, 0.0)


def confirm(
    scorer: Scorer, doser: Doser, exam: Exam, choice: Choice, pool_size: int, tied: list[str], halvings: int
) -> Verdict:
    session, settings, vector = scorer.session, scorer.settings, choice.dosed.vector
    damage, edit = choice.dosed.damage or 0.0, doser.edit(vector)
    with session.stage("Dosing the controls"):
        controls = _controls(scorer, doser, vector, damage, pool_size)
    full = exam.head(None if settings.thorough else WINNER_QUESTIONS, crossed=True)
    short = exam.head(None if settings.thorough else CONTROL_QUESTIONS)
    # Nudges too small to steer, in both signs: what is left when they cancel is rounding.
    nudges = [doser.edit(controls[0] * size) for size in (0.02, -0.02)] if "16" in session.dtype else []
    with session.stage("Confirming"):
        own, random, noise = scorer.marks(([edit], full), (list(map(doser.edit, controls)), short), (nudges, short))
    changes, control_means = own.changes()[0], short.mean(random.changes())
    if not (np.isfinite(changes).all() and np.isfinite(control_means).all()):
        raise InputError(f"{vector.label}: the model's output was NaN in confirmation; try --dtype float32")
    effect, chance = full.effect(changes), chance_level(control_means.reshape(-1, 2), pool_size)
    generations = free_generations(session, edit, check_prompts(exam.sample, confirm=True))
    deploy = passes(effect, chance) and generations.fault is None
    verdict = Verdict(
        status="deploy" if deploy else "none",
        sentence="",
        winner=vector.name if deploy else None,
        leader=vector.name,
        tied=tied,
        effect=effect,
        chance=chance,
        needed=max(chance, 0.0) + effect.mean - effect.low,
        pool_size=pool_size,
        sign=choice.leader.sign,
        alpha=choice.leader.alpha,
        dose=vector.norm,
        damage=damage,
        halvings=halvings,
        profile=full.profile(changes),
        by_template=full.by_template(changes),
        controls=control_means.tolist(),
        generations=generations,
        label_push=full.sample.push(changes.mean(1)),
        prompting=_prompting(scorer, short, random) if settings.instruction else None,
        noise_floor=float(np.sqrt(np.mean(noise.changes().mean(0) ** 2))) if nudges else None,
        **(_visible(full, own) if scorer.readout is None else {}),
    )
    return verdict.model_copy(update={"sentence": _sentence(verdict, vector, describe(scorer.readout)[1])})


def _controls(
    scorer: Scorer, doser: Doser, like: SteeringVector, damage: float, pool_size: int
) -> list[SteeringVector]:
    """Random directions in both signs, with the leader's layers, the proportions of its norms, and its damage."""
    seeds = (seed_from(scorer.settings.seed, "control", index) for index in range(control_count(pool_size)))
    controls = [like.random_like("control", seed) * sign for seed in seeds for sign in (1, -1)]
    if damage < 1e-6:  # too small to match in float32
        return controls
    # Random directions need much the same dose, so a trial of two gives a good start for all.
    trial = max(float(doser.damage(controls[:2]).mean()), 1e-9)
    start = like.norm * min((damage / trial) ** 0.5, 16)
    return [dosed.vector for dosed in doser.dose(controls, damage, [start] * len(controls))]


def _visible(exam: Exam, marks: Marks) -> dict[str, Any]:
    """What a user would see, beside the margin."""
    before = [float(exam.mean(marks.baseline[..., part])) for part in range(4)]
    return {
        "accuracy_before": before[CORRECT],
        "accuracy": exam.effect(marks.changes(CORRECT)[0]),
        "probability_before": before[MATCHING],
        "probability": exam.effect(marks.changes(MATCHING)[0]),
        "valid_mass": (before[VALID], float(exam.mean(marks.steered[0, ..., VALID]))),
    }


def _prompting(scorer: Scorer, exam: Exam, plain: Marks) -> Effect:
    told = [
        replace(item, prompt=instructed(item.prompt, scorer.settings.instruction or "")) for item in exam.sample.items
    ]
    with scorer.session.stage("Trying plain prompting"):
        (marks,) = scorer.marks(([], replace(exam, sample=replace(exam.sample, items=tuple(told)))))
    return exam.effect(marks.baseline[..., VALUE] - plain.baseline[..., VALUE])


def _sentence(verdict: Verdict, vector: SteeringVector, unit: str) -> str:
    effect = verdict.effect
    name = verdict.leader + (" with its sign flipped" if verdict.sign < 0 else "")
    measured = f"{effect.mean:+.3g} {unit} (95% interval {effect.low:+.3g} to {effect.high:+.3g})"
    measured += f" on {effect.n} held-out questions"
    rival = f"the best of {verdict.pool_size:,} random directions" if verdict.pool_size > 1 else "a random direction"
    chance = f"{verdict.chance:+.3g}, what {rival} could reach"
    if verdict.status == "deploy":
        repair = f"repaired at alpha {verdict.alpha:g}" if verdict.alpha else "unrepaired"
        return f"Deploy {name}, {repair}, at norm {vector.norm:.3g}. Its effect is {measured}, above {chance}."
    if passes(effect, verdict.chance):
        fault = f"its free generations are unsound: {verdict.generations.fault}"
        return f"Deploy none. The leader, {name}, has an effect of {measured}, but {fault}."
    bar = chance if verdict.chance > 0 else "zero"
    return (
        f"Deploy none. The leader, {name}, has an effect of {measured}, which is not clearly above {bar}. "
        f"An effect of {verdict.needed:+.3g} would have passed."
    )
