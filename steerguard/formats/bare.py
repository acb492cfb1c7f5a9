"""Tensors with no metadata: CAA, persona vectors, refusal_direction, hotwire, and anyone's own.

The layer comes from a tool's own file name or side file, or from the row count against the model's
depth. Otherwise the user gives it.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from steerguard.core import limits
from steerguard.core.bank import CandidateBank, Candidates, MatrixRows
from steerguard.core.errors import InputError
from steerguard.core.vector import SteeringVector
from steerguard.formats.source import NotVectors, Source, nonzero, numbered
from steerguard.storage import files

_GIVEN = "bare tensor: the layer was given"
# Such as model.layers.13, or model.layers[13].mlp.
_MODULE = r"^(?:\w+\.)+(?:layers|h)[.\[](\d+)\]?"


def read(source: Source, content: object) -> Sequence[Candidates]:
    rows = list(content) if isinstance(content, list | tuple) else []
    if rows and all(isinstance(row, torch.Tensor) for row in rows):
        content = torch.stack(rows)
    if isinstance(content, torch.Tensor):
        return _tensor(source, content, "")
    tensors = dict(_named_tensors(content))
    if not (tensors and isinstance(content, dict)):
        raise NotVectors("it holds no tensor")
    if all(re.search(_MODULE, name) for name in tensors) and source.layers is None:
        return [_by_module(source, tensors)]
    stated = (content.get(key) for key in ("layer", "layer_idx", "layer_index"))
    whole_numbers = (value for value in stated if type(value) is int)
    source = replace(source, stated_layer=next(whole_numbers, None))
    if len(tensors) == 1:
        return _tensor(source, next(iter(tensors.values())), "")
    if source.layers is not None:
        # Containers sort their keys as text, or not at all.
        order = sorted(
            tensors, key=lambda name: ([int(n) for n in re.findall(r"\d+", str(name))], str(name))
        )
        return _tensor(source, torch.stack([tensors[name].squeeze(0) for name in order]), "")
    if any(numbered(part) for name in tensors for part in name.split("/")):
        source.check_width(next(iter(tensors.values())).shape[-1])
        raise InputError(
            f"its tensors ({', '.join(map(str, list(tensors)[:3]))}, ...) are numbered, but tools "
            "count layers "
            'differently; give each one\'s block, in rising order of the names, as "layers" in a '
            "manifest"
        )
    return [
        vector for name, tensor in tensors.items() for vector in _tensor(source, tensor, f"/{name}")
    ]


def _by_module(source: Source, tensors: dict[str, torch.Tensor]) -> SteeringVector:
    """Tensors that are named after the modules whose outputs they are added to."""
    layers = {}
    for name, tensor in tensors.items():
        layer, inside = re.split(_MODULE, name)[1:3]
        if inside:
            raise InputError(
                f"its tensor {name} is for a part of a block, and not for the block's output"
            )
        layers[int(layer)] = tensor.squeeze()
    return source.vector(layers, "tensors named after modules: layers.N is block N")


def _named_tensors(content: object, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in content.items() if isinstance(content, dict) else ():
        if isinstance(value, torch.Tensor) and value.ndim:
            yield f"{prefix}{name}", value
        yield from _named_tensors(value, f"{prefix}{name}/")


def from_json(source: Source, document: object) -> object:
    """Lists of as many numbers as the model is wide become tensors. Any other list is no vector."""
    if isinstance(document, dict):
        return {name: from_json(source, value) for name, value in document.items()}
    if not isinstance(document, list) or not document:
        return document
    is_wide = source.shape and len(document) == source.shape.width
    if is_wide and all(type(value) in (int, float) for value in document):
        return torch.tensor(document, dtype=torch.float32)
    rows = [from_json(source, row) for row in document]
    tensors = [row for row in rows if isinstance(row, torch.Tensor)]
    return torch.stack(tensors) if len(tensors) == len(rows) else rows


def _tensor(source: Source, tensor: torch.Tensor, suffix: str) -> Sequence[Candidates]:
    if not tensor.ndim or not tensor.numel() or tensor.is_complex():
        raise InputError(
            f"its tensor of shape {list(tensor.shape)} and type {tensor.dtype} is no vector"
        )
    is_column = (
        tensor.ndim == 2 and tensor.shape[1] == 1 and not (source.shape and source.shape.width == 1)
    )
    tensor = tensor.T if is_column else tensor
    source.check_width(tensor.shape[-1])
    if tensor.ndim == 3 and source.path.stem == "mean_diffs":
        return _refusal_candidates(source, tensor)
    rows = tensor.reshape(-1, tensor.shape[-1])
    if sum(size > 1 for size in tensor.shape[:-1]) > 1:
        raise InputError(
            f"its tensor has shape {list(tensor.shape)}; a vector is [d], or [rows, d]"
        )
    if source.layers is not None:
        if len(source.layers) != len(rows) or len(set(source.layers)) < len(rows):
            raise InputError(
                f'"layers" must give a different block for each of its {len(rows)} rows'
            )
        return [source.vector(dict(zip(source.layers, rows, strict=True)), _GIVEN, suffix)]
    return [_single(source, rows[0], suffix)] if len(rows) == 1 else _matrix(source, rows, suffix)


def _single(source: Source, row: torch.Tensor, suffix: str) -> SteeringVector:
    if found := re.search(r"(?:^|_)vec_layer_(\d+)(?:_|$)", source.path.stem):
        origin = "CAA: vec_layer_N in the file's name is block N"
        return source.vector({int(found[1]): row}, origin, suffix, {"kind": "caa"})
    for ending in ("_metadata.json", ".json"):
        side = source.path.with_name(source.path.stem + ending)
        with contextlib.suppress(InputError):
            facts = files.read_json(side)
            block = facts.get("layer") if isinstance(facts, dict) and "pos" in facts else None
            if isinstance(block, int):
                origin = f"refusal_direction: layer {block} in {side.name} is that block's input"
                return source.vector({block - 1: row}, origin, suffix, {"kind": "refusal"})
    named = re.search(r"(?i)(?:^|[\W_])(?:layer[_-]?|L)(\d+)(?:$|[\W_])", source.path.stem)
    stated = source.stated_layer if source.stated_layer is not None else named and int(named[1])
    if stated is None or source.layer == stated:
        layer = source.asked_layer("the file doesn't say which layer it is for")
        return source.vector({layer: row}, _GIVEN, suffix)
    # One --layer for a whole folder is meant for the files that don't say theirs.
    if source.layer is not None and not source.is_in_folder:
        note = (
            f"the file says layer {stated}, and it is placed at block {source.layer}, as was asked"
        )
        return source.vector({source.layer: row}, _GIVEN, suffix, {"notes": (note,)})
    note = (
        f"if its maker counts the embeddings as layer 0, it is for block {stated - 1}: give "
        '"shift": -1 in a manifest'
    )
    origin = f"bare tensor: the file says layer {stated}"
    return source.vector({stated: row}, origin, suffix, {"notes": (note,)})


def _matrix(source: Source, rows: torch.Tensor, suffix: str) -> Sequence[Candidates]:
    if source.shape is None:
        raise InputError(
            f"what its {len(rows)} rows are depends on the model's depth; name the model"
        )
    depth = source.shape.depth
    persona = bool(re.search(r"_(response_avg|prompt_avg|prompt_last)_diff$", source.path.stem))
    if len(rows) in (depth, depth + 1) and source.features is None:
        if source.layer is not None and not persona and rows.any(1).all():
            raise InputError(
                f"its {len(rows)} rows could be the model's layers, or candidates at layer "
                f"{source.layer}. For layers, "
                'list it in a manifest with "layers"; for candidates, with "layer" and "features"'
            )
        if len(rows) == depth and not persona:
            origin = "[depth, d], as hotwire writes: row N is block N"
            return [source.vector(nonzero(dict(enumerate(rows))), origin, suffix)]
        if len(rows) == depth + 1:
            layers = nonzero(dict(enumerate(rows[1:])))
            notes = source.last_block_note(layers, "The persona-vectors tool")
            origin = (
                "[depth + 1, d], as persona vectors are: row N is block N-1, and row 0 is no block"
            )
            return [source.vector(layers, origin, suffix, {"kind": "persona", "notes": notes})]
    why = (
        f"its {len(rows)} rows are neither the model's {depth} layers nor those and the embeddings"
    )
    if persona:
        raise InputError(f"{why}, so it is for another model")
    layer = source.asked_layer(f"{why}. If each row is a candidate")
    return [candidates(source, rows, layer, _GIVEN, suffix)]


def candidates(
    source: Source,
    rows: torch.Tensor,
    layer: int,
    origin: str,
    suffix: str = "",
    kind: str = "other",
) -> MatrixRows:
    """The chosen rows, which stay views of the file.

    Of an SAE that is taken whole, dead features are left out.
    """
    chosen = range(len(rows)) if source.features is None else source.features
    limits.check("candidates", len(chosen), limits.POOL)
    if wrong := [index for index in chosen if not 0 <= index < len(rows)]:
        raise InputError(f"it has no row or feature {wrong[0]}; they run from 0 to {len(rows) - 1}")
    template = source.vector({layer: torch.ones(rows.shape[1])}, origin, suffix, {"kind": kind})
    found = MatrixRows(template, rows.detach(), chosen)
    magnitudes = CandidateBank([found]).magnitudes() if chosen else torch.empty(0)
    skips_dead = kind == "sae" and source.features is None
    is_faulty = ~magnitudes.isfinite() | ((magnitudes == 0) & (not skips_dead))
    if is_faulty.any():
        found.vector(int(is_faulty.nonzero()[0])).check_nonzero()  # making the vector refuses a NaN
    return replace(found, indices=list(itertools.compress(chosen, magnitudes.tolist())))


def _refusal_candidates(source: Source, tensor: torch.Tensor) -> list[SteeringVector]:
    origin = "refusal_direction's mean_diffs: row N is the input of block N"
    return [
        source.vector({layer: row}, origin, f"/pos{position}@{layer}", {"kind": "refusal"})
        for position, rows in enumerate(tensor, -len(tensor))
        for layer, row in enumerate(rows[1:])
        if row.any()
    ]
