"""Reading users' files, and writing ours without ever leaving half of one."""

import json
import os
import uuid
from pathlib import Path

from pydantic import JsonValue

from steerguard.core import limits
from steerguard.core.errors import InputError

PathLike = str | os.PathLike[str]
# What `write` leaves if it is killed.
PARTIALS = ".steerguard-*.partial"


def check_file(path: Path, limit: int) -> None:
    if not path.is_file():
        raise InputError("is a folder, not a file" if path.is_dir() else "no such file")
    if path.stat().st_size == 0:
        raise InputError("the file is empty")
    limits.check("bytes", path.stat().st_size, limit)


def read_text(path: Path) -> str:
    check_file(path, limits.TASK_BYTES)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start} is not UTF-8 text; save the file as UTF-8") from None


def read_json(path: Path) -> JsonValue:
    try:
        document: JsonValue = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: broken or cut JSON ({error.msg})") from None
    except InputError:
        raise
    except (ValueError, RecursionError):
        raise InputError("its JSON is nested too deeply, or holds too long a number") from None
    return document


def check_version(found: int | str, known: int) -> None:
    if int(found) > known:
        raise InputError("it was written by a later steerguard; upgrade to read it")


def check_folder(folder: Path) -> None:
    """Refuse an output folder that could not be made or written to."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest}: is a file, and a folder is needed there")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest}: no permission to write there")


def as_bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content


def write(path: Path, content: bytes | str) -> None:
    """Replace `path` in one step: a reader sees the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".steerguard-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            stream.write(as_bytes(content))
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
