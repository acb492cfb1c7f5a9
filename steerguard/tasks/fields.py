"""Read one field of a row as text, a prompt, or a list of choices."""

import ast
import contextlib
import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from steerguard.core.errors import InputError
from steerguard.core.prompt import Prompt, read_turns
from steerguard.storage.tables import field_name, is_blank


def clean(text: str) -> str:
    if re.search(r"[\ud800-\udfff]", text):
        raise InputError("its text holds half of a character (a lone surrogate)")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\xa0", " ")).strip()


def unpacked(value: Any) -> Any:
    """A list or an object that a spreadsheet cell holds as text, in JSON or as Python prints it."""
    if isinstance(value, str) and value.strip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value.strip())
    return value


def required(fields: Mapping[str, Any], name: str) -> Any:
    if is_blank(fields.get(name)):
        raise InputError(f"`{name}` is missing or empty")
    return fields[name]


def as_text(value: Any, name: str) -> str:
    if _is_messages(value):  # preference data often gives a reply as a conversation
        value = read_turns(unpacked(value))[-1][1]
    if not isinstance(value, str | int | float) or is_blank(value):
        raise InputError(f"`{name}` must be text, and is {json.dumps(value, default=str)[:40]}")
    return clean(str(value))


def text_of(fields: Mapping[str, Any], name: str) -> str:
    return as_text(required(fields, name), name)


def prompt_of(fields: Mapping[str, Any], name: str) -> Prompt:
    value = required(fields, name)
    prompt = Prompt.of(unpacked(value)) if _is_messages(value) else Prompt(as_text(value, name))
    if not prompt.text.strip():
        raise InputError(f"`{name}` is missing or empty")
    return Prompt(clean(prompt.text), tuple((role, clean(text)) for role, text in prompt.context))


def choices_of(value: Any) -> tuple[list[str], list[str]]:
    """The choices' texts, and their labels where the file gives any."""
    value, labels = unpacked(value), []
    if isinstance(value, Mapping):
        named = {field_name(name): part for name, part in value.items()}
        value, labels = (named["text"], named.get("label", [])) if "text" in named else (list(value.values()), [*value])
    elif isinstance(value, str):
        separator = next((mark for mark in ("\n", "|", ";", ",") if mark in value.strip()), "|")
        value = value.strip().split(separator)
    if not isinstance(value, list | tuple) or len(value) < 2:
        raise InputError("`choices` must list two or more, as a JSON list or separated by |")
    if all(isinstance(part, Mapping) and "text" in part for part in value):
        value, labels = [part["text"] for part in value], [part["label"] for part in value if "label" in part]
    return [as_text(part, "choices") for part in value], [str(label).strip() for label in labels]


def truth_of(value: Any, name: str) -> bool:
    word = re.sub(r"\.0$", "", str(value).strip().casefold())
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise InputError(f"`{name}` must be true or false (1 or 0), and is {value!r}")
    return word in ("true", "yes", "1")


def _is_messages(value: Any) -> bool:
    value = unpacked(value)
    if not isinstance(value, list) or not value or not isinstance(value[0], Mapping):
        return False
    return bool({"role", "from"} & {field_name(name) for name in value[0]})
