"""The judge that a user names, in text or in Python."""

import importlib
import re
import runpy
from collections.abc import Callable
from pathlib import Path

from steerguard.core.errors import InputError, first_line
from steerguard.evaluation.judges.base import Judge
from steerguard.evaluation.judges.classifiers import Claim, Classifier
from steerguard.evaluation.judges.endpoint import Endpoint
from steerguard.evaluation.judges.rules import ExtractedAnswer, Function, WordList

JudgeLike = Judge | str | Callable[[str, str], float]

_FORMS = (
    "MODEL:LABEL, claim:TEXT, nli:MODEL:TEXT, 'URL QUESTION', words:A,B, FILE.py:FUNCTION, "
    "MODULE:FUNCTION or extracted"
)


def as_judge(given: JudgeLike | None) -> Judge | None:
    if given is None or isinstance(given, Judge):
        return given
    if isinstance(given, str):
        return _named(given.strip())
    if callable(given):
        return Function(given)
    raise InputError(f"a judge is a function of (prompt, reply), or text such as {_FORMS}")


def recorded_judge(name: str) -> Judge | None:
    """The judge that a record names. No code is run, and no address called, on a file's word."""
    if name == ExtractedAnswer.name or name.startswith(("classifier:", "nli:")):
        return _named(name)
    return None


def _named(text: str) -> Judge:
    if re.match(r"https?://", text, re.IGNORECASE):
        url, _, question = text.partition(" ")
        return Endpoint(url, question)
    kind, _, rest = text.partition(":")
    match kind.casefold():
        case "extracted" if not rest:
            return ExtractedAnswer()
        case "words":
            return WordList(rest.split(","))
        case "classifier":
            model, _, label = rest.rpartition(":")
            return Classifier(model, label)
        case "claim":
            return Claim(rest)
        case "nli":
            model, colon, claim = rest.partition(":")
            names_model = colon and (" " not in model or _is_model_folder(model))
            return Claim(claim, model) if names_model else Claim(rest)
    where, _, name = text.rpartition(":")
    if not where or not name:
        # It is not quoted, since a mistyped URL may hold a key.
        raise InputError(f"this names no judge; write {_FORMS}")
    if where.endswith(".py") or ("/" not in where and not _is_model_folder(where)):
        return Function(_function(where, name))
    return Classifier(where, name.strip())


def _is_model_folder(name: str) -> bool:
    return (Path(name) / "config.json").is_file()


def _function(where: str, name: str) -> Callable[[str, str], float]:
    try:
        is_file = where.endswith(".py")
        names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
    except Exception as error:  # the user's own code
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"{where}: can't be loaded ({cause})") from None
    if not callable(names.get(name)):
        raise InputError(f"{where}: it defines no function {name!r}")
    return names[name]
