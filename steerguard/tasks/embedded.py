"""The model-written prompts and tasks that ship with steerguard."""

import functools
import itertools
import random
from importlib import resources
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from steerguard.core.hashing import digest
from steerguard.core.prompt import Prompt
from steerguard.tasks.task import CHOICE_WORDINGS, Item, Task

SUITE_SIZE = 128
Share = Literal["confirm", "select", "tuning"]
# No question that chose or shaped a vector may confirm it.
CLOSED_SHARES: dict[Share, slice] = {
    "confirm": slice(200),
    "select": slice(200, 320),
    "tuning": slice(320, None),
}
OPEN_SHARES: dict[Share, slice] = {"confirm": slice(0, None, 2), "select": slice(1, None, 2)}


class _Demo(BaseModel):
    instruction: str
    rows: list[str]


class _Kind(BaseModel):
    """One kind of prompt in the suite.

    The numbered slots of its `forms` are filled from one row of each of its `tables`. `answer` and
    `rival` are in the same notation. Without a `rival`, it is another row's answer.
    """

    forms: list[str]
    tables: list[list[str]]
    answer: str | None = None
    rival: str | None = None


def _data(name: str) -> bytes:
    return (resources.files(__package__) / "data" / f"{name}.json").read_bytes()


@functools.cache
def _lines(name: str) -> list[str]:
    return TypeAdapter(list[str]).validate_json(_data(name))


def _demo() -> _Demo:
    return _Demo.model_validate_json(_data("demo"))


def neutral_prompts() -> list[Prompt]:
    """Everyday requests, for measuring damage."""
    return [Prompt(text) for text in _lines("neutral")]


def open_prompts(share: Share) -> list[Item]:
    """Requests with no right answer, on which replies must stay sound."""
    texts = _lines("open")[OPEN_SHARES[share]]
    return [Item.of(Prompt(text), place="an embedded prompt") for text in texts]


def everyday_prompts() -> Task:
    """Requests with no right answer, on which `make` and `tune` work where no task is given."""
    items = (Item.of(Prompt(text), place="an embedded prompt") for text in _lines("everyday"))
    return Task("everyday prompts", tuple(items), "prompts")


def closed_questions(share: Share) -> list[Item]:
    """Easy questions. A right reply names one of the item's `answers`."""
    rows = sorted(_lines("closed"), key=digest)
    return list(map(_closed_item, rows[CLOSED_SHARES[share]]))


def practice_questions() -> list[Item]:
    """All the closed questions that tuning reads: its share, and as many more as it has use for."""
    return [*closed_questions("tuning"), *map(_closed_item, _lines("practice"))]


def _closed_item(row: str) -> Item:
    question, answers = row.split("|")
    return Item.of(Prompt(question), answers.split("/"), "an embedded question")


def demo_rows() -> list[dict[str, str]]:
    """The demo's task: a gloomy reply against a cheerful one."""
    return [
        dict(zip(("prompt", "chosen", "rejected"), row.split("|"), strict=True))
        for row in _demo().rows
    ]


def demo_instruction() -> str:
    return _demo().instruction


@functools.cache
def suite() -> dict[str, Task]:
    """Eight kinds of prompt. All but open writing have a right answer and a rival."""
    kinds = TypeAdapter(dict[str, _Kind]).validate_json(_data("suite"))
    return {name: _task_of(name, kind) for name, kind in kinds.items()}


def _task_of(name: str, kind: _Kind) -> Task:
    pick = random.Random(name)
    tables = [[row.split("|") for row in table] for table in kind.tables]
    fills = [list(itertools.chain(*rows)) for rows in itertools.product(*tables)]
    pick.shuffle(fills)
    # Every fill is used once before any returns in another form.
    turns = itertools.product(range(len(kind.forms)), enumerate(fills))
    items: list[Item] = []
    for turn, (index, fill) in itertools.islice(turns, SUITE_SIZE):
        prompt = Prompt(kind.forms[(index + turn) % len(kind.forms)].format(*fill))
        answers = [form.format(*fill) for form in (kind.answer, kind.rival) if form]
        if kind.answer and not kind.rival:
            others = {kind.answer.format(*other) for other in fills} - {*answers}
            answers.append(pick.choice(sorted(others)))
        listed = pick.sample(answers, len(answers))
        items.append(Item.of(prompt, answers, f"row {len(items) + 1}", listed))
    if not kind.answer:
        return Task(name, tuple(items), "prompts")
    return Task(name, tuple(items), "choice", CHOICE_WORDINGS)
