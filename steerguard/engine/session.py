"""The engine's verbs, for one call: score, record, generate and gradient."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np
import safetensors.torch
import torch

from steerguard import __version__
from steerguard.core import limits
from steerguard.core.edit import Edit
from steerguard.core.errors import InputError
from steerguard.core.hashing import digest
from steerguard.core.plan import ExecutionPlan
from steerguard.core.stamp import Shape, Stamp
from steerguard.engine import work
from steerguard.engine.backend import DECODE_LINES, Backend, Runner
from steerguard.engine.jobs import states
from steerguard.engine.jobs.types import Favour, Objective, UnembeddingRequest
from steerguard.engine.requests import Cell, Decoding, IndexedCells, Lesson
from steerguard.engine.requests import Line as Line
from steerguard.engine.scheduling import Scheduler, cut
from steerguard.engine.text import Codec, Row, Tokens
from steerguard.storage.store import Store
from steerguard.subspace import Moments

Value = TypeVar("Value")
Progress = Callable[[str, int, int], None]
# For each edit, its gradient at each of its layers.
Gradients = dict[Edit, dict[int, torch.Tensor]]

# A backward pass costs about as much again as the forward one.
GRADIENT_COST = 2
# States of one group that are gathered before their moments are taken.
MOMENT_STATES = 2048
# Tokens in a lesson's forecast. The others count as one, and usually hold a few percent.
LIKELIEST = 64

_stage = ContextVar("stage", default="Running")


class GradientsUnavailable(Exception):
    """This model, or the server that runs it, takes no gradients. The message says why."""


@dataclass(frozen=True)
class Session:
    """With a `store`, finished work is kept there and never done again."""

    runner: Runner
    codec: Codec
    progress: Progress | None = None
    store: Store | None = None

    @classmethod
    def open(cls, backend: Backend, codec: Codec, progress: Progress | None = None) -> "Session":
        def waiting(status: str) -> None:
            if progress:
                progress(f"{_stage.get()}: {status}", 0, 1)

        return cls(backend.runner(waiting), codec, progress)

    def saving_to(self, store: Store) -> "Session":
        """Work for one store leaves no trace in another's, which may or may not have needed it."""
        return replace(self, runner=self.runner.afresh(), store=store)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Name the work inside, for `progress`."""
        outer = _stage.set(name)
        try:
            yield
        finally:
            _stage.reset(outer)

    def report(self, done: int, total: int) -> None:
        if self.progress:
            self.progress(_stage.get(), done, total)

    @property
    def shape(self) -> Shape:
        return self.runner.backend.shape

    @property
    def config(self) -> Any:
        """The transformers config of the text model."""
        return self.runner.backend.config

    @property
    def stamp(self) -> Stamp:
        return self.runner.identity.stamp

    @property
    def key(self) -> str:
        """Everything on the model's side that affects a result."""
        return digest(__version__, self.runner.identity.key)

    @property
    def dtype(self) -> str:
        return str(self.runner.dtype).removeprefix("torch.")

    @property
    def plan(self) -> ExecutionPlan:
        return self.runner.findings.plan

    def score(self, cells: Sequence[Cell]) -> list[np.ndarray]:
        """For each cell, the summed log-probability of each of its row's answers."""
        return self._scores(cells, "score")

    def contrasts(self, cells: Sequence[Cell]) -> list[np.ndarray]:
        """The same up to one constant for each cell. That is enough to compare its answers."""
        return self._scores(cells, "contrast")

    def divergence(self, cells: Sequence[Cell]) -> np.ndarray:
        """For each cell, KL(unedited ‖ edited) summed along its row's one answer."""
        return np.array([kl for (kl,) in self._scores(cells, "kl")])

    def gradient(self, cells: Sequence[Cell], weights: Sequence[Sequence[float]]) -> Gradients:
        """Of the cells' log-probabilities, summed with a weight for each answer of each cell.

        Weights of 1 and -1 make that a margin. It is taken with respect to the vector [d] that an
        edit adds at each of its layers. Raises `GradientsUnavailable`.
        """
        return _first_draw(self._gradients(cells, weights, "logprob"))

    def kl_gradient(self, cells: Sequence[Cell], weights: Sequence[float]) -> Gradients:
        """The same, of the weighted sum of the cells' `divergence`."""
        return _first_draw(self._gradients(cells, [[weight] for weight in weights], "kl"))

    def fisher_samples(self, cells: Sequence[Cell], draws: int, seed: int) -> Gradients:
        """Random gradients [draw, d]. Their mean outer product is the Hessian of the summed KL."""
        return self._gradients(cells, [[1.0]] * len(cells), "fisher", draws, seed)

    def teacher_gradient(
        self, edit: Edit, lessons: Sequence[Lesson], weights: Sequence[float]
    ) -> dict[int, torch.Tensor]:
        """Of the weighted sum of KL(teacher ‖ edited) along the lessons, whose rows must differ."""
        cells = [(edit, lesson.row) for lesson in lessons]
        by_answer = [[weight] for weight in weights]
        return _first_draw(self._gradients(cells, by_answer, "teacher", lessons=lessons))[edit]

    def record(
        self, rows: Sequence[Row], layers: Sequence[int], summary: bool = False
    ) -> list[torch.Tensor]:
        """Unedited states [layer, token, d] from step 0 along each row's one answer.

        `layers` are in rising order. A `summary` has two tokens: the last, and the answer's mean.
        """
        is_packed = all(self._scorer_for(row) == "packed" for row in rows)
        values = self._scheduler.values(work.Recording(layers, summary, is_packed), rows)
        return [safetensors.torch.load(value)["states"] for value in values]

    def generate(
        self, lines: Sequence[Line], tokens: int, temperature: float = 0.0
    ) -> list[Tokens]:
        """Each line's reply, with its stop token if it reached one."""
        limits.check("new tokens", tokens, limits.NEW_TOKENS)
        decoded = dict(self._decoded(lines, Decoding(tokens, temperature)))
        return [tuple(decoded[index]["reply"].tolist()) for index in range(len(lines))]

    def write_ahead(self, lines: Sequence[Line]) -> None:
        """Write replies of several manners in one batch, for `generate` to find in the store.

        Every step reads all the weights, so one batch is quicker than several. That is not so if it
        would be cut anyway, if short prompts must be padded to long ones, or if a line can't leave
        its batch early.
        """
        manners = {line.manner for line in lines if line.manner}
        if self.store is None or len(manners) < 2 or len(lines) > DECODE_LINES:
            return
        tokens = max(manner.tokens for manner in manners)
        lengths = [len(line.prompt) for line in lines]
        can_leave = self.plan.decoder != "generate" and self.plan.allows(max(lengths) + tokens)
        if can_leave and max(lengths) - min(lengths) <= tokens:
            dict(self._decoded(lines, Decoding(tokens)))

    def lessons(
        self,
        lines: Sequence[Line],
        tokens: int,
        temperature: float = 0.0,
        guidance: float = 0.0,
        favour: Favour | None = None,
    ) -> list[Lesson]:
        """Each line's reply, with its forecast. A lesson's prompt is the line's own.

        With a `guidance` of g, the logits are the line's own plus g times their lead over those
        after its `contrast`. A `favour` is added to them.
        """
        decoding = Decoding(
            tokens, temperature, guidance=guidance, likeliest=LIKELIEST, favour=favour
        )
        decoded = dict(self._decoded(lines, decoding))
        lessons = []
        for index, line in enumerate(lines):
            reply = tuple(decoded[index]["reply"].tolist())
            lessons.append(Lesson(Row(line.prompt, (reply,)), decoded[index]["forecast"]))
        return lessons

    def trace(
        self, lines: Sequence[Line], tokens: int, layers: Sequence[int]
    ) -> list[tuple[Tokens, torch.Tensor]]:
        """Each line's greedy reply, and the states [layer, step, d] that picked its tokens."""
        decoded = dict(self._decoded(lines, Decoding(tokens, layers=layers)))
        in_order = (decoded[index] for index in range(len(lines)))
        return [(tuple(line["reply"].tolist()), line["states"].float()) for line in in_order]

    def moments(
        self, lines: Sequence[Line], tokens: int, layers: Sequence[int], temperature: float = 0.0
    ) -> dict[tuple[str, int], Moments]:
        """The moments of the states of up to `tokens` generated tokens, by (group, layer)."""
        moments = {}
        for line in lines:
            moments.update({(line.group, n): Moments.empty(self.shape.width) for n in layers})
        pending: dict[str, list[torch.Tensor]] = {line.group: [] for line in lines}

        def take_in(group: str) -> None:
            for layer, seen in zip(layers, torch.cat(pending[group], dim=1), strict=True):
                if len(seen):
                    moments[group, layer] += Moments.of(seen)
            pending[group].clear()

        for index, decoded in self._decoded(lines, Decoding(tokens + 1, temperature, layers)):
            group = lines[index].group
            # Step 0 is the prompt's last token.
            pending[group].append(decoded["states"][:, 1:])
            if len(pending[group]) * tokens >= MOMENT_STATES:
                take_in(group)
        for group in filter(pending.get, pending):
            take_in(group)
        return moments

    def unembedding(self, tokens: Sequence[int]) -> torch.Tensor:
        """The directions [token, d] that raise each token's logit above the vocabulary's mean."""
        request = UnembeddingRequest(tokens=list(tokens), width=self.shape.width)
        return next(self.runner.run(states.unembedding, [request]))

    def remembered(self, key: tuple[object, ...], compute: Callable[[], Value]) -> Value:
        """A JSON value from long work on this side, kept in the store like the model's."""
        if self.store is None:
            return compute()
        name = digest(self.key, *key)
        if stored := self.store.get(name):
            return cast(Value, json.loads(stored))
        value = compute()
        self.store.put({name: json.dumps(value).encode()})
        return value

    @property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self.runner, self.store, self.report)

    def _scorer_for(self, row: Row) -> work.Scorer:
        return self.plan.scorer if self.plan.allows(row.length) else "sequences"

    def _scores(self, cells: Sequence[Cell], measure: work.Measure) -> list[np.ndarray]:
        scorers = {row: self._scorer_for(row) for _, row in cells}
        order = _sharing_order(cells)
        scores: dict[int, bytes] = {}
        for scorer in sorted(set(scorers.values())):
            chosen = [index for index in order if scorers[cells[index][1]] == scorer]
            scoring = work.Scoring(scorer, measure)
            values = self._scheduler.values(scoring, [cells[index] for index in chosen])
            scores.update(zip(chosen, values, strict=True))
        return [np.frombuffer(scores[index], np.float64) for index in range(len(cells))]

    def _gradients(
        self,
        cells: Sequence[Cell],
        weights: Sequence[Sequence[float]],
        objective: Objective,
        draws: int = 1,
        seed: int = 0,
        lessons: Sequence[Lesson] = (),
    ) -> Gradients:
        if not all(edit.is_vector for edit, _ in cells):
            raise ValueError("only an edit that adds one vector at each layer has a gradient")
        if refusal := self.runner.refusal_of_gradients():
            raise GradientsUnavailable(refusal)
        # A model's own cache is written in place, which autograd can't follow.
        all_pack = all(self._scorer_for(row) == "packed" for _, row in cells)
        scorer: work.Scorer = "packed" if all_pack else "sequences"
        order = _sharing_order(cells)
        costs = work.scoring_costs([cells[index] for index in order], scorer)
        units = [
            work.WeightedCells(
                cells=[cells[index] for index in run],
                weights=[weights[index] for index in run],
                lessons=[lessons[index] for index in run if lessons],
            )
            for run in cut(order, costs, self.runner.request_tokens // GRADIENT_COST)
        ]
        values = self._scheduler.values(work.Differentiating(scorer, objective, draws, seed), units)

        totals: Gradients = {}
        for unit, value in zip(units, values, strict=True):
            by_layer = safetensors.torch.load(value)
            for edit, index in IndexedCells(unit.cells).edits.items():
                for term in edit.terms:
                    total = totals.setdefault(edit, {})
                    part = by_layer[str(term.layer)][:, index]
                    total[term.layer] = part + total.get(term.layer, 0)
        return totals

    def _decoded(
        self, lines: Sequence[Line], decoding: Decoding
    ) -> Iterator[tuple[int, dict[str, torch.Tensor]]]:
        # Prompts of one length need no padding.
        order = sorted(range(len(lines)), key=lambda i: (len(lines[i].prompt), lines[i].prompt))
        prompts = [prompt for line in lines for prompt in (line.prompt, line.contrast)]
        longest = max(map(len, prompts), default=0) + decoding.tokens
        decoder = self.plan.decoder if self.plan.allows(longest) else "generate"
        generating = work.Generating(decoder, decoding)
        for place, value in self._scheduler.stream(generating, [lines[index] for index in order]):
            yield order[place], safetensors.torch.load(value)


def check_reached(cells: Iterable[Cell]) -> None:
    """Refuse an edit that starts after the last token that is read."""
    longest: dict[Edit, int] = {}
    for edit, row in cells:
        longest[edit] = max(longest.get(edit, 0), *map(len, row.answers))
    for edit, length in longest.items():
        if edit.first_step >= length:
            raise InputError(
                f"the edit reaches no position: it starts at step {edit.first_step}, so it can "
                f"move only an answer's token {edit.first_step + 1} and later, and the longest "
                f"answer has {length}"
            )


def _sharing_order(cells: Sequence[Cell]) -> list[int]:
    """Cells that share tokens go together: a row's edits, or the rows of an edit of the prompt."""
    row_places = {row: place for place, row in enumerate(sorted({row for _, row in cells}))}
    edit_places: dict[Edit, int] = {}
    keys = []
    for edit, row in cells:
        edit_place = edit_places.setdefault(edit, len(edit_places)) if edit.edits_prompt else -1
        keys.append((edit_place, row_places[row]))
    return sorted(range(len(cells)), key=keys.__getitem__)


def _first_draw(gradients: Gradients) -> Gradients:
    return {
        edit: {layer: draws[0] for layer, draws in by_layer.items()}
        for edit, by_layer in gradients.items()
    }
