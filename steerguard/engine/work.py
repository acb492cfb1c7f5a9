"""Each verb's work, as units that can be keyed, cut into requests and stored."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import numpy as np
import safetensors.torch
import torch

from steerguard.core.hashing import digest
from steerguard.engine.backend import DECODE_LINES, Job, Outcome, Request, Runner
from steerguard.engine.caching import branching, stepping
from steerguard.engine.jobs import decode, gradient, packed, score, sequences, states, types
from steerguard.engine.requests import (
    Cell,
    Decoding,
    IndexedCells,
    Lesson,
    Line,
    generate_request,
    token_row,
)
from steerguard.engine.text import Row

Unit = TypeVar("Unit")
Scorer = Literal["packed", "branched", "sequences"]
Measure = Literal["score", "contrast", "kl"]

SCORERS: dict[Scorer, Callable[..., None]] = {
    "packed": packed.score,
    "branched": branching.score,
    "sequences": sequences.score,
}
MEASURES = {"score": score.log_probs, "contrast": score.contrasts, "kl": score.divergences}
DECODERS = {
    "tree": stepping.generate_from_tree,
    "cache": stepping.generate_from_cache,
    "generate": decode.generate,
}
# A request reads its prompts afresh, so it may be this many times as long as its longest.
PROMPT_READS = 4


class Work(ABC, Generic[Unit, Request, Outcome]):
    """How one verb's units become requests for its `job`, and outcomes become bytes to store."""

    job: Job[Request, Outcome]

    @abstractmethod
    def key(self, unit: Unit) -> str:
        """Everything about the unit that affects its value."""

    @abstractmethod
    def costs(self, units: Sequence[Unit]) -> list[int]:
        """In tokens, when they are sent in this order."""

    @abstractmethod
    def request(self, units: Sequence[Unit]) -> Request: ...

    @abstractmethod
    def values(self, units: Sequence[Unit], outcome: Outcome) -> list[bytes]: ...

    def request_cost(self, runner: Runner, units: Sequence[Unit]) -> int:
        """What one request may cost."""
        return runner.request_tokens


class Scoring(Work[Cell, types.ScoreRequest, dict[types.Cell, list[float]]]):
    """A cell's value is its float64 scores."""

    def __init__(self, scorer: Scorer, measure: Measure) -> None:
        self.job = MEASURES[measure]
        self._scorer = scorer
        self._measure = measure
        self._row_key = functools.cache(digest)

    def key(self, unit: Cell) -> str:
        edit, row = unit
        return f"{self._measure} {edit.digest} {self._row_key(row)}"

    def costs(self, units: Sequence[Cell]) -> list[int]:
        return scoring_costs(units, self._scorer)

    def request_cost(self, runner: Runner, units: Sequence[Cell]) -> int:
        return max(runner.request_tokens, PROMPT_READS * max(len(row.prompt) for _, row in units))

    def request(self, units: Sequence[Cell]) -> types.ScoreRequest:
        return IndexedCells(units).request(SCORERS[self._scorer], self._measure == "kl")

    def values(self, units: Sequence[Cell], outcome: dict[types.Cell, list[float]]) -> list[bytes]:
        return [np.array(outcome[cell]).tobytes() for cell in IndexedCells(units).indices]


@dataclass(frozen=True)
class WeightedCells:
    """Cells whose gradients are summed for each edit. `weights` has one for each answer of each."""

    cells: Sequence[Cell]
    weights: Sequence[Sequence[float]]
    lessons: Sequence[Lesson] = ()


class Differentiating(Work[WeightedCells, types.GradientRequest, dict[int, torch.Tensor]]):
    """A unit is a whole request. Its value is [draw, edit, d] by layer."""

    def __init__(self, scorer: Scorer, objective: types.Objective, draws: int, seed: int) -> None:
        self.job = gradient.gradient
        self._scorer = scorer
        self._objective = objective
        self._draws = draws
        self._seed = seed

    def key(self, unit: WeightedCells) -> str:
        indexed = IndexedCells(unit.cells)
        edits = [edit.digest for edit in indexed.edits]
        contents = (edits, list(indexed.rows), indexed.indices, list(map(list, unit.weights)))
        lessons = [lesson.digest for lesson in unit.lessons]
        return digest("gradient", self._objective, self._draws, self._seed, contents, *lessons)

    def costs(self, units: Sequence[WeightedCells]) -> list[int]:
        return [1] * len(units)

    def request_cost(self, runner: Runner, units: Sequence[WeightedCells]) -> int:
        return 1

    def request(self, units: Sequence[WeightedCells]) -> types.GradientRequest:
        (unit,) = units
        indexed = IndexedCells(unit.cells)
        weights: dict[types.Cell, list[float]] = {}
        for cell, by_answer in zip(indexed.indices, unit.weights, strict=True):
            weights[cell] = np.add(weights.get(cell, 0.0), by_answer).tolist()
        return {
            **indexed.request(SCORERS[self._scorer], with_references=self._objective == "kl"),
            "objective": self._objective,
            "weights": weights,
            "forecasts": {indexed.rows[lesson.row]: lesson.forecast for lesson in unit.lessons},
            "draws": self._draws,
            # Requests must not share their noise.
            "seed": int(self.key(unit)[:15], 16),
        }

    def values(
        self, units: Sequence[WeightedCells], outcome: dict[int, torch.Tensor]
    ) -> list[bytes]:
        by_name = {str(layer): values.contiguous() for layer, values in outcome.items()}
        return [safetensors.torch.save(by_name)]


class Recording(Work[Row, types.RecordRequest, list[torch.Tensor]]):
    """A row's value is the tensor `states`."""

    def __init__(self, layers: Sequence[int], summary: bool, is_packed: bool) -> None:
        self.job = states.record
        self._layers = list(layers)
        self._summary = summary
        self._is_packed = is_packed

    def key(self, unit: Row) -> str:
        return digest("record", unit, self._layers, self._summary)

    def costs(self, units: Sequence[Row]) -> list[int]:
        return [row.length for row in units]

    def request_cost(self, runner: Runner, units: Sequence[Row]) -> int:
        return max(runner.request_tokens, PROMPT_READS * max(row.length for row in units))

    def request(self, units: Sequence[Row]) -> types.RecordRequest:
        return {
            "rows": list(map(token_row, units)),
            "layers": self._layers,
            "summary": self._summary,
            "packed": self._is_packed,
        }

    def values(self, units: Sequence[Row], outcome: list[torch.Tensor]) -> list[bytes]:
        return [safetensors.torch.save({"states": found.contiguous()}) for found in outcome]


class Generating(Work[Line, types.GenerateRequest, list[types.Decoded]]):
    """A line's value is the tensor `reply`, with `states` and `forecast` if they are wanted."""

    def __init__(self, decoder: str, decoding: Decoding) -> None:
        self.job = DECODERS[decoder]
        self._decoding = decoding
        self._sides = 2 if decoding.guidance else 1

    def key(self, unit: Line) -> str:
        tokens, temperature = self._decoding.manner_of(unit)
        _, _, layers, guidance, likeliest, favour = self._decoding
        sampling = (temperature, unit.seed) if temperature else None
        parts = [unit.edit.digest, unit.prompt, tokens, sampling, list(layers)]
        if guidance or likeliest or unit.until:
            parts += [guidance, unit.contrast, likeliest, unit.until]
        if favour:
            parts.append(favour)
        return digest("reply", *parts)

    def costs(self, units: Sequence[Line]) -> list[int]:
        prompts = (max(len(line.prompt), len(line.contrast)) for line in units)
        return [self._sides * (prompt + self._decoding.tokens) for prompt in prompts]

    def request_cost(self, runner: Runner, units: Sequence[Line]) -> int:
        """A request is one batch: as many lines as are of use, if memory allows."""
        most = max(self.costs(units)) // self._sides
        return min(max(DECODE_LINES * most, runner.request_tokens), runner.request_cache_tokens)

    def request(self, units: Sequence[Line]) -> types.GenerateRequest:
        return generate_request(units, self._decoding)

    def values(self, units: Sequence[Line], outcome: list[types.Decoded]) -> list[bytes]:
        values = []
        for decoded in outcome[:: self._sides]:
            extras = {"states": decoded["states"], "forecast": decoded["forecast"]}
            tensors = {
                name: extra.contiguous() for name, extra in extras.items() if extra is not None
            }
            tensors["reply"] = torch.tensor(decoded["reply"])
            values.append(safetensors.torch.save(tensors))
        return values


def scoring_costs(cells: Sequence[Cell], scorer: Scorer) -> list[int]:
    """Each cell's tokens. A row's prompt is charged to the first of its cells that share it."""
    reply_tokens = functools.cache(_reply_tokens)
    costs = []
    previous = None
    for edit, row in cells:
        if scorer == "sequences":
            costs.append(len(row.answers) * row.length)
        elif edit.edits_prompt or row != previous:
            costs.append(len(row.prompt) + reply_tokens(row))
        else:
            costs.append(reply_tokens(row))
        previous = row
    return costs


def _reply_tokens(row: Row) -> int:
    """Answers of one token, such as labels, are all read at the prompt's last."""
    return 1 + sum(len(fed) for fed in {answer[:-1] for answer in row.answers})
