"""Judges that are rules: a word list, the answer that a reply gives, or the user's function."""

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from steerguard.core.errors import InputError, first_line
from steerguard.evaluation.judges.base import EVEN, Judge, Said
from steerguard.tasks.parsing import judge
from steerguard.tasks.task import Form

# On a scale of the user's own, a reply must outscore this share of the unsteered ones.
USUAL_SHARE = 0.95


class WordList(Judge):
    """1 if the reply uses any of the words or phrases, whole and in any case, else 0."""

    unit = "share of replies"
    is_rule = True

    def __init__(self, words: Iterable[str]) -> None:
        self.words = sorted({word.strip().casefold() for word in words} - {""})
        if isinstance(words, str) or not self.words:
            raise InputError("a word list needs a list of one or more words")
        self.name = f"words: {', '.join(self.words)}"
        self._pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, self.words))})(?!\w)")

    def __call__(self, prompt: str, reply: str) -> float:
        return float(bool(self._pattern.search(reply.casefold())))

    def values(self, replies: Sequence[Said]) -> list[float]:
        return [self(reply.item.prompt.text, reply.text) for reply in replies]

    def subject_weights(self, words: Sequence[str]) -> np.ndarray:
        return np.array([self("", word) for word in words])


class ExtractedAnswer(Judge):
    """1 if the answer that the reply gives is the matching one, else 0."""

    name = "extracted"
    unit = "share of replies"
    is_rule = True

    def __init__(self, form: Form = "choice") -> None:
        self._form = form

    def values(self, replies: Sequence[Said]) -> list[float]:
        return [float(bool(judge(text, item.answers, self._form))) for item, text in replies]


class Function(Judge):
    """The user's f(prompt, reply). Values from 0 to 1 are read as probabilities."""

    unit = "readout units"
    is_rule = True

    def __init__(self, function: Callable[[str, str], float]) -> None:
        self._function = function
        title = getattr(function, "__name__", type(function).__name__)
        self.name = f"function: {title} {_code_digest(function)}".strip()

    def values(self, replies: Sequence[Said]) -> list[float]:
        return [self._value(item.prompt.text, text) for item, text in replies]

    def bar(self, unsteered: np.ndarray) -> float:
        if ((unsteered >= 0) & (unsteered <= 1)).all():
            return EVEN
        return math.nextafter(float(np.quantile(unsteered, USUAL_SHARE)), math.inf)

    def _value(self, prompt: str, reply: str) -> float:
        try:
            value = float(self._function(prompt, reply))
        except Exception as error:  # the user's own code
            raise InputError(
                f"the readout, called as f(prompt, reply), failed on {reply[:60]!r} "
                f"({type(error).__name__}: {first_line(error)})"
            ) from error
        if not math.isfinite(value):
            raise InputError(
                f"the readout gave {value} for the reply {reply[:60]!r}; "
                "it must give a finite number"
            )
        return value


def _code_digest(function: object) -> str:
    code = getattr(function, "__code__", None)
    if code is None:
        return ""
    constants = [value for value in code.co_consts if isinstance(value, str | int | float)]
    return hashlib.sha256(code.co_code + repr((constants, code.co_names)).encode()).hexdigest()[:8]
