"""The parts that all records share."""

from importlib import metadata
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from steerguard import __version__
from steerguard.stamp import Stamp
from steerguard.stats import Effect

FORMAT_VERSION = 1
Cell = Effect | bool | int | float | str | None


def _versions() -> dict[str, str]:
    return {
        "steerguard": __version__,
        **{name: metadata.version(name) for name in ("torch", "transformers", "nnsight")},
    }


class Record(BaseModel):
    """`inputs` is a digest of everything that the result depends on."""

    format_version: int = FORMAT_VERSION
    inputs: str = ""
    model: Stamp
    dtype: str
    versions: dict[str, str] = Field(default_factory=_versions)
    notes: list[str] = []


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Table(BaseModel):
    """Rows with the same columns. `key` names it for plots and for its CSV file."""

    key: str
    title: str
    note: str = ""
    rows: list[dict[str, Cell]]

    def column(self, name: str) -> list[Any]:
        return [row.get(name) for row in self.rows]
