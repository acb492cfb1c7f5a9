"""Read one file, by its content, as vectors at our layers."""

import json
from collections.abc import Sequence
from dataclasses import replace

from steerguard.core import limits
from steerguard.core.bank import Candidates, with_facts
from steerguard.core.errors import InputError, parsing
from steerguard.core.vector import Facts
from steerguard.formats import (
    bare,
    containers,
    control_vector,
    native,
    sae_layouts,
    side_file,
    steering_vectors,
    svec,
    vllm_lens,
)
from steerguard.formats.source import NotVectors, Source
from steerguard.storage import files

SUFFIXES = (".safetensors", ".gguf", ".pt", ".pth", ".bin", ".npy", ".npz", ".svec", ".json")


def read_file(source: Source) -> Sequence[Candidates]:
    files.check_file(source.path, limits.VECTOR_BYTES)
    side = side_file.beside(source.path)
    if side and side.format == "hotwire":
        source = replace(source, layer=None)
    with parsing("a vector"):
        vectors = _read(source)
    if side is None:
        return vectors
    warnings = (f"it was exported with the verdict `{side.verdict}`",) * (side.verdict != "deploy")
    facts: Facts = {**native.read_facts(side.facts), "notes": warnings}
    return [with_facts(vector, **facts) for vector in vectors]


def _read(source: Source) -> Sequence[Candidates]:
    suffix = source.path.suffix.lower()
    container = containers.container_of(source.path) or ("json" if suffix == ".json" else None)
    if container == "gguf":
        return control_vector.read(source)
    if container == "json" and suffix not in (".jsonl", ".csv", ".md", ".txt", ".toml", ".log"):
        document = files.read_json(source.path)
        if svec.holds(document):
            return svec.read(source, document)
        if entries := vllm_lens.entries_in(document):
            return vllm_lens.read(source, entries)
        try:
            return bare.read(source, bare.from_json(source, document))
        except NotVectors:
            raise NotVectors(
                "this JSON holds no vector of the model's width, and is no manifest"
            ) from None
    if container in (None, "json"):
        fault = InputError if suffix in SUFFIXES else NotVectors
        raise fault(
            "it is in no vector format that steerguard knows; it may be cut short or damaged"
        )
    content, metadata = containers.open_tensors(source.path, container)
    if isinstance(content, dict) and native.FACTS in content:
        metadata = json.loads(content.pop(native.FACTS))
    if metadata.get("steerguard") == "basis" or source.path.name == "sparsity.safetensors":
        raise NotVectors("this is a basis or an SAE's statistics, not a vector")
    if native.holds(content):
        return native.read(source, content, metadata)
    if steering_vectors.holds(content):
        return steering_vectors.read(source, content)
    if sae_layouts.holds(content):
        found = sae_layouts.read(source, content)
        return [bare.candidates(source, found.decoder, found.layer, found.origin, kind="sae")]
    return bare.read(source, content)
