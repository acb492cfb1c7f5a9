"""A whole ranking, from checked input to its record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from steerguard.core.bank import CandidateBank
from steerguard.core.edit import Edit
from steerguard.core.errors import InputError, blaming
from steerguard.core.hashing import digest
from steerguard.core.positions import span
from steerguard.core.vector import SteeringVector
from steerguard.engine.session import Session, check_reached
from steerguard.extraction.instruction import instructed
from steerguard.extraction.questions import check_lengths, check_rivals, settle_wording
from steerguard.ranking import regret, soundness
from steerguard.ranking.choice import Choice, Chooser, halved
from steerguard.ranking.dosing import Doser
from steerguard.ranking.pool import Pool, check_bank
from steerguard.ranking.readouts import ExtractedAnswer, Readout, WordList, describe
from steerguard.ranking.scoring import Exam, Scorer
from steerguard.ranking.summary import Summary
from steerguard.ranking.verdict import confirm
from steerguard.records.base import Cell
from steerguard.records.ranking import Proxy, RankResult, RankSettings, StoredVector, TaskSummary, Variant, Verdict
from steerguard.subspace import Basis
from steerguard.tasks import Task
from steerguard.tasks.labels import Split
from steerguard.tasks.templates import split_templates

SELECT_QUESTIONS = 60
_HALVINGS = 2
_DOSES = (0.25, 0.5, 1.0, 1.5)


@dataclass(frozen=True)
class Ranking:
    """A finished ranking. `result` is what result.json holds."""

    result: RankResult

    @property
    def verdict(self) -> Verdict:
        return self.result.verdict

    @cached_property
    def best(self) -> SteeringVector:
        """The leader, with its sign, repair and strength folded in, whatever the verdict."""
        result, stored = self.result, self.result.vector
        return SteeringVector(
            stored.name,
            {layer: torch.tensor(values) for layer, values in stored.layers.items()},
            result.settings.positions,
            result.settings.window,
            stored.kind,
            stored.origin,
            result.model.name,
            stored.alpha,
            result.verdict.pool_size,
        )

    @property
    def winner(self) -> SteeringVector | None:
        return self.best if self.verdict.status == "deploy" else None


@dataclass(frozen=True)
class Ranked:
    """The record; the task as it was worded; and every candidate as a table, if the record can't list them all."""

    result: RankResult
    task: Task
    all_candidates: list[list[Cell]] | None


def check(session: Session, task: Task, pool: Pool, readout: Readout | None, settings: RankSettings) -> None:
    """Refuse whatever can be refused without running the model."""
    first_step = span(settings.positions, settings.window)[0]
    task = task.worded(settings.wording) if settings.wording not in (None, "best") else task
    if readout is None:
        check_rivals(task)
    elif isinstance(readout, ExtractedAnswer) and not all(item.answers for item in task.items):
        raise InputError(f"{task.name}: it has no answers to extract")
    elif first_step >= settings.new_tokens:
        raise InputError(f"the edit reaches no position: it starts at step {first_step}, after the reply's end")
    if settings.samples > 1 and not settings.temperature:
        raise InputError("several samples need a temperature above 0")
    split = _split(task, readout, settings)
    templates = [template for side in split_templates(settings.templates) for template in side]
    items = [
        replace(i, prompt=instructed(i.prompt, settings.instruction)) if settings.instruction else i for i in task.items
    ]
    check_lengths(session, task, items, templates, max(soundness.TOKENS, settings.new_tokens))
    if readout is None and first_step > 0:
        scorer, edit = (
            Scorer(session, task, None, settings),
            Edit.steering(pool.vector(0), settings.positions, settings.window),
        )
        with blaming(task.name):
            check_reached((edit, scorer.row(item, templates[0])) for item in split.select.items[:SELECT_QUESTIONS])


def choose(
    session: Session, task: Task, pool: Pool, readout: Readout | None, settings: RankSettings, basis: Basis | None
) -> tuple[Chooser, Choice, Scorer, Doser]:
    """The select half of a ranking, for a task whose wording is settled."""
    scorer = Scorer(session, task, readout, settings)
    doser = Doser(session, pool.layers, settings.positions, settings.window)
    chooser = Chooser(pool, scorer, doser, select_exam(task, readout, settings), basis)
    return chooser, chooser.choose(), scorer, doser


def dosed(
    session: Session, vectors: Sequence[SteeringVector], settings: RankSettings, tolerance: float
) -> list[SteeringVector]:
    bank = CandidateBank(vectors)
    check_bank(bank, session.shape)
    doser = Doser(session, bank.layers, settings.positions, settings.window)
    with session.stage("Dosing"):
        doses = doser.dose(vectors, settings.budget, None, tolerance)
    return [replace(own.vector, positions=settings.positions) for own in doses]


def rank(
    session: Session,
    task: Task,
    pool: Pool,
    readout: Readout | None,
    settings: RankSettings,
    basis_at: Callable[[Sequence[int]], Basis | None],
) -> Ranked:
    task = settle_wording(session, task, settings.wording)
    split = _split(task, readout, settings)
    select, held_out = _exams(split, settings)
    basis = basis_at(pool.layers)
    chooser, choice, scorer, doser = choose(session, task, pool, readout, settings, basis)

    halvings, prompts = 0, soundness.check_prompts(split.select, confirm=False)
    while settings.strength != "given" and halvings < _HALVINGS:
        if soundness.free_generations(session, doser.edit(choice.dosed.vector), prompts).fault is None:
            break
        choice, halvings = halved(choice, doser), halvings + 1

    index, vector = choice.leader.index, choice.dosed.vector
    tied = [pool.name(other) for other in choice.tied]
    tied += [pool.names[repeat.place] for repeat in pool.repeats if repeat.index in (index, *choice.tied)]
    verdict = confirm(scorer, doser, held_out, choice, pool.size_for(index), tied, halvings)

    proxies: list[Proxy] = []
    held = None
    if settings.regret and len(pool) > 1:
        order = sorted(range(len(pool)), key=lambda i: digest(settings.seed, pool.name(i)))
        sample = [
            own.vector for own in chooser.as_given(sorted(order[: None if settings.thorough else regret.CANDIDATES]))
        ]
        overlaps = [basis.overlap(own) for own in sample] if basis else None
        proxies, held = regret.regret_table(scorer, sample, overlaps, select, held_out)

    name, unit = describe(readout)
    summary = Summary(choice, basis)
    result = RankResult(
        model=session.stamp,
        model_type=session.config.model_type,
        dtype=session.dtype,
        settings=settings,
        readout=name,
        words=readout.words if isinstance(readout, WordList) else [],
        unit=unit,
        task=TaskSummary(
            name=task.name,
            digest=task.digest,
            rows=len(task.items),
            select=len(split.select),
            confirm=len(split.confirm),
            repeated=split.repeated,
            one_direction=split.one_direction,
            wording=task.wording,
            select_templates=list(select.templates),
            confirm_templates=list(held_out.templates),
        ),
        verdict=verdict,
        candidates=summary.candidates(),
        kinds=summary.kinds(),
        screen=summary.screening(),
        variants=summary.variants(),
        doses=_dose_curve(scorer, doser, select.head(regret.QUESTIONS), choice) if settings.regret else [],
        proxies=proxies,
        held_out=held,
        vector=StoredVector(
            name=vector.name,
            kind=vector.kind,
            origin=vector.origin,
            alpha=vector.alpha,
            layers={layer: vector[layer].tolist() for layer in vector.layers},
        ),
        notes=_notes(session, choice, split, basis, settings),
    )
    return Ranked(result, task, summary.whole_table())


def select_exam(task: Task, readout: Readout | None, settings: RankSettings) -> Exam:
    return _exams(_split(task, readout, settings), settings)[0]


def _split(task: Task, readout: Readout | None, settings: RankSettings) -> Split:
    return Split.of(task, settings.seed, balanced=readout is None or isinstance(readout, ExtractedAnswer))


def _exams(split: Split, settings: RankSettings) -> tuple[Exam, Exam]:
    select, held_out = split_templates(settings.templates)
    return Exam(split.select.head(None if settings.thorough else SELECT_QUESTIONS), select), Exam(
        split.confirm, held_out
    )


def _dose_curve(scorer: Scorer, doser: Doser, exam: Exam, choice: Choice) -> list[Variant]:
    with scorer.session.stage("Trying other doses"):
        doses = doser.measured([choice.dosed.vector * factor for factor in _DOSES])
        changes = scorer.changes([doser.edit(own.vector) for own in doses], exam)
    return [
        Variant(
            name=own.vector.name, alpha=choice.leader.alpha, dose=own.vector.norm, damage=kl, effect=exam.effect(row)
        )
        for own, row in zip(doses, changes, strict=True)
        if np.isfinite(kl := own.damage or 0.0) and np.isfinite(row).all()
    ]


def _notes(session: Session, choice: Choice, split: Split, basis: Basis | None, settings: RankSettings) -> list[str]:
    pool = choice.entrants.pool
    notes = []
    if choice.screen and choice.screen.reason:
        notes.append(f"The pool was screened by racing, which is slower and less sure: {choice.screen.reason}.")
    if split.repeated:
        notes.append(f"{split.repeated} rows repeat a question. Each question is scored once.")
    if split.one_direction:
        notes.append(f"{split.one_direction} questions were left out: their labels match in one direction only.")
    if basis and not settings.top and (empty := [layer for layer in pool.layers if basis.is_empty([layer])]):
        notes.append(f"No component is shared at layer {', '.join(map(str, empty))}, so nothing is repaired there.")
    if others := sorted({facts.model for facts in pool.bank.facts if facts.model} - {session.shape.name}):
        notes.append(f"Some candidates were made for {', '.join(others)}.")
    return notes
