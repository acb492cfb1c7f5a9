"""Read a run folder's records."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from steerguard.core import limits
from steerguard.core.errors import InputError, blaming, parsing, validated
from steerguard.records import AlignResult, DiagnoseResult, RankResult, Result
from steerguard.records.base import FORMAT_VERSION
from steerguard.storage import files
from steerguard.storage.run import QUESTIONS, RESULT, WORK
from steerguard.tasks import Task

_KINDS: dict[str, type[Result]] = {"rank": RankResult, "diagnose": DiagnoseResult, "align": AlignResult}


class Questions(BaseModel):
    """What questions.json holds."""

    format_version: int = FORMAT_VERSION
    task: Task


def load_result(folder: files.PathLike) -> Result:
    path = Path(folder) if Path(folder).is_file() else Path(folder) / RESULT
    if not path.exists():
        state = (
            "its run did not finish; run the same command again" if (path.parent / WORK).exists() else "no run is there"
        )
        raise InputError(f"{folder}: it has no {RESULT}: {state}")
    with blaming(path), parsing("a result"):
        document = _read(path)
        return validated(_KINDS[document["kind"]], document)


def load_ranking(folder: files.PathLike) -> RankResult:
    result = load_result(folder)
    if not isinstance(result, RankResult):
        raise InputError(f"{folder}: this is a run of `{result.kind}`, which chooses no vector")
    return result


def load_questions(folder: Path, result: RankResult) -> Task:
    with blaming(folder / QUESTIONS), parsing("a run's questions"):
        task = validated(Questions, _read(folder / QUESTIONS)).task
        if task.digest != result.task.digest:
            raise InputError("these are not the questions that the result was measured on; run `rank` again")
    return task


def _read(path: Path) -> dict[str, Any]:
    files.check_file(path, limits.VECTOR_BYTES)
    document = json.loads(path.read_bytes())
    files.check_version(document["format_version"], FORMAT_VERSION)
    return document
