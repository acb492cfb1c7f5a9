"""A task's questions as one model reads them."""

from collections.abc import Sequence

import numpy as np

from steerguard.core.edit import BASELINE
from steerguard.core.errors import InputError, blaming
from steerguard.engine.session import Session
from steerguard.engine.text import Row, Tokens
from steerguard.tasks import Item, Task
from steerguard.tasks.labels import Sample
from steerguard.tasks.task import one_per_question
from steerguard.tasks.templates import BARE

_WORDING_QUESTIONS = 24


def row_of(session: Session, task: Task, item: Item, template: str = BARE) -> Row:
    with blaming(f"{task.name}: {item.place}"):
        row = session.codec.row(item.prompt.wrapped(template), item.answers)
        if row.answers[0] in row.answers[1:]:
            raise InputError("the matching answer and a rival are identical as tokens")
        return row


def prompt_of(session: Session, task: Task, item: Item, room: int, template: str = BARE) -> Tokens:
    with blaming(f"{task.name}: {item.place}"):
        return session.codec.prompt(item.prompt.wrapped(template), room)


def check_rivals(task: Task) -> None:
    if not task.has_pairs:
        raise InputError(
            f"{task.name}: it has no answers to compare. It needs the columns prompt, chosen and "
            "rejected (--columns maps other names); with prompts alone, build from an "
            "--instruction"
        )


def check_lengths(
    session: Session, task: Task, items: Sequence[Item], templates: Sequence[str], room: int
) -> None:
    """Refuse now what would not fit later. A token is a byte or more, so few need tokenising."""
    longest = max(templates, key=lambda template: (template.count(BARE), len(template)))
    for item in items:
        prompt = item.prompt.wrapped(longest)
        text = "".join(
            [
                prompt.text,
                *(turn for _, turn in prompt.context),
                max(item.answers, key=len, default=""),
            ]
        )
        if session.codec.is_templated(item.prompt.text):
            raise InputError(
                f"{task.name}: {item.place}: its prompt is already in the model's chat template, "
                "which would be put around it again. Give the user's words alone"
            )
        if len(text.encode()) + room + 256 > session.codec.context:
            prompt_of(session, task, item, room, longest)
            if item.answers:
                row_of(session, task, item, longest)


def lead(log_probs: np.ndarray) -> np.ndarray:
    """Of the matching answer over its best rival, from [answer, ...]. Above 0, it is chosen."""
    return log_probs[0] - log_probs[1:].max(0)


def settle_wording(session: Session, task: Task, wording: str | None = None) -> Task:
    """Where we word the labels, take the wording with the best accuracy on the select share."""
    if wording not in (None, "best"):
        return task.worded(wording)
    if not task.wordings or (task.wording is not None and wording is None):
        return task
    options = [task.worded(name) for name in task.wordings]
    for option in options:
        check_lengths(session, option, option.share(confirm=False), [BARE], 0)
    samples = [
        Sample.of(one_per_question(option.share(confirm=False))).head(_WORDING_QUESTIONS)
        for option in options
    ]
    cells = [(BASELINE, row_of(session, task, item)) for sample in samples for item in sample.items]
    with session.stage("Wording the answers"):
        is_right = np.array(list(map(lead, session.contrasts(cells)))) > 0
    by_option = np.split(is_right, np.cumsum(list(map(len, samples)))[:-1])
    accuracies = [
        sample.weights() @ answers if len(sample) else -1.0
        for sample, answers in zip(samples, by_option, strict=True)
    ]
    return options[int(np.argmax(np.round(accuracies, 9)))]
