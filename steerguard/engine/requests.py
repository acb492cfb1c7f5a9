"""Turn edits, rows and lines into the plain requests that travel to a job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from steerguard.core.edit import BASELINE, Edit, Term
from steerguard.core.hashing import digest, seed_from
from steerguard.engine.jobs import types
from steerguard.engine.jobs.types import UNEDITED, EditBatch, LayerEdits
from steerguard.engine.text import Row, Tokens

Cell = tuple[Edit, Row]
# It starts after it ends.
EMPTY_SPAN = (1, 0)


class Manner(NamedTuple):
    """The most tokens of a reply, and its temperature."""

    tokens: int
    temperature: float


class Line(NamedTuple):
    """One generation. The same seed and prompt draw the same noise under every edit.

    Guidance pushes it away from what the unedited model would say after `contrast`. It ends one
    token after any run of tokens in `until`. With a `manner`, it is written in that one, and not in
    its batch's.
    """

    edit: Edit
    prompt: Tokens
    seed: int = 0
    group: str = ""
    contrast: Tokens = ()
    until: tuple[Tokens, ...] = ()
    manner: Manner | None = None


class Decoding(NamedTuple):
    """How lines are written. The states at `layers`, and the `likeliest` tokens, come with them."""

    tokens: int
    temperature: float = 0.0
    layers: Sequence[int] = ()
    guidance: float = 0.0
    likeliest: int = 0
    favour: types.Favour | None = None

    def manner_of(self, line: Line) -> Manner:
        return line.manner or Manner(self.tokens, self.temperature)


@dataclass(frozen=True, eq=False)
class Lesson:
    """A `row` of one reply, and what its writer expected at each token of it."""

    row: Row
    forecast: types.Forecast

    @cached_property
    def digest(self) -> str:
        return digest(self.row, self.forecast.numpy().tobytes())


class IndexedCells:
    """The distinct `edits` and `rows` of some cells, and the cells as `indices` into them."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.edits: dict[Edit, int] = {BASELINE: UNEDITED}
        self.rows: dict[Row, int] = {}
        self.indices: list[types.Cell] = []
        for edit, row in cells:
            edit_index = self.edits.setdefault(edit if edit.terms else BASELINE, len(self.edits))
            self.indices.append((edit_index, self.rows.setdefault(row, len(self.rows))))

    def request(self, scorer: Callable[..., None], with_references: bool) -> types.ScoreRequest:
        """A KL needs references: the unedited cell of every row."""
        references = [(UNEDITED, row) for row in self.rows.values()] if with_references else []
        return {
            "scorer": scorer,
            "edits": edit_batch(list(self.edits)),
            "rows": list(map(token_row, self.rows)),
            "cells": sorted({*references, *self.indices}),
        }


def token_row(row: Row) -> types.TokenRow:
    return {"prompt": row.prompt, "answers": row.answers}


def generate_request(lines: Sequence[Line], decoding: Decoding) -> types.GenerateRequest:
    edits: dict[Edit, int] = {}
    decode_lines: list[types.DecodeLine] = []
    for line in lines:
        tokens, temperature = decoding.manner_of(line)
        seed = seed_from(line.seed, line.prompt) if temperature else 0
        sides = [(line.edit, line.prompt)]
        if decoding.guidance:
            sides.append((BASELINE, line.contrast))
        for edit, prompt in sides:
            index = edits.setdefault(edit, len(edits))
            decode_lines.append(
                {
                    "edit": index,
                    "prompt": prompt,
                    "tokens": tokens,
                    "temperature": temperature,
                    "seed": seed,
                    "until": line.until,
                }
            )
    return {
        "edits": edit_batch(list(edits)),
        "lines": decode_lines,
        "tokens": decoding.tokens,
        "guidance": decoding.guidance,
        "favour": decoding.favour,
        "layers": list(decoding.layers),
        "likeliest": decoding.likeliest,
    }


def edit_batch(edits: Sequence[Edit]) -> EditBatch:
    terms_by_layer: dict[int, dict[int, list[Term]]] = {}
    for index, edit in enumerate(edits):
        for term in edit.terms:
            terms_by_layer.setdefault(term.layer, {}).setdefault(index, []).append(term)
    return {
        "by_layer": {
            layer: _layer_edits(terms, len(edits)) for layer, terms in terms_by_layer.items()
        },
        "layers": [sorted({term.layer for term in edit.terms}) for edit in edits],
        "edits_prompt": [edit.edits_prompt for edit in edits],
    }


def _layer_edits(terms_by_edit: dict[int, list[Term]], edits: int) -> LayerEdits:
    slots = [0] * (edits + 1)
    spans = [EMPTY_SPAN]
    shifts = []
    projections = []
    for edit, terms in terms_by_edit.items():
        vector = terms[0].vector if len(terms) == 1 else None
        if vector is None:
            projections += [_projection(edit, term) for term in terms]
        else:
            slots[edit] = len(spans)
            spans.append(terms[0].span)
            shifts.append(vector)
    return {
        "slots": torch.tensor(slots),
        "spans": torch.tensor(spans),
        "shifts": torch.stack([torch.zeros_like(shifts[0]), *shifts]) if shifts else None,
        "projections": projections,
    }


def _projection(edit: int, term: Term) -> types.Projection:
    return {
        "edit": edit,
        "first": term.span[0],
        "last": term.span[1],
        "shift": term.shift,
        "basis": term.basis,
        "alpha": term.alpha,
    }
