"""A whole ranking, from checked input to its record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from steerguard.candidates.tuning.sources import from_vector
from steerguard.candidates.tuning.tuner import NoLessons, Tuner
from steerguard.core.bank import CandidateBank
from steerguard.core.edit import Edit
from steerguard.core.errors import blaming
from steerguard.core.hashing import digest
from steerguard.core.positions import span
from steerguard.core.vector import SteeringVector
from steerguard.engine.session import GradientsUnavailable, Session, check_reached
from steerguard.evaluation.brief import Brief
from steerguard.evaluation.dosing import Dosed, Doser
from steerguard.evaluation.rows import row_of
from steerguard.evaluation.study import SELECT_QUESTIONS, Study
from steerguard.ranking import regret
from steerguard.ranking.choice import Choice, Chooser, Standing
from steerguard.ranking.finals import Finals
from steerguard.ranking.ladder import Arm
from steerguard.ranking.pool import Pool, check_bank
from steerguard.ranking.recording import study_fields
from steerguard.ranking.stand_in import stand_in_for
from steerguard.ranking.summary import Summary
from steerguard.ranking.taste import taste
from steerguard.ranking.verdict import Entry, confirm, verdict_of
from steerguard.records.base import Cell
from steerguard.records.checks import Rung
from steerguard.records.ranking import HeldOut, Proxy, RankResult, StoredVector
from steerguard.records.stored import Questions
from steerguard.subspace import Basis

# Tuned vectors of a pool that go straight to the finals.
MOST_TUNED = 2


@dataclass(frozen=True)
class Ranked:
    """`all_candidates` is a table of every candidate, if the record can't list them all."""

    result: RankResult
    questions: Questions
    all_candidates: list[list[Cell]] | None


def check(session: Session, brief: Brief, vector: SteeringVector) -> None:
    """Refuse whatever can be refused without running the model. `vector` is any candidate."""
    brief.check(session)
    settings = brief.settings
    if span(settings.positions, settings.window)[0] > 0 and brief.is_judged_by_choice:
        task = brief.task
        task = task.worded(settings.wording) if settings.wording not in (None, "best") else task
        edit = Edit.steering(vector, settings.positions, settings.window)
        items = task.share(confirm=False)[:SELECT_QUESTIONS]
        with blaming(task.name):
            check_reached([(edit, row_of(session, task, item)) for item in items])


def dosed(
    session: Session, vectors: Sequence[SteeringVector], budget: float, tolerance: float
) -> list[SteeringVector]:
    """Each at its own positions and window."""
    bank = CandidateBank(vectors)
    check_bank(bank, session.shape)
    doses: dict[SteeringVector, SteeringVector] = {}
    for place in dict.fromkeys((vector.positions, vector.window) for vector in vectors):
        alike = [vector for vector in vectors if (vector.positions, vector.window) == place]
        doser = Doser(session, bank.layers, *place)
        with session.stage("Dosing"):
            found = doser.dose(alike, budget, None, tolerance)
        doses.update(zip(alike, (dose.vector for dose in found), strict=True))
    return [doses[vector] for vector in vectors]


def rank(
    session: Session, brief: Brief, pool: Pool, basis_at: Callable[[Sequence[int]], Basis | None]
) -> Ranked:
    study = Study(session, brief)
    settings = brief.settings
    # First, so that a judge that can't be had is known before the long work.
    judging = study.judging
    basis = basis_at(pool.layers_to_repair)
    doser = Doser(session, pool.layers, settings.positions, settings.window)
    chooser = Chooser(pool, study, doser, basis)
    choice = chooser.choose()
    notes = _notes(study, choice, basis)

    contenders = choice.ranked if settings.thorough else choice.contenders()
    # The margin knows nothing of what tuning gains, so it may not drop a tuned vector.
    invited = list(map(choice.entrants.as_given, pool.tuned()[:MOST_TUNED]))
    invited += choice.screen.best_of_kinds if choice.screen else []
    tasted = taste(study, doser, choice.to_taste(), contenders)
    invited += [tasted.find.entrant] if tasted.find else []
    choice, guests = chooser.with_finalists(choice, list(dict.fromkeys(invited)))
    contenders += [guest for guest in guests if guest not in contenders]
    finals = Finals(study, doser)
    finals.run(contenders, choice.ranked)
    if source := finals.to_tune():
        try:
            tuned = from_vector(Tuner.of(study, doser), source)
        except (GradientsUnavailable, NoLessons) as refusal:
            notes.append(f"{source.name} was not tuned: {refusal}.")
        else:
            choice, guests = chooser.with_finalists(choice, [chooser.admit(tuned)])
            finals.join(guests)

    arm = finals.leader()
    leader, found = _confirmed(study, doser, finals, arm)
    if stand_in := stand_in_for(arm, found, finals.board, study.confirm):
        other, second = _confirmed(study, doser, finals, stand_in)
        notes.append(_of_the_stand_in(found, second))
        # If both fail, the near miss tells the user more.
        if not second.failed:
            arm, leader, found = stand_in, other, second
    frontier = finals.frontier(arm)
    entry = _entry(choice, arm.standing)
    verdict = verdict_of(study, doser, leader, found, frontier, entry)

    proxies, held_out = _regret(study, chooser, pool, basis)
    summary = Summary(choice, arm.standing, basis)
    fields = study_fields(study, judging)
    fields["notes"] += notes
    result = RankResult(
        **fields,
        model_type=session.config.model_type,
        unit=study.racer.unit,
        verdict=verdict,
        frontier=frontier,
        candidates=summary.candidates(),
        kinds=summary.kinds(),
        screen=summary.screening(),
        variants=summary.variants(),
        margin_correlation=tasted.correlation,
        proxies=proxies,
        held_out=held_out,
        vector=StoredVector.of(leader.vector),
    )
    questions = Questions(task=study.task, checks=list(study.checked_tasks))
    return Ranked(result, questions, summary.whole_table())


def _confirmed(study: Study, doser: Doser, finals: Finals, arm: Arm) -> tuple[Dosed, Rung]:
    (leader,) = finals.measured([arm])
    return leader, confirm(study, doser, leader)


def _of_the_stand_in(first: Rung, second: Rung) -> str:
    if second.failed:
        return (
            f"The next best, {second.name} at norm {second.dose:.3g}, was also tried on held-out "
            f"questions, and failed: {', '.join(second.failed)}."
        )
    return (
        f"{first.name} led at norm {first.dose:.3g}, and failed on held-out questions: "
        f"{', '.join(first.failed)}. The verdict is about the next best."
    )


def _entry(choice: Choice, leader: Standing) -> Entry:
    pool = choice.entrants.pool
    tied = choice.tied_with(leader)
    names = [pool.name(other) for other in tied]
    names += [
        pool.names[repeat.place] for repeat in pool.repeats if repeat.index in (leader.index, *tied)
    ]
    return Entry(leader.sign, pool.size_for(leader.index), names)


def _regret(
    study: Study, chooser: Chooser, pool: Pool, basis: Basis | None
) -> tuple[list[Proxy], HeldOut | None]:
    if not study.settings.regret or len(pool) == 1:
        return [], None
    order = sorted(
        range(len(pool)), key=lambda index: digest(study.settings.seed, pool.name(index))
    )
    sample = [
        dose.vector for dose in chooser.as_given(sorted(order[: study.cap(regret.CANDIDATES)]))
    ]
    is_covered = basis and all(map(basis.covers, sample))
    overlaps = list(map(basis.overlap, sample)) if basis and is_covered else None
    return regret.regret_table(study, sample, overlaps)


def _notes(study: Study, choice: Choice, basis: Basis | None) -> list[str]:
    pool = choice.entrants.pool
    notes = []
    if choice.screen and choice.screen.reason:
        notes.append(
            "The pool was screened by racing, which is slower and less sure: "
            f"{choice.screen.reason}."
        )
    empty = [str(layer) for layer in pool.layers_to_repair if basis and basis.is_empty([layer])]
    if empty and not study.settings.top:
        notes.append(
            f"No component is shared at layer {', '.join(empty)}, so nothing is repaired there."
        )
    models = {facts.model for facts in pool.bank.facts if facts.model}
    if others := sorted(models - {study.session.shape.name}):
        notes.append(f"Some candidates were made for {', '.join(others)}.")
    return notes
