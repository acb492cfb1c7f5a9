"""Lay messages out with a model's chat template, up to the place where its answer stands."""

import datetime
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from steerguard.core.errors import InputError, first_line
from steerguard.core.hashing import digest
from steerguard.core.prompt import TemplateArgs, TemplateValue, Turn

# Templates that print today's date get this one, Llama 3's own default, so that a run repeats.
DATE = datetime.datetime(2024, 7, 26)
DATE_CODES = [f"%{code}" for code in "aAbBcdHIjmMpSwxXyYzZ"]
DATE_TEXTS = {"%-d": "26", "%-m": "7", **{code: DATE.strftime(code) for code in DATE_CODES}}
# A template can't be handed a function, so this macro stands in for transformers' own.
FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{code}', '{text}')" for code, text in DATE_TEXTS.items())
    + " }}{% endmacro %}"
)
# The names under which templates take the switch.
THINKING_SWITCHES = ("enable_thinking", "thinking")
OPEN_THOUGHT = re.compile(r"([<\[])([\w:]*(?:think|thought|reason)\w*[>\]])\s*$", re.IGNORECASE)
# apply_chat_template would take these for itself.
RESERVED_ARGS = frozenset(
    [
        "conversation",
        "messages",
        "tokenize",
        "chat_template",
        "add_generation_prompt",
        "continue_final_message",
        "return_dict",
        "return_tensors",
        "padding",
        "truncation",
        "max_length",
    ]
)
# Text that no template writes itself.
MARKER = "STEERGUARD7MARKER"


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: TemplateArgs) -> None:
        if reserved := RESERVED_ARGS & arguments.keys():
            raise InputError(f"{min(reserved)} can't be given as a template argument")
        for name, value in arguments.items():
            if not isinstance(value, TemplateValue):
                raise InputError(f"the template argument {name} must be text, a number or a bool")
        self._tokenizer = tokenizer
        self._given = dict(sorted(arguments.items()))
        self._thinks = any(arguments.get(switch) for switch in THINKING_SWITCHES)
        switches = dict.fromkeys(THINKING_SWITCHES, self._thinks)
        self._arguments: dict[str, object] = {**switches, **arguments}
        source = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        if "strftime_now" in source:
            self._arguments["chat_template"] = FIXED_CLOCK + source

    @cached_property
    def name(self) -> str:
        """It changes with the template, and with anything that we add to it."""
        parts = [self._tokenizer.chat_template]
        turns = [("user", MARKER)]
        ours = self.before_answer(turns)
        if self._given or ours != self._render(turns, prompting=True, arguments={}):
            parts += [self._given, ours]
        return f"chat:{digest(*parts)[:12]}"

    def before_reply(self, turns: Sequence[Turn]) -> str:
        """The text that a free reply follows. Only if it was asked for does the model think."""
        opening = self._render(self._fitted(turns), prompting=True)
        if self._thinks:
            return opening
        before_answer = self.before_answer(turns)
        # A space belongs to the token after it.
        return opening if before_answer == opening else before_answer.rstrip(" ")

    def before_answer(self, turns: Sequence[Turn]) -> str:
        """The text that the answer follows in a finished turn: past any thought or channel name."""
        turns = self._fitted(turns)
        opening = self._render(turns, prompting=True)
        thought = OPEN_THOUGHT.search(opening)
        unopened = opening[: thought.start()].rstrip() if thought else opening
        finished = self._finished(turns).rpartition(MARKER)[0]
        # Some templates rewrite earlier turns once they are no longer the last.
        text = finished if finished.startswith(unopened) else opening
        if thought := OPEN_THOUGHT.search(text):
            text += f"{thought[1]}/{thought[2]}\n\n"
        return text

    def after_answer(self) -> str:
        """The text that closes a finished turn."""
        return self._finished([("user", "Hello")]).rpartition(MARKER)[2]

    def _finished(self, turns: Sequence[Turn]) -> str:
        try:
            return self._render([*turns, ("assistant", MARKER)], prompting=False)
        except InputError:
            return ""

    def _fitted(self, turns: Sequence[Turn]) -> list[Turn]:
        """Where the template has no system role, that text joins the first user turn."""
        system = [text for role, text in turns if role == "system"]
        if not system or self._has_system_role:
            return list(turns)
        others = [turn for turn in turns if turn[0] != "system"]
        first = next(index for index, (role, _) in enumerate(others) if role == "user")
        others[first] = ("user", "\n\n".join([*system, others[first][1]]))
        return others

    @cached_property
    def _has_system_role(self) -> bool:
        """A template without one may refuse the turn, or drop it."""
        try:
            return MARKER in self._render([("system", MARKER), ("user", "Hello")], prompting=True)
        except InputError:
            return False

    def _render(
        self, turns: Sequence[Turn], prompting: bool, arguments: Mapping[str, object] | None = None
    ) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        arguments = self._arguments if arguments is None else arguments
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompting, **arguments
            )
        except Exception as error:  # templates raise what they like, for a role or an order
            cause = first_line(error)
            raise InputError(
                f"the model's chat template refuses these messages ({cause})"
            ) from None
        return str(text)
