"""GGUF control vectors: llama.cpp, repeng, dialz and EasySteer. `direction.N` is added to block N's output."""

import json
import re
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch

from steerguard.core.errors import InputError, parsing
from steerguard.core.vector import SteeringVector
from steerguard.formats import native
from steerguard.formats.source import NotVectors, Source, nonzero

_FACTS = "steerguard.facts"


def read(source: Source) -> list[SteeringVector]:
    with parsing("a GGUF file"):
        reader = gguf.GGUFReader(source.path)
        layers = {}
        for tensor in reader.tensors:
            if found := re.fullmatch(r"direction\.(\d+)", tensor.name):
                values = gguf.dequantize(tensor.data, tensor.tensor_type)
                layers[int(found[1])] = torch.from_numpy(np.array(values, dtype=np.float32))
        ours = reader.get_field(_FACTS)
        facts = native.read_facts(json.loads(ours.contents())) if ours else {}
        count = reader.get_field("controlvector.layer_count")
    if not layers:
        cut = count is not None or not reader.tensors
        raise (InputError if cut else NotVectors)("this GGUF file has no direction.N tensor: it is no control vector")
    layers = nonzero(layers)
    foreign = {
        "origin": "GGUF control vector: direction.N is applied at block N",
        "positions": "all",
        "notes": source.last_block_note(layers, "repeng or dialz, if either wrote this,"),
    }
    return [source.vector(layers, **(facts or foreign))]


def encode(vector: SteeringVector, model_type: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "vector.gguf"
        writer = gguf.GGUFWriter(path, "controlvector")
        for prefix in ("controlvector", "steeringvector"):  # repeng needs the first and dialz the second
            writer.add_string(f"{prefix}.model_hint", model_type)
        writer.add_string("controlvector.method", "steerguard")
        writer.add_uint32("controlvector.layer_count", len(vector.layers))
        writer.add_string(_FACTS, json.dumps(native.facts_of(vector)))
        for layer in vector.layers:
            writer.add_tensor(f"direction.{layer}", vector[layer].numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()
