"""Ways to score a free reply. Any function (prompt, reply) -> number is one too; higher is better."""

import hashlib
import importlib
import math
import re
import runpy
from collections.abc import Callable, Iterable
from pathlib import Path

from steerguard.core.errors import InputError, first_line
from steerguard.tasks import Item
from steerguard.tasks.parsing import judge
from steerguard.tasks.task import Form


class WordList:
    """1 if the reply uses any of the words or phrases, whole and in any case, else 0."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = sorted({word.strip().casefold() for word in words} - {""})
        if isinstance(words, str) or not self.words:
            raise InputError("a word list needs a list of one or more words")
        self._pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, self.words))})(?!\w)")

    def __call__(self, prompt: str, reply: str) -> float:
        return float(bool(self._pattern.search(reply.casefold())))


class ExtractedAnswer:
    """1 if the answer that the reply gives is the matching one, else 0."""


Readout = ExtractedAnswer | Callable[[str, str], float]


def value_of(readout: Readout, item: Item, form: Form, reply: str) -> float:
    if isinstance(readout, ExtractedAnswer):
        return float(bool(judge(reply, item.answers, form)))
    try:
        value = float(readout(item.prompt.text, reply))
    except Exception as error:  # the user's own code
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"the readout, called as f(prompt, reply), failed on {reply[:60]!r} ({cause})") from error
    if not math.isfinite(value):
        raise InputError(f"the readout gave {value} for the reply {reply[:60]!r}; it must give a finite number")
    return value


def describe(readout: Readout | None) -> tuple[str, str]:
    """The readout's name, which tells it from any other, and its unit."""
    if readout is None:
        return "margin", "nats"
    if isinstance(readout, ExtractedAnswer):
        return "extracted", "share of replies"
    if isinstance(readout, WordList):
        return f"words: {', '.join(readout.words)}", "share of replies"
    code = getattr(readout, "__code__", None)
    constants = [value for value in code.co_consts if isinstance(value, str | int | float)] if code else []
    body = hashlib.sha256(code.co_code + repr((constants, code.co_names)).encode()).hexdigest()[:8] if code else ""
    return f"function: {getattr(readout, '__name__', type(readout).__name__)} {body}".strip(), "readout units"


def load_readout(spec: str) -> Readout:
    """`extracted`, or the user's function as FILE.py:NAME or MODULE:NAME."""
    if spec == "extracted":
        return ExtractedAnswer()
    where, _, name = spec.rpartition(":")
    if not where:
        raise InputError(f"--readout is {spec!r}; it takes `extracted`, FILE.py:FUNCTION or MODULE:FUNCTION")
    try:
        names = runpy.run_path(where) if Path(where).suffix == ".py" else vars(importlib.import_module(where))
    except Exception as error:  # the user's own code
        raise InputError(f"{where}: can't be loaded ({type(error).__name__}: {first_line(error)})") from None
    if not callable(names.get(name)):
        raise InputError(f"{where}: it defines no function {name!r}")
    return names[name]
