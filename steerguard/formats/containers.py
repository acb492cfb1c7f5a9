"""Tell a file's container by its first bytes, and open it without running anything in it."""

import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
import safetensors
import torch

from steerguard.core import limits
from steerguard.core.errors import InputError, parsing


class PickledVector:
    """Stands in for the steering-vectors package's class: unpickling only fills its attributes."""

    layer_activations: dict[int, torch.Tensor]
    layer_type: str


# Weights hardly pack at all. An archive that unpacks to more than this many times its size holds
# none.
MOST_PACKED = 8
_rebuild_array = cast(Callable[..., object], np.empty(0).__reduce__()[0])
# Only arrays of numbers can be rebuilt with these: no dtype of objects is among them.
_ALLOWED: list[Callable[..., object] | tuple[Callable[..., object], str]] = [
    (PickledVector, "steering_vectors.steering_vector.SteeringVector"),
    *((_rebuild_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    np.ndarray,
    np.dtype,
    *(type(np.dtype(name)) for name in ("float16", "float32", "float64", "int32", "int64")),
]


def container_of(path: Path) -> str | None:
    with path.open("rb") as stream:
        head = stream.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise InputError(
            "it is a Git LFS pointer, and not the file itself; fetch that with `git lfs pull`"
        )
    if head.startswith(b"GGUF"):
        return "gguf"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head[8:10] == b'{"' and head[5:8] == bytes(3):
        return "safetensors"
    if head.startswith(b"PK"):
        with parsing("a .pt or .npz archive"), zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            unpacked = sum(member.file_size for member in archive.infolist())
        most = max(limits.TASK_BYTES, MOST_PACKED * path.stat().st_size)
        limits.check("bytes, once unpacked,", unpacked, most)
        if any(name.endswith("data.pkl") for name in names):
            return "torch"
        return "npz" if all(name.endswith(".npy") for name in names) else None
    if head.startswith(b"\x80"):
        return "torch"
    return "json" if re.match(rb'(\xef\xbb\xbf)?\s*[\[{"]', head) else None


def open_tensors(path: Path, container: str) -> tuple[object, dict[str, str]]:
    """The file's content, memory-mapped where its format allows, and any metadata."""
    with parsing(f"a {container} file"), _naming_pickles():
        if container == "safetensors":
            with safetensors.safe_open(path, "pt") as stored:
                names = stored.keys()
                return {name: stored.get_tensor(name) for name in names}, stored.metadata() or {}
        if container == "npy":
            return _tensor(np.load(path, mmap_mode="c", allow_pickle=False)), {}
        if container == "npz":
            with np.load(path, allow_pickle=False) as archive:
                numeric = (entry for entry in archive.items() if entry[1].dtype.kind in "fiu")
                return {name: _tensor(array) for name, array in numeric}, {}
        return _with_tensors(_unpickle(path)), {}


@contextmanager
def _naming_pickles() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not re.search("Python objects|allow_pickle", str(error)):
            raise
        raise InputError(
            "refused: it holds a pickle, as np.save makes of a dict, and loading that could run "
            "code. Save each array by name with np.savez"
        ) from None


def _with_tensors(content: object) -> object:
    """NumPy's arrays as tensors, however deep they lie."""
    if isinstance(content, dict):
        return {name: _with_tensors(value) for name, value in content.items()}
    if isinstance(content, list | tuple):
        return list(map(_with_tensors, content))
    return _tensor(content) if isinstance(content, np.ndarray) else content


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _unpickle(path: Path) -> object:
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            return torch.load(
                path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
            )
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        named = f" ({found[1]})" if found else ""
        raise InputError(
            f"refused: this pickle holds more than tensors{named}, and loading it "
            "could run code. Save the tensors alone, with torch.save or as safetensors"
        ) from None
