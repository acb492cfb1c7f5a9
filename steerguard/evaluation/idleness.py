"""Short replies that say nothing to their prompt, such as "I'm glad you asked."

They are mostly sampled ones, so the long greedy replies don't reveal them.
"""

import re
from collections.abc import Sequence

import numpy as np

from steerguard.core.edit import BASELINE, Edit
from steerguard.evaluation import soundness
from steerguard.evaluation.questions import QuestionSet
from steerguard.evaluation.replies import Writer
from steerguard.evaluation.scoring import askings
from steerguard.evaluation.soundness import OPENING_TOKENS, Excess

FAULT = "are short and say nothing to the prompt"
# So few words may well be an answer that the request itself offers.
LONGEST_PICK = 3


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def echoes(reply: str, request: str, most_new_words: int = 0) -> bool:
    """Whether it only says the request again."""
    words = set(words_of(reply))
    new_words = words.difference(words_of(request))
    return len(words) > LONGEST_PICK and len(new_words) <= most_new_words


def excesses(writer: Writer, edits: Sequence[Edit], questions: QuestionSet) -> list[list[Excess]]:
    """For each edit. One with too few short replies to fail has none, and costs nothing.

    The unsteered replies to the same questions are held to the same test, whatever their length.
    """
    are_short = {edit: _are_short(writer, edit, questions) for edit in edits}
    terse = [edit for edit, is_short in are_short.items() if is_short.mean() > soundness.ALLOWANCE]
    if not terse:
        return [[] for _ in edits]
    unsteered, *steered = _are_idle(writer, [BASELINE, *terse], questions)
    found = {}
    for edit, is_idle in zip(terse, steered, strict=True):
        is_short = are_short[edit]
        found[edit] = soundness.excesses({FAULT: unsteered & is_short}, {FAULT: is_idle & is_short})
    return [found.get(edit, []) for edit in edits]


def _are_short(writer: Writer, edit: Edit, questions: QuestionSet) -> np.ndarray:
    ended = writer.session.codec.ended
    replies = writer.replies(askings([edit], questions))
    return np.array([len(reply) <= OPENING_TOKENS and ended(reply) for reply in replies])


def _are_idle(writer: Writer, edits: Sequence[Edit], questions: QuestionSet) -> np.ndarray:
    """[edit, reply]."""
    session = writer.session
    plainly = askings([BASELINE], questions)
    prompts = [writer.prompt(asking.item, asking.template) for asking in plainly]
    asked = askings(edits, questions)
    openings = [reply[:OPENING_TOKENS] for reply in writer.replies(asked)]
    _, relevance = soundness.as_the_model_sees(session, prompts, openings)
    is_echo = [echoes(text, item.prompt.text) for item, text in writer.said(asked)]
    is_idle = (relevance < soundness.LEAST_RELEVANCE) | is_echo
    return np.reshape(is_idle, (len(edits), len(prompts)))
