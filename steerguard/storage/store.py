"""Finished work, keyed on everything that affects it, so that a rerun resumes."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


class Store:
    """Bytes by key in one SQLite file, or in memory. Each `put` lands whole or not at all."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        with self._reporting():
            self._db = sqlite3.connect(path or ":memory:")
            self._db.execute(
                "CREATE TABLE IF NOT EXISTS work (key TEXT PRIMARY KEY, value BLOB NOT NULL)"
            )

    def get(self, key: str) -> bytes | None:
        with self._reporting():
            row = self._db.execute("SELECT value FROM work WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def put(self, values: Mapping[str, bytes]) -> None:
        with self._reporting(), self._db:
            self._db.executemany("INSERT OR REPLACE INTO work VALUES (?, ?)", values.items())

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise OSError(f"{self._path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise OSError(
                f"{self._path}: {error}; it holds only saved work, so delete it and run again"
            ) from None


class SpareStore(Store):
    """One that the user did not ask for. If its disk is full, the work is only not saved."""

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            return super().get(key)
        return None

    def put(self, values: Mapping[str, bytes]) -> None:
        with contextlib.suppress(OSError):
            super().put(values)
