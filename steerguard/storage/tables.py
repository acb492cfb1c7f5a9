"""Rows of named fields from JSON, JSON Lines or a spreadsheet's text, told apart by content."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from steerguard.core import limits
from steerguard.core.errors import InputError
from steerguard.storage import files

_HEADER_WITHIN = 30


class Record(NamedTuple):
    """`fields` has normalised names. `place` says where the row stands, for messages."""

    place: str
    fields: dict[str, Any]


def field_name(name: object) -> str:
    """One spelling for "Answer Key", "answerKey" and "answer_key"."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def is_blank(value: Any) -> bool:
    return (
        value is None
        or value == []
        or value != value
        or (isinstance(value, str) and not value.strip())
    )


def read_records(path: Path, header_score: Callable[[Collection[str]], int]) -> list[Record]:
    """The file's rows, without the empty ones.

    A table's header is its earliest row with the best score above zero.
    """
    # Rows pasted from a chat come inside a code fence.
    text = re.sub(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", r"\1\2", files.read_text(path), flags=re.DOTALL)
    if not text.strip():
        raise InputError("the file is empty")
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(
        r"\s*(\{|\[\s*[{\]])", text
    )
    rows = _json_rows(text) if is_json else _table_rows(text, header_score)
    records = (record for record in rows if not all(map(is_blank, record.fields.values())))
    kept = list(itertools.islice(records, limits.TASK_ROWS + 1))
    if len(kept) > limits.TASK_ROWS:
        raise InputError(f"it has more than {limits.TASK_ROWS:,} rows, which is past the limit")
    if not kept:
        raise InputError("it has no rows")
    return kept


def record_of(place: str, row: Any) -> Record:
    if isinstance(row, str):
        return Record(place, {"prompt": row})
    if not isinstance(row, dict):
        raise InputError(
            f"{place}: a row must be an object with named fields, "
            f"and this is {json.dumps(row)[:40]}"
        )
    return Record(place, _named(place, list(row.items())))


def _named(place: str, pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if (
            (key := field_name(name))
            and fields.setdefault(key, value) != value
            and not is_blank(value)
        ):
            raise InputError(f"{place}: {name!r} stands twice, with different values")
    return fields


def _json_rows(text: str) -> Iterator[Record]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        for name, value in pairs if len(found) < len(pairs) else ():
            if found[name] != value:
                raise InputError(
                    f"from line {line}: {name!r} stands twice in one object, with different values"
                )
        return found

    decoder, start = (
        json.JSONDecoder(strict=False, object_pairs_hook=unique),
        re.compile(r"[^\s,\ufeff]"),
    )
    documents: list[tuple[str, Any]] = []
    at, line = 0, 1
    while (found := start.search(text, at)) and len(documents) <= limits.TASK_ROWS:
        line += text.count("\n", at, found.start())
        try:
            document, at = decoder.raw_decode(text, found.start())
        except (json.JSONDecodeError, RecursionError) as error:
            where, cause = (
                getattr(error, "lineno", line),
                getattr(error, "msg", "nested too deeply"),
            )
            raise InputError(f"line {where}: broken or cut JSON ({cause})") from None
        documents.append((f"line {line}", document))
        line += text.count("\n", found.start(), at)
    if len(documents) == 1 and (rows := _rows_within(documents[0][1])) is not None:
        documents = [(f"row {number}", row) for number, row in enumerate(rows, 1)]
    return (record_of(place, row) for place, row in documents if row is not None)


def _rows_within(document: Any) -> list[Any] | None:
    """The rows of a list, of a list wrapped in an object, or of an object of columns."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    if (
        len(lists) == len(document) > 1
        and len(set(map(len, lists.values()))) == 1
        and _has_scalars(lists)
    ):
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    tables = [name for name, value in lists.items() if all(isinstance(row, dict) for row in value)]
    if len(tables) > 1:
        raise InputError(f"it holds several lists of rows ({', '.join(tables)}); keep one")
    return lists[tables[0]] if tables else None


def _has_scalars(lists: dict[str, list[Any]]) -> bool:
    return any(not isinstance(value[0], dict) for value in lists.values())


def _table_rows(text: str, header_score: Callable[[Collection[str]], int]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.TASK_BYTES))
    best, separator, top = 0, ",", 0
    for candidate in ",\t;|":
        reader = csv.reader(io.StringIO(text[: 2**16]), delimiter=candidate, skipinitialspace=True)
        for index, cells in enumerate(itertools.islice(reader, _HEADER_WITHIN)):
            if (score := header_score([field_name(cell) for cell in cells])) > best:
                best, separator, top = score, candidate, index
    if not best:
        raise InputError(
            f"no row names the columns that are needed; "
            f"the first is {text.strip().splitlines()[0][:80]!r}"
        )
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    header = next(itertools.islice(reader, top, None))
    # A quote that never closes would swallow the rows below it without a word.
    if _ends_inside_quotes(text, separator):
        raise InputError(
            "a quoted cell never closes: the file is cut short, or a quotation mark is not doubled"
        )
    for number, cells in enumerate(reader, top + 2):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"row {number}: it has more cells than the header; "
                f"put quotes around text with {separator!r}"
            )
        if cells != header:
            yield Record(
                f"row {number}", _named(f"row {number}", list(zip(header, cells, strict=False)))
            )


def _ends_inside_quotes(text: str, separator: str) -> bool:
    *_, last = csv.reader(io.StringIO(text + "\nend"), delimiter=separator, skipinitialspace=True)
    return last != ["end"]
