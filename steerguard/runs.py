"""A run folder: its lock, its saved work, and its finished result."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import filelock
from pydantic import BaseModel

from steerguard.core import limits
from steerguard.core.errors import InputError, blaming, parsing, validated
from steerguard.records import AlignResult, DiagnoseResult, RankResult, Result
from steerguard.records.base import FORMAT_VERSION
from steerguard.report.html import page
from steerguard.report.spreadsheets import csv_files
from steerguard.storage import files
from steerguard.storage.store import Store
from steerguard.tasks import Task

RESULT, PAGE, QUESTIONS, WORK, TABLES = "result.json", "report.html", "questions.json", "work.sqlite", "tables"
_KINDS: dict[str, type[Result]] = {"rank": RankResult, "diagnose": DiagnoseResult, "align": AlignResult}


class _Questions(BaseModel):
    format_version: int = FORMAT_VERSION
    task: Task


@contextmanager
def working(folder: files.PathLike | None, inputs: str, force: bool) -> Iterator[Store]:
    """The store of a run whose `inputs` have this digest. Without a folder, work is kept only for the call."""
    if folder is None:
        with closing(Store()) as store:
            yield store
        return
    folder = Path(folder)
    files.check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{folder}: another run is using this folder; wait for it, or choose another") from None
    with lock:
        if not force:
            _check_replaceable(folder, inputs)
        for partial in (*folder.glob(".*.partial"), *folder.glob(f"{TABLES}/.*.partial")):  # left by a kill
            partial.unlink()
        with closing(Store(folder / WORK)) as store:
            yield store


def _check_replaceable(folder: Path, inputs: str) -> None:
    if (folder / RESULT).exists():
        try:
            same = load(folder).inputs == inputs
        except InputError:
            same = False
        if not same:
            raise InputError(
                f"{folder / RESULT}: holds a finished result for other inputs or settings. Choose another --out, or "
                "pass --force to replace it; saved scores that still apply are reused"
            )
    elif not (folder / WORK).exists():
        for name in (PAGE, QUESTIONS, TABLES):
            if (folder / name).exists():
                raise InputError(
                    f"{folder / name}: already exists; choose another --out, or pass --force to replace it"
                )


def check_repeated(folder: files.PathLike, result: Result) -> None:
    """For inputs that no digest can tell apart: the folder's finished result, if it has one, must be this one."""
    if (Path(folder) / RESULT).exists() and load(folder).model_dump_json() != result.model_dump_json():
        raise InputError(
            f"{Path(folder) / RESULT}: holds a finished result, and the readout now gives another. Choose another "
            "--out, or pass --force to replace it; the saved replies are reused"
        )


def save(folder: files.PathLike, result: Result, task: Task | None = None) -> None:
    """result.json goes last: a folder that has it is finished."""
    folder = Path(folder)
    if task:
        files.write(folder / QUESTIONS, _Questions(task=task).model_dump_json())
    write_report(folder, result)
    files.write(folder / RESULT, result.model_dump_json(indent=1))


def write_report(folder: Path, result: Result) -> None:
    sheets = csv_files(result)
    for name, text in sheets.items():
        files.write(folder / TABLES / name, text)
    files.write(folder / PAGE, page(result))


def load(folder: files.PathLike) -> Result:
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
    result = load(folder)
    if not isinstance(result, RankResult):
        raise InputError(f"{folder}: this is a run of `{result.kind}`, which chooses no vector")
    return result


def load_questions(folder: Path, result: RankResult) -> Task:
    with blaming(folder / QUESTIONS), parsing("a run's questions"):
        task = validated(_Questions, _read(folder / QUESTIONS)).task
        if task.digest != result.task.digest:
            raise InputError("these are not the questions that the result was measured on; run `rank` again")
    return task


def _read(path: Path) -> dict[str, Any]:
    files.check_file(path, limits.VECTOR_BYTES)
    document = json.loads(path.read_bytes())
    files.check_version(document["format_version"], FORMAT_VERSION)
    return document
