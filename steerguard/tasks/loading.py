"""From a file, a benchmark's name, a hub data set or rows in memory, to a checked task."""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from steerguard.core import limits
from steerguard.core.errors import InputError, blaming, first_line
from steerguard.storage import files
from steerguard.storage.tables import Record, field_name, is_blank, read_records, record_of
from steerguard.tasks import shapes
from steerguard.tasks.fields import clean, text_of
from steerguard.tasks.task import Item, Task

TaskLike = Task | files.PathLike | Iterable[Mapping[str, Any] | str]
SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")

BENCHMARKS = {
    "aqua": "deepmind/aqua_rat:raw:test",
    "arc_challenge": "allenai/ai2_arc:ARC-Challenge:test",
    "arc_easy": "allenai/ai2_arc:ARC-Easy:test",
    "boolq": "google/boolq::validation",
    "commonsenseqa": "tau/commonsense_qa::validation",
    "gsm8k": "openai/gsm8k:main:test",
    "humaneval": "openai/openai_humaneval::test",
    "logiqa": "EleutherAI/logiqa@refs/convert/parquet::test",
    "openbookqa": "allenai/openbookqa:main:test",
    "piqa": "baber/piqa::validation",
    "qasc": "allenai/qasc::validation",
    "rte": "nyu-mll/glue:rte:validation",
    "sst2": "nyu-mll/glue:sst2:validation",
    "strategyqa": "ChilleD/StrategyQA::test",
}


def load_task(
    source: TaskLike,
    columns: Mapping[str, str] | None = None,
    system: str | None = None,
    data: files.PathLike | None = None,
) -> Task:
    """Read a task.

    `source` is a file, a benchmark's name, `hf:OWNER/NAME[:CONFIG[:SPLIT]]`, or rows. `columns` maps our column names
    to the file's. `system` is a system prompt for rows without one. `data` is a folder that holds benchmarks as
    NAME.jsonl, in place of the hub.
    """
    if isinstance(source, Task):
        return source
    mapping = {field_name(ours): field_name(theirs) for ours, theirs in (columns or {}).items()}
    mapping = {
        next((n for n, known in shapes.ALIASES.items() if ours in known), ours): c for ours, c in mapping.items()
    }
    if unknown := set(mapping) - set(shapes.ALIASES):
        raise InputError(f"--columns maps {unknown.pop()!r}; it takes {', '.join(shapes.ALIASES)}")
    if not isinstance(source, str | os.PathLike):
        with blaming("the task"):
            return _task("the task", _records(source), mapping, system)
    name = os.fspath(source)
    if (benchmark := name.lower().replace("-", "_")) in BENCHMARKS and not Path(name).is_file():
        source = Path(data) / f"{benchmark}.jsonl" if data else f"hf:{BENCHMARKS[benchmark]}"
    with blaming(source):
        if str(source).startswith("hf:"):
            records = _records(_hub_rows(str(source)))
        elif Path(source).suffix.lower() == ".txt" and not _looks_like_table(Path(source), mapping):
            records = _records(files.read_text(Path(source)).splitlines())
        else:
            records = read_records(Path(source), lambda names: _header_score(names, mapping))
        return _task(name, records, mapping, system)


def load_tasks(sources: Iterable[TaskLike], data: files.PathLike | None = None) -> dict[str, Task]:
    """Several tasks by short name. A folder stands for the task files in it."""
    tasks: dict[str, Task] = {}
    for source in sources:
        inside: list[Any] = [source]
        if isinstance(source, str | os.PathLike) and Path(source).is_dir():
            inside = sorted(path for path in Path(source).iterdir() if path.suffix.lower() in SUFFIXES)
            if not inside:
                raise InputError(f"{source}: the folder has no task file")
        for task in (load_task(one, data=data) for one in inside):
            stem = Path(task.name).stem
            names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
            tasks[next(name for name in names if name not in tasks)] = task
    return tasks


def _header_score(names: Any, mapping: Mapping[str, str]) -> int:
    shape = shapes.shape_of(names, mapping)
    return 0 if shape is None else len(shape.needs) + len(shapes.sources(names, mapping))


def _looks_like_table(path: Path, mapping: Mapping[str, str]) -> bool:
    """A .txt file is one prompt a line, unless it is a spreadsheet's tab-separated export or JSON Lines."""
    lines = files.read_text(path).strip().splitlines()[:30]
    headed = any(_header_score([field_name(cell) for cell in line.split("\t")], mapping) > 2 for line in lines)
    return headed or not lines or lines[0].startswith("{")


def _records(rows: Iterable[Any]) -> list[Record]:
    records = []
    for number, row in enumerate(rows, 1):
        limits.check("rows", number, limits.TASK_ROWS)
        if not is_blank(row):
            records.append(record_of(f"row {number}", dict(row) if isinstance(row, Mapping) else row))
    if not records:
        raise InputError("it has no rows")
    return records


def _hub_rows(source: str) -> Iterable[Any]:
    try:
        import datasets
    except ImportError:
        raise InputError(
            "hub data sets need the `datasets` extra: pip install '.[datasets]' in steerguard's folder"
        ) from None
    repository, config, split, *_ = [*source.removeprefix("hf:").split(":"), "", ""]
    repository, _, revision = repository.partition("@")
    try:
        return datasets.load_dataset(repository, config or None, split=split or "train", revision=revision or None)
    except Exception as error:  # the hub and each of its file formats have errors of their own
        raise InputError(f"the data set can't be loaded ({first_line(error)})") from None


def _task(name: str, records: list[Record], mapping: Mapping[str, str], system: str | None) -> Task:
    columns = list(dict.fromkeys(column for record in records for column in record.fields))
    if missing := set(mapping.values()) - set(columns):
        raise InputError(f"it has no column {missing.pop()!r}; its columns are {', '.join(columns)}")
    shape, sources = shapes.shape_of(columns, mapping), shapes.sources(columns, mapping)
    lone = {"chosen", "rejected", "choices"} & set(sources)
    if shape is None or (shape.form != "choice" and lone):
        raise InputError(
            f"its columns ({', '.join(columns)}) fit no known shape. It needs prompt, chosen and rejected; or "
            "question, choices and answer; or a mapping such as --columns prompt=text,chosen=good,rejected=bad"
        )
    drafts = []
    for place, fields in records:
        with blaming(place):
            general = {
                ours: next((fields[c] for c in own if not is_blank(fields.get(c))), None)
                for ours, own in sources.items()
            }
            draft = shape.read({**fields, **general})
            own = system if is_blank(general.get("system")) else text_of(general, "system")
            if own and not any(role == "system" for role, _ in draft.prompt.context):
                context = (("system", clean(own)), *draft.prompt.context)
                draft = replace(draft, prompt=replace(draft.prompt, context=context))
            drafts.append(draft)
    places = [record.place for record in records]
    if drafts[0].options:
        for index, right in enumerate(shapes.right_options(drafts, places)):
            options = drafts[index].options
            # A published benchmark may repeat an option, and its users can't mend that.
            rivals = [o for i, o in enumerate(options) if i != right and not (shape.ours and o == options[right])]
            answers = [options[right], *dict.fromkeys(rivals or options[:1])]
            drafts[index] = replace(drafts[index], answers=answers, options=list(dict.fromkeys(options)))
    items = []
    for place, draft in zip(places, drafts, strict=True):
        if draft.answers[:1] and draft.answers[0] in draft.answers[1:]:
            raise InputError(f"{place}: the matching answer and a rival are identical ({draft.answers[0][:60]!r})")
        items.append(Item.of(draft.prompt, draft.answers, place, draft.options))
    if shape.form in ("open", "code"):
        items = _with_rivals(items)
    wordings = shape.wordings if all(len(item.options) <= 26 for item in items) else ()
    return Task(name, tuple(items), shape.form, wordings, None if shape.ours and wordings else "as given")


def _with_rivals(items: list[Item]) -> list[Item]:
    """Give an open answer a wrong one: the next different answer in its own share, in hash order."""
    rivals = {}
    for confirm in (False, True):
        ring = sorted((item for item in items if item.confirms == confirm), key=lambda item: (item.key, item.answers))
        answers = list(dict.fromkeys(item.answers[0] for item in ring))
        following = dict(zip(answers, answers[1:] + answers[:1], strict=True))
        rivals.update({item: following[item.answers[0]] for item in ring if len(answers) > 1})
    return [replace(item, answers=(*item.answers, rivals[item])) if item in rivals else item for item in items]
