"""One long call: its lock, its saved work, and its finished files."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

from steerguard.core.errors import InputError
from steerguard.core.hashing import digest
from steerguard.storage import files, owning
from steerguard.storage.store import SpareStore, Store

RESULT = "result.json"
PAGE = "report.html"
QUESTIONS = "questions.json"
WORK = "work.sqlite"
TABLES = "tables"
TARGETS = "targets"
LOCK = ".steerguard.lock"
ALL_CANDIDATES = f"{TABLES}/all-candidates.csv"
# How the files of a run begin.
_OPENINGS = {
    ".json": rb'\{\s*"format_version"',
    ".html": rb"(?s).*steerguard",
    ".csv": rb'\xef\xbb\xbf"',
}
_OPENING_BYTES = 4096


@dataclass(frozen=True)
class Run:
    """`inputs` is a digest of all that the result depends on. Without a `folder`, none is saved."""

    inputs: str
    store: Store
    folder: Path | None = None
    force: bool = False

    @classmethod
    @contextmanager
    def open(cls, folder: files.PathLike | None, *inputs: object, force: bool) -> Iterator["Run"]:
        """A run that keeps its work in `folder`. Another's result there is replaced by `force`."""
        key = digest(*inputs)
        if folder is None:
            with closing(Store()) as store:
                yield cls(key, store)
            return
        folder = Path(folder)
        with _locked(folder):
            _check_replaceable(run_folder(folder), key, force)
            for place in (folder, folder / TABLES):
                for partial in place.glob(files.PARTIALS):
                    partial.unlink()
            with closing(Store(folder / WORK)) as store:
                yield cls(key, store, folder, force)

    @classmethod
    @contextmanager
    def in_cache(cls, *inputs: object) -> Iterator["Run"]:
        """A run with no folder of its own. Its work stays in the cache only if it is cut short."""
        key = digest(*inputs)
        path = cache_folder() / "work" / f"{key}.sqlite"
        with ExitStack() as stack:
            try:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(f"{path}.lock").acquire(blocking=False))
                store: Store = SpareStore(path)
            except OSError:  # a read-only home, or the same run in another process
                with closing(Store()) as store:
                    yield cls(key, store)
                return
            try:
                with closing(store):
                    yield cls(key, store)
            except InputError:
                _discard(path)
                raise
            _discard(path)

    def save(self, result: str, others: Mapping[str, str | bytes]) -> None:
        """`others` are files by path. The result goes last: a folder that has it is finished."""
        if self.folder is None:
            return
        is_same_run = _inputs_of(self.folder / RESULT) == self.inputs

        def is_outdated(name: str) -> bool:
            return speaks_of_result(name) and not (is_same_run and name != RESULT)

        run_folder(self.folder).write({**others, RESULT: result}, is_outdated)
        for earlier in () if is_same_run else (self.folder / TARGETS).glob(f"*/{RESULT}"):
            run_folder(earlier.parent).write({}, speaks_of_result)


def speaks_of_result(name: str) -> bool:
    """Whether a file of a run is untrue once its result is replaced. Rows of a task are not."""
    return not name.endswith(".jsonl")


def run_folder(path: Path) -> owning.Folder:
    """A run that has no ledger is known by its result, and by the names of its files."""
    folder = owning.Folder.at(path)
    if not folder.ledger.hashes and _inputs_of(path / RESULT):
        tables = (f"{TABLES}/{table.name}" for table in (path / TABLES).glob("*.csv"))
        ours = [name for name in (RESULT, PAGE, QUESTIONS, *tables) if _opens_as_ours(path / name)]
        folder.adopt(ours)
    return folder


def cache_folder() -> Path:
    return Path(os.environ.get("STEERGUARD_CACHE") or platformdirs.user_cache_dir("steerguard"))


@contextmanager
def lasting_store() -> Iterator[Store]:
    """For a model's work on the embedded questions, which every run needs. Never for user text."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        store: Store = SpareStore(cache_folder() / "embedded.sqlite")
    except OSError:  # a read-only home
        store = Store()
    with closing(store):
        yield store


def _discard(work: Path) -> None:
    for path in (work, Path(f"{work}.lock")):
        with contextlib.suppress(OSError):
            path.unlink()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    files.check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        message = f"{folder}: another run is using this folder; wait for it, or choose another"
        raise InputError(message) from None
    with lock:
        yield


def _check_replaceable(folder: owning.Folder, inputs: str, force: bool) -> None:
    """Before the work, as far as the names of its files are known."""
    folder.check({RESULT, PAGE, QUESTIONS, *filter(_is_rewritten, folder.ledger.hashes)})
    files.check_folder(folder.path / TABLES)
    result = folder.path / RESULT
    if result.exists() and _inputs_of(result) != inputs and not force:
        raise InputError(
            f"{result}: holds a finished result for other inputs or settings. Choose another "
            "--out, or pass --force to replace it; saved scores that still apply are reused"
        )


def _is_rewritten(name: str) -> bool:
    return name.startswith(f"{TABLES}/")


def _opens_as_ours(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as stream:
        return bool(re.match(_OPENINGS[path.suffix], stream.read(_OPENING_BYTES)))
    return False


def _inputs_of(result: Path) -> object:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        document = json.loads(result.read_bytes())
        return document["inputs"] if "steerguard" in document["versions"] else None
    return None
