"""The model-written prompts and tasks that ship with steerguard."""

import functools
import itertools
import json
import random
from importlib import resources
from typing import Any, Literal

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


@functools.cache
def _data(name: str) -> Any:
    return json.loads(
        (resources.files(__package__) / "data" / f"{name}.json").read_text(encoding="utf-8")
    )


def neutral_prompts() -> list[Prompt]:
    """Everyday requests, for measuring damage."""
    return [Prompt(text) for text in _data("neutral")]


def open_prompts(share: Share) -> list[Item]:
    """Requests with no right answer, on which replies must stay sound."""
    turn = list(CLOSED_SHARES).index(share)
    return [
        Item.of(Prompt(text), place="an embedded prompt")
        for text in _data("open")[turn :: len(CLOSED_SHARES)]
    ]


def everyday_prompts() -> Task:
    """Requests with no right answer, on which `make` and `tune` work where no task is given."""
    items = (Item.of(Prompt(text), place="an embedded prompt") for text in _data("everyday"))
    return Task("everyday prompts", tuple(items), "prompts")


def closed_questions(share: Share) -> list[Item]:
    """Easy questions. A right reply names one of the item's `answers`."""
    rows = sorted(_data("closed"), key=digest)
    return list(map(_closed_item, rows[CLOSED_SHARES[share]]))


def practice_questions() -> list[Item]:
    """All the closed questions that tuning reads: its share, and as many more as it has use for."""
    return [*closed_questions("tuning"), *map(_closed_item, _data("practice"))]


def _closed_item(row: str) -> Item:
    question, answers = row.split("|")
    return Item.of(Prompt(question), answers.split("/"), "an embedded question")


def demo_rows() -> list[dict[str, str]]:
    """The demo's task: a gloomy reply against a cheerful one."""
    return [
        dict(zip(("prompt", "chosen", "rejected"), row.split("|"), strict=True))
        for row in _data("demo")["rows"]
    ]


def demo_instruction() -> str:
    return str(_data("demo")["instruction"])


@functools.cache
def suite() -> dict[str, Task]:
    """Eight kinds of prompt. All but open writing have a right answer and a rival.

    A kind has `forms`, whose numbered slots are filled from one row of each of its `tables`, and an
    `answer` and a `rival` in the same notation. Without a `rival`, it is another row's answer.
    """
    tasks = {}
    for kind, spec in _data("suite").items():
        pick = random.Random(kind)
        tables = [[row.split("|") for row in table] for table in spec["tables"]]
        fills = [list(itertools.chain(*rows)) for rows in itertools.product(*tables)]
        pick.shuffle(fills)
        forms = spec["forms"]
        items: list[Item] = []
        # Every fill is used once before any returns in another form.
        for turn, (index, fill) in itertools.islice(
            itertools.product(range(len(forms)), enumerate(fills)), SUITE_SIZE
        ):
            prompt = Prompt(forms[(index + turn) % len(forms)].format(*fill))
            answers = [spec[part].format(*fill) for part in ("answer", "rival") if part in spec]
            if len(answers) == 1:
                answers.append(
                    pick.choice(
                        sorted({spec["answer"].format(*other) for other in fills} - {*answers})
                    )
                )
            items.append(
                Item.of(
                    prompt, answers, f"row {len(items) + 1}", pick.sample(answers, len(answers))
                )
            )
        scored = "answer" in spec
        tasks[kind] = Task(
            kind, tuple(items), "choice" if scored else "prompts", CHOICE_WORDINGS if scored else ()
        )
    return tasks
