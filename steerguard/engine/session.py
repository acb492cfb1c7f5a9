"""The three verbs, for one call: split into requests, skip what the store holds, and report progress."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors.torch
import torch

from steerguard import __version__
from steerguard.core import limits
from steerguard.core.edit import BASELINE, Edit, Term
from steerguard.core.errors import InputError
from steerguard.core.hashing import digest, seed_from
from steerguard.core.positions import SPANS
from steerguard.core.stamp import Stamp
from steerguard.engine import anatomy, stepping
from steerguard.engine.backend import Backend, Job, Local
from steerguard.engine.bundle import bundle
from steerguard.engine.jobs import decode, packed, probe, states, unpacked
from steerguard.engine.text import Row, Tokens
from steerguard.storage.store import Store
from steerguard.subspace import Moments

Progress = Callable[[str, int, int], None]
Cell = tuple[Edit, Row]
Unit = TypeVar("Unit")
LARGEST_KEPT = 2**27


class Line(NamedTuple):
    """One generation. The same seed and prompt draw the same noise under every edit."""

    edit: Edit
    prompt: Tokens
    seed: int = 0
    group: str = ""


class Session:
    def __init__(self, backend: Backend, progress: Progress | None = None, stage: str = "Running") -> None:
        self.backend, self.codec, self.shape = backend, backend.codec, backend.shape
        self.stage, self._progress = stage, progress
        self.store: Store | None = None

    @cached_property
    def _identity(self) -> tuple[Stamp, str]:
        return self.backend.identify()

    @property
    def stamp(self) -> Stamp:
        return self._identity[0]

    @cached_property
    def key(self) -> str:
        """Everything on the model's side that affects a result."""
        return digest(__version__, self._identity[1])

    @property
    def dtype(self) -> str:
        return str(self.backend.layout["dtype"]).removeprefix("torch.")

    def report(self, done: int, total: int) -> None:
        if self._progress:
            self._progress(self.stage, done, total)

    def score(self, cells: Sequence[Cell]) -> list[np.ndarray]:
        """For each cell, the summed log-probability of each of its row's answers."""
        return self._branches(cells, kl=False)

    def divergence(self, cells: Sequence[Cell]) -> np.ndarray:
        """For each cell, KL(unedited ‖ edited) summed along its row's one answer."""
        return np.array([value[0] for value in self._branches(cells, kl=True)])

    def record(self, rows: Sequence[Row], layers: Sequence[int], summary: bool = False) -> list[torch.Tensor]:
        """Unedited states from step 0 along each row's one answer, as [layer, token, d], for `layers` in rising order.

        A `summary` has two tokens: the last one, and the mean over the answer.
        """

        def work(batch: list[Row]) -> dict[str, Any]:
            plain = list(map(tuple, batch))
            return {"rows": plain, "layers": list(layers), "summary": summary, "packed": self._packs(batch)}

        found = self._each(
            states.record,
            rows,
            key=lambda row: ("record", row, list(layers), summary),
            cost=lambda row: len(row.prompt) + len(row.answers[0]),
            work=work,
            values=lambda batch, result: [safetensors.torch.save({"states": own}) for own in result],
        )
        return [safetensors.torch.load(value)["states"] for value in found]

    def generate(self, lines: Sequence[Line], tokens: int, temperature: float = 0.0) -> list[Tokens]:
        """Each line's reply, with its stop token if it reached one."""
        limits.check("new tokens", tokens, limits.NEW_TOKENS)
        order = sorted(range(len(lines)), key=lambda index: (len(lines[index].prompt), lines[index].prompt))
        found = self._each(
            self._generator(lines, tokens),
            [lines[index] for index in order],
            key=lambda line: ("generate", line.edit.digest, *line[1:], tokens, temperature),
            cost=lambda line: _decoding_cost(line, tokens),
            work=lambda batch: _decoding(batch, tokens, temperature),
            values=lambda batch, result: [np.array(reply, np.int64).tobytes() for reply in result["replies"]],
        )
        replies = dict(zip(order, found, strict=True))
        return [tuple(np.frombuffer(replies[index], np.int64).tolist()) for index in range(len(lines))]

    def trace(self, lines: Sequence[Line], tokens: int, layers: Sequence[int]) -> list[tuple[Tokens, torch.Tensor]]:
        """Each line's greedy reply, and the states [layer, step, d] from which each of its tokens was picked."""
        found = self._each(
            self._generator(lines, tokens),
            lines,
            key=lambda line: ("trace", line.edit.digest, line.prompt, tokens, list(layers)),
            cost=lambda line: _decoding_cost(line, tokens),
            work=lambda batch: _decoding(batch, tokens, 0.0, layers, "states"),
            values=lambda batch, result: [
                safetensors.torch.save({"reply": torch.tensor(reply), "states": own})
                for reply, own in zip(result["replies"], result["states"], strict=True)
            ],
        )
        return [(tuple(own["reply"].tolist()), own["states"]) for own in map(safetensors.torch.load, found)]

    def moments(
        self, lines: Sequence[Line], tokens: int, layers: Sequence[int], temperature: float = 0.0
    ) -> dict[tuple[str, int], Moments]:
        """The moments of the states of up to `tokens` generated tokens, per (group, layer). No state is kept."""
        batches = _batches(lines, lambda line: _decoding_cost(line, tokens), self.backend.request_tokens)
        keys = [
            digest(self.key, "moments", [(line.edit.digest, *line[1:]) for line in batch], tokens, layers, temperature)
            for batch in batches
        ]
        total: dict[tuple[str, int], Moments] = {}
        missing = [index for index, key in enumerate(keys) if not (self.store and self.store.get([key]))]
        works = [_decoding(batches[index], tokens + 1, temperature, layers, "moments") for index in missing]
        fresh = self._run(self._generator(lines, tokens + 1), works, [len(batches[index]) for index in missing])
        for index, key in enumerate(keys):
            if index in missing:
                sums = {
                    f"{layer}/{part}/{group}": value
                    for (group, layer), own in next(fresh)["moments"].items()
                    for part, value in enumerate(own)
                }
                if self.store and sum(value.nbytes for value in sums.values()) <= LARGEST_KEPT:
                    self.store.put({key: safetensors.torch.save(sums)})
            elif self.store:
                sums = safetensors.torch.load(self.store.get([key])[key])
            for group in dict.fromkeys(line.group for line in batches[index]):
                for layer in layers:
                    own = Moments.from_sums(*(sums[f"{layer}/{part}/{group}"] for part in range(3)))
                    total[group, layer] = total[group, layer] + own if (group, layer) in total else own
        return total

    def unembedding(self, tokens: Sequence[int]) -> torch.Tensor:
        """The directions [token, d] that raise each token's logit above the vocabulary's mean."""
        return next(self.backend.run(states.unembedding, [{"tokens": list(tokens), "width": self.shape.width}]))

    def remembered(self, key: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
        """A plain value from long work on this side, kept in the store like the model's results."""
        name = digest(self.key, *key)
        if self.store and (found := self.store.get([name])):
            return json.loads(found[name])
        value = compute()
        if self.store:
            self.store.put({name: json.dumps(value).encode()})
        return value

    def _branches(self, cells: Sequence[Cell], kl: bool) -> list[np.ndarray]:
        # Cells that share tokens travel together: a row's edits, or all the rows of an edit that has its own prompt.
        rank: dict[Any, int] = {}
        rows = sorted({row for _, row in cells}, key=lambda row: (not self._packs([row]), row))
        place = {row: index for index, row in enumerate(rows)}
        sizes = {row: len({answer[:end] for answer in row.answers for end in range(len(answer))}) for row in rows}
        order = sorted(
            range(len(cells)),
            key=lambda i: (
                rank.setdefault(cells[i][0], len(rank)) if cells[i][0].first_step < 0 else -1,
                place[cells[i][1]],
            ),
        )
        found: dict[int, bytes] = {}
        for job, packs in ((packed.score, True), (unpacked.score, False)):
            chosen = [index for index in order if self._packs([cells[index][1]]) == packs]
            cost, previous = {}, None
            for edit, row in (cells[index] for index in chosen):
                whole = sum(len(row.prompt) + len(answer) for answer in row.answers)
                again = edit.first_step < 0 or row != previous
                cost[edit, row], previous = sizes[row] + again * len(row.prompt) if packs else whole, row
            values = self._each(
                job,
                [cells[index] for index in chosen],
                key=lambda cell: ("kl" if kl else "score", cell[0].digest, cell[1]),
                cost=cost.__getitem__,
                work=lambda batch: _branching(batch, kl),
                values=lambda batch, result: [np.array(result[cell]).tobytes() for cell in _indexed(batch)[2]],
            )
            found.update(zip(chosen, values, strict=True))
        return [np.frombuffer(found[index], np.float64) for index in range(len(cells))]

    def _generator(self, lines: Sequence[Line], tokens: int) -> Job:
        rows = (Row(line.prompt, ((0,) * tokens,)) for line in lines)
        return stepping.generate if isinstance(self.backend, Local) and self._packs(rows) else decode.generate

    def _packs(self, rows: Iterable[Row]) -> bool:
        limit = self._packing_limit
        return limit is None or all(len(row.prompt) + max(map(len, row.answers)) <= limit for row in rows)

    @cached_property
    def _packing_limit(self) -> int | None:
        backend, limit = self.backend, anatomy.packing_limit(self.backend.config)
        with backend.lock:
            if backend.packs is None:
                backend.packs = (limit is None or limit >= 6) and self._packing_is_exact()
        return limit if backend.packs else 0

    def _packing_is_exact(self) -> bool:
        """Try it, rather than keep a list of architectures: recurrent layers and ALiBi fail here, or raise."""
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(len(self.backend.tokenizer), (14, 6), generator=generator).tolist()
        rows = [Row(tuple(own[:3]), (tuple(own[3:]), (own[5], own[4]))) for own in ids[:3]]
        rows.append(Row(rows[0].prompt, tuple(tuple(own[:3]) for own in ids[3:])))
        edits = [
            Edit((Term(layer, SPANS["decode"], 0.01 * torch.randn(self.shape.width, generator=generator)),))
            for layer in (0, max(self.shape.depth - 2, 0))
        ]
        work = _branching([(edit, row) for edit in edits for row in rows], kl=False)
        error = next(self.backend.run(probe.packing_error, [work]))
        return bool(error < (2e-3 if self.dtype in ("float32", "float64") else 0.4))

    def _each(
        self,
        job: Job,
        units: Sequence[Unit],
        key: Callable[[Unit], tuple[Any, ...]],
        cost: Callable[[Unit], int],
        work: Callable[[list[Unit]], dict[str, Any]],
        values: Callable[[list[Unit], Any], list[bytes]],
    ) -> list[bytes]:
        """One value for each unit: from the store, or from requests of bounded cost, each stored as it arrives."""
        keys: list[Any] = [digest(self.key, *key(unit)) for unit in units] if self.store else list(range(len(units)))
        found = self.store.get(keys) if self.store else {}
        missing = {key: unit for key, unit in zip(keys, units, strict=True) if key not in found}
        batches = (
            _batches(list(missing), lambda key: cost(missing[key]), self.backend.request_tokens) if missing else []
        )
        contents = [[missing[key] for key in batch] for batch in batches]
        results = self._run(job, list(map(work, contents)), list(map(len, batches)))
        for batch, content, result in zip(batches, contents, results, strict=True):
            fresh = dict(zip(batch, values(content, result), strict=True))
            found.update(fresh)
            if self.store:
                self.store.put(fresh)
        return [found[key] for key in keys]

    def _run(self, job: Job, works: list[dict[str, Any]], sizes: list[int]) -> Iterator[Any]:
        if works:
            self.report(0, sum(sizes))
            for count, result in enumerate(self.backend.run(job, works), 1):
                self.report(sum(sizes[:count]), sum(sizes))
                yield result


def check_reached(cells: Iterable[Cell]) -> None:
    """Refuse an edit that starts after the last token that is read."""
    longest: dict[Edit, int] = {}
    for edit, row in cells:
        longest[edit] = max(longest.get(edit, 0), *map(len, row.answers))
    for edit, length in longest.items():
        if edit.first_step >= length:
            raise InputError(
                f"the edit reaches no position: it starts at step {edit.first_step}, so it can move only an answer's "
                f"token {edit.first_step + 1} and later, and the longest answer has {length}"
            )


def _batches(units: Sequence[Unit], cost: Callable[[Unit], int], budget: int) -> list[list[Unit]]:
    batches: list[list[Unit]] = []
    spent = budget
    for unit in units:
        if spent + cost(unit) > budget:
            batches.append([])
            spent = 0
        batches[-1].append(unit)
        spent += cost(unit)
    return batches


def _indexed(cells: Sequence[Cell]) -> tuple[list[Edit], list[Row], list[tuple[int, int]]]:
    """The distinct edits, with the baseline first, the distinct rows, and the cells as indices into them."""
    edits: dict[Edit, int] = {BASELINE: 0}
    rows: dict[Row, int] = {}
    pairs = [
        (edits.setdefault(edit if edit.terms else BASELINE, len(edits)), rows.setdefault(row, len(rows)))
        for edit, row in cells
    ]
    return list(edits), list(rows), pairs


def _branching(cells: Sequence[Cell], kl: bool) -> dict[str, Any]:
    edits, rows, pairs = _indexed(cells)
    references = [(0, row) for row in range(len(rows))] if kl else []
    return {"edits": bundle(edits), "rows": list(map(tuple, rows)), "cells": sorted({*references, *pairs}), "kl": kl}


def _decoding_cost(line: Line, tokens: int) -> int:
    """Part of a prompt is shared, and its tokens skip the head."""
    return len(line.prompt) * 2 // 3 + tokens


def _decoding(
    lines: Sequence[Line], tokens: int, temperature: float, layers: Sequence[int] = (), keep: str | None = None
) -> dict[str, Any]:
    edits = {edit: index for index, edit in enumerate(dict.fromkeys(line.edit for line in lines))}
    return {
        "edits": bundle(list(edits)),
        "lines": [(edits[line.edit], line.prompt, seed_from(line.seed, line.prompt), line.group) for line in lines],
        "tokens": tokens,
        "temperature": temperature,
        "layers": list(layers),
        "keep": keep,
    }
