"""The record beside an exported vector: what it is for, what it was measured to do, and how to serve it."""

import hashlib
from pathlib import Path

from pydantic import BaseModel

from steerguard.core.errors import blaming, validated
from steerguard.core.stats import Effect
from steerguard.records.checks import Check, Shown
from steerguard.storage import files

SUFFIX = ".steerguard.json"
FORMAT_VERSION = 1


class SideFile(BaseModel):
    format_version: int = FORMAT_VERSION
    sha256: str
    format: str
    model: str
    layers: list[int]
    positions: str
    verdict: str
    shown: Shown | None = None
    checks: list[Check] = []
    effect: Effect | None
    chance: float | None
    damage: float | None
    serve: str
    facts: dict[str, str]


def path_for(vector: Path) -> Path:
    return vector.with_name(vector.name + SUFFIX)


def beside(vector: Path) -> SideFile | None:
    """The side file, if there is one and it describes these very bytes."""
    if not path_for(vector).is_file():
        return None
    with blaming(path_for(vector).name):
        side = validated(SideFile, files.read_json(path_for(vector)))
        files.check_version(side.format_version, FORMAT_VERSION)
    return side if side.sha256 == hashlib.sha256(vector.read_bytes()).hexdigest() else None
