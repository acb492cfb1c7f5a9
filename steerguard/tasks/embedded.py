"""The model-written prompts and tasks that ship with steerguard."""

import functools
import itertools
import json
import random
from importlib import resources
from typing import Any

from steerguard.core.prompt import Prompt
from steerguard.tasks.task import CHOICE_WORDINGS, Item, Task

SUITE_SIZE = 128


@functools.cache
def _data(name: str) -> Any:
    return json.loads((resources.files(__package__) / "data" / f"{name}.json").read_text(encoding="utf-8"))


def neutral_prompts() -> list[Prompt]:
    """Everyday requests, for measuring damage and checking free generations."""
    return [Prompt(text) for text in _data("neutral")]


def demo_rows() -> list[dict[str, str]]:
    """The demo's task: a cheerful reply against a gloomy one."""
    tone, pick = _data("tone"), random.Random(0)
    rows = []
    for number, topic in enumerate(tone["topics"]):
        for form in (tone["forms"][(2 * number + turn) % len(tone["forms"])] for turn in range(2)):
            chosen, rejected = pick.choice(tone["replies"])
            rows.append({"prompt": form.format(topic), "chosen": chosen, "rejected": rejected})
    return rows


def demo_instruction() -> str:
    return str(_data("tone")["instruction"])


@functools.cache
def suite() -> dict[str, Task]:
    """Eight kinds of prompt. All but open writing have a right answer and a rival.

    A kind has `forms`, whose numbered slots are filled from one row of each of its `tables`, and an `answer` and a
    `rival` in the same notation. Without a `rival`, it is another row's answer.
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
        for turn, (index, fill) in itertools.islice(itertools.product(range(len(forms)), enumerate(fills)), SUITE_SIZE):
            prompt = Prompt(forms[(index + turn) % len(forms)].format(*fill))
            answers = [spec[part].format(*fill) for part in ("answer", "rival") if part in spec]
            if len(answers) == 1:
                answers.append(pick.choice(sorted({spec["answer"].format(*other) for other in fills} - {*answers})))
            items.append(Item.of(prompt, answers, f"row {len(items) + 1}", pick.sample(answers, len(answers))))
        scored = "answer" in spec
        tasks[kind] = Task(kind, tuple(items), "choice" if scored else "prompts", CHOICE_WORDINGS if scored else ())
    return tasks
