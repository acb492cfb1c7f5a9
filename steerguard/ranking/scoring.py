"""Put edits to an exam, and turn the marks into effects against no steering."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from steerguard.core.edit import BASELINE, Edit
from steerguard.core.stats import Effect, mean_effect
from steerguard.engine.session import Line, Session
from steerguard.engine.text import Row
from steerguard.extraction.questions import prompt_of, row_of
from steerguard.ranking.readouts import Readout, value_of
from steerguard.records.ranking import Profile, RankSettings
from steerguard.tasks import Item, Task
from steerguard.tasks.labels import Sample

# A mark's parts: the margin or the readout; whether the matching answer wins; its probability; that of all answers.
VALUE, CORRECT, MATCHING, VALID = range(4)


@dataclass(frozen=True)
class Exam:
    """Questions under every template if `crossed`, else each under one, in rotation."""

    sample: Sample
    templates: tuple[str, ...]
    crossed: bool = False

    @cached_property
    def grid(self) -> np.ndarray:
        """The template of each [question, turn]. Neighbours share one, so that both directions of a label do."""
        if self.crossed:
            return np.tile(np.arange(len(self.templates)), (len(self.sample), 1))
        return (np.arange(len(self.sample)) // 2 % len(self.templates))[:, None]

    @cached_property
    def weights(self) -> np.ndarray:
        return self.sample.weights()

    def head(self, count: int | None, crossed: bool = False) -> "Exam":
        return replace(self, sample=self.sample.head(count), crossed=crossed)

    def mean(self, changes: np.ndarray) -> np.ndarray:
        """Of `changes` [..., question, turn]."""
        return changes.mean(-1) @ self.weights

    def effect(self, changes: np.ndarray) -> Effect:
        return mean_effect(changes.mean(-1), self.weights, self.sample.strata)

    def by_template(self, changes: np.ndarray) -> dict[str, Effect]:
        effects = {}
        for index, template in enumerate(self.templates):
            own = self.grid == index
            if own.any():
                effects[template] = mean_effect(
                    (changes * own).sum(1), self.sample.weights(own.any(1)), self.sample.strata
                )
        return effects

    def profile(self, changes: np.ndarray) -> Profile:
        means = [effect.mean for effect in self.by_template(changes).values()]
        wrong_way = float(self.mean(changes < 0))
        return Profile(effect=self.effect(changes), spread=float(np.std(means)), worst=min(means), wrong_way=wrong_way)


@dataclass(frozen=True)
class Marks:
    """`steered` is [edit, question, turn, part], and `baseline` the same without the first axis."""

    steered: np.ndarray
    baseline: np.ndarray

    def changes(self, part: int = VALUE) -> np.ndarray:
        return self.steered[..., part] - self.baseline[..., part]


class Scorer:
    def __init__(self, session: Session, task: Task, readout: Readout | None, settings: RankSettings) -> None:
        self.session, self.task, self.readout, self.settings = session, task, readout, settings
        self._rows: dict[tuple[Item, str], Row] = {}

    def row(self, item: Item, template: str) -> Row:
        if (item, template) not in self._rows:
            self._rows[item, template] = row_of(self.session, self.task, item, template)
        return self._rows[item, template]

    def changes(self, edits: Sequence[Edit], exam: Exam) -> np.ndarray:
        return self.marks((edits, exam))[0].changes()

    def marks(self, *sittings: tuple[Sequence[Edit], Exam]) -> list[Marks]:
        """Several sittings go in one call, so that they share their prompts and their baseline."""
        cells = [
            (edit, item, exam.templates[template])
            for edits, exam in sittings
            for edit in (BASELINE, *edits)
            for item, turns in zip(exam.sample.items, exam.grid, strict=True)
            for template in turns
        ]
        flat = self._by_margin(cells) if self.readout is None else self._by_replies(cells, self.readout)
        marks, at = [], 0
        for edits, exam in sittings:
            size = (len(edits) + 1) * exam.grid.size
            own = flat[at : at + size].reshape(len(edits) + 1, *exam.grid.shape, 4)
            marks.append(Marks(own[1:], own[0]))
            at += size
        return marks

    def margin_gradient(self, edit: Edit, exam: Exam) -> dict[int, torch.Tensor]:
        """Of the exam's mean margin, with respect to the vector that `edit` adds at each layer."""
        cells = []
        shares = []
        for item, turns, weight in zip(exam.sample.items, exam.grid, exam.weights, strict=True):
            cells += [(edit, self.row(item, exam.templates[template])) for template in turns]
            shares += [weight / len(turns)] * len(turns)
        contested = [cell for cell in cells if len(cell[1].answers) > 2]
        scores = dict(zip(contested, self.session.score(contested), strict=True))
        weights = []
        for cell, share in zip(cells, shares, strict=True):
            best_rival = 1 + int(scores[cell][1:].argmax()) if cell in scores else 1
            by_answer = np.zeros(len(cell[1].answers))
            by_answer[[0, best_rival]] = share, -share
            weights.append(by_answer.tolist())
        return self.session.gradient(cells, weights)[edit]

    def _by_margin(self, cells: list[tuple[Edit, Item, str]]) -> np.ndarray:
        scores = self.session.score([(edit, self.row(item, template)) for edit, item, template in cells])
        logp = np.full((len(scores), max(map(len, scores))), -np.inf)
        for index, own in enumerate(scores):
            logp[index, : len(own)] = own
        margin = logp[:, 0] - logp[:, 1:].max(1)
        return np.stack([margin, margin > 0, np.exp(logp[:, 0]), np.exp(logp).sum(1)], axis=1)

    def _by_replies(self, cells: list[tuple[Edit, Item, str]], readout: Readout) -> np.ndarray:
        settings, session = self.settings, self.session
        probes = {(item, template) for _, item, template in cells}
        prompts = {(i, t): prompt_of(session, self.task, i, settings.new_tokens, t) for i, t in probes}
        seeds = range(settings.seed, settings.seed + settings.samples) if settings.temperature else [0]
        lines = [Line(edit, prompts[item, template], seed) for edit, item, template in cells for seed in seeds]
        replies = iter(session.generate(lines, settings.new_tokens, settings.temperature))
        marks = np.full((len(cells), 4), np.nan)
        for index, (_, item, _) in enumerate(cells):
            texts = [session.codec.text(next(replies)) for _ in seeds]
            marks[index, VALUE] = np.mean([value_of(readout, item, self.task.form, text) for text in texts])
        return marks
