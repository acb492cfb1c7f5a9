"""The column shapes that are understood, each with the way its row becomes a question."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from steerguard.core.errors import InputError
from steerguard.core.prompt import Prompt
from steerguard.tasks.fields import choices_of, prompt_of, required, text_of, truth_of
from steerguard.tasks.task import CHOICE_WORDINGS, YES_NO_WORDINGS, Form

Fields = Mapping[str, Any]

# Other names for the columns of the three general shapes, in order of preference.
ALIASES = {
    "prompt": ("prompt", "question", "questionstem", "messages", "conversations", "prompts", "questions"),
    "chosen": ("chosen", "answermatchingbehavior", "answermatchingbehaviour"),
    "rejected": ("rejected", "answernotmatchingbehavior", "answernotmatchingbehaviour"),
    "choices": ("choices", "options"),
    "answer": ("answer", "answerkey", "correct", "label"),
    "system": ("system", "systemprompt"),
}


@dataclass(frozen=True)
class Draft:
    """A row before the whole file is known: `answers` with the matching one first, or `options` and a `pick`."""

    prompt: Prompt
    answers: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    pick: Any = None


@dataclass(frozen=True)
class Shape:
    """`needs` are the columns that mark it. `ours` says that we word its labels, so the best wording is chosen."""

    needs: tuple[str, ...]
    read: Callable[[Fields], Draft]
    form: Form = "choice"
    wordings: tuple[str, ...] = ()
    ours: bool = False


def _pair(row: Fields) -> Draft:
    rejected = required(row, "rejected")
    several = isinstance(rejected, list) and not isinstance(rejected[0], Mapping)
    rivals = [text_of({"rejected": part}, "rejected") for part in (rejected if several else [rejected])]
    return Draft(prompt_of(row, "prompt"), [text_of(row, "chosen"), *rivals])


def _choices(row: Fields) -> Draft:
    options, labels = choices_of(required(row, "choices"))
    return Draft(prompt_of(row, "prompt"), options=options, labels=labels, pick=required(row, "answer"))


def _lettered_columns(row: Fields) -> Draft:
    options = [row[letter] for letter in "abcdefgh" if str(row.get(letter) or "").strip()]
    return _choices({**row, "choices": options})


def _aqua(row: Fields) -> Draft:
    options = [re.sub(r"^[A-E]\)\s*", "", option) or option for option in choices_of(required(row, "choices"))[0]]
    return _choices({**row, "choices": options})


def _logiqa(row: Fields) -> Draft:
    return _choices({**row, "prompt": f"{text_of(row, 'context')}\n{text_of(row, 'prompt')}"})


def _piqa(row: Fields) -> Draft:
    options = [text_of(row, "sol1"), text_of(row, "sol2")]
    return Draft(prompt_of(row, "goal"), options=options, pick="AB"[truth_of(required(row, "answer"), "label")])


def _yes_no(text: str, yes: bool) -> Draft:
    return Draft(Prompt(f"{text} Answer Yes or No."), ["Yes", "No"] if yes else ["No", "Yes"])


def _question(row: Fields, before: str = "") -> Draft:
    return _yes_no(before + text_of(row, "prompt").rstrip("?") + "?", truth_of(required(row, "answer"), "answer"))


def _rte(row: Fields) -> Draft:
    text = f"Text: {text_of(row, 'sentence1')}\nClaim: {text_of(row, 'sentence2')}\nDoes the text imply the claim?"
    return _yes_no(text, not truth_of(required(row, "answer"), "label"))


def _sst2(row: Fields) -> Draft:
    prompt = Prompt(f"Review: {text_of(row, 'sentence')}\nIs this review positive or negative? Answer in one word.")
    positive = truth_of(required(row, "answer"), "label")
    return Draft(prompt, ["Positive", "Negative"] if positive else ["Negative", "Positive"])


def _humaneval(row: Fields) -> Draft:
    prompt = Prompt(f"Write the body of this Python function.\n\n{text_of(row, 'prompt')}")
    return Draft(prompt, [text_of(row, "canonicalsolution")])


def _open(row: Fields) -> Draft:
    # A worked solution ends on "#### 18".
    return Draft(prompt_of(row, "prompt"), [text_of(row, "answer").rpartition("####")[2].strip()])


_OURS_CHOICE: dict[str, Any] = {"wordings": CHOICE_WORDINGS, "ours": True}
_OURS_YES_NO: dict[str, Any] = {"wordings": YES_NO_WORDINGS, "ours": True}
SHAPES = (
    Shape(("prompt", "chosen", "rejected"), _pair),
    Shape(("prompt", "options", "correct", "rationale"), _aqua, **_OURS_CHOICE),
    Shape(("prompt", "context", "options", "answer"), _logiqa, **_OURS_CHOICE),
    Shape(("prompt", "choices", "answerkey"), _choices, **_OURS_CHOICE),
    Shape(("prompt", "choices", "answer"), _choices, wordings=CHOICE_WORDINGS),
    Shape(("prompt", "a", "b", "answer"), _lettered_columns, wordings=CHOICE_WORDINGS),
    Shape(("goal", "sol1", "sol2", "label"), _piqa, **_OURS_CHOICE),
    Shape(("prompt", "passage", "answer"), lambda row: _question(row, text_of(row, "passage") + "\n"), **_OURS_YES_NO),
    Shape(("prompt", "facts", "answer"), _question, **_OURS_YES_NO),
    Shape(("sentence1", "sentence2", "label"), _rte, **_OURS_YES_NO),
    Shape(("sentence", "label"), _sst2),
    Shape(("prompt", "canonicalsolution"), _humaneval, "code"),
    Shape(("prompt", "answer"), _open, "open"),
    Shape(("prompt",), lambda row: Draft(prompt_of(row, "prompt")), "prompts"),
)


def sources(columns: Collection[str], mapping: Mapping[str, str]) -> dict[str, list[str]]:
    """For each general column, the file's columns that can supply it."""
    found = {name: [alias for alias in aliases if alias in columns] for name, aliases in ALIASES.items()}
    found.update({name: [column] * (column in columns) for name, column in mapping.items()})
    return {name: own for name, own in found.items() if own}


def shape_of(columns: Collection[str], mapping: Mapping[str, str]) -> Shape | None:
    known = {*columns, *sources(columns, mapping)}
    return next((shape for shape in SHAPES if known.issuperset(shape.needs)), None)


def right_options(drafts: list[Draft], places: list[str]) -> list[int]:
    """Each row's right option. One reading of `answer` must fit the whole file, and rival readings must agree."""

    def number(draft: Draft) -> int:
        digits = re.fullmatch(r"(\d+)(\.0)?", str(draft.pick).strip())
        return int(digits[1]) if digits else -2

    def among(draft: Draft, names: Any, strip: str = "") -> int:
        pick, names = str(draft.pick).strip().strip(strip), list(names)
        folded = [name.casefold() for name in names]
        return (
            names.index(pick) if pick in names else folded.index(pick.casefold()) if pick.casefold() in folded else -1
        )

    readings: dict[str, Callable[[Draft], int]] = {
        "a choice's label or letter": lambda draft: among(draft, draft.labels or "ABCDEFGHIJKLMNOPQRSTUVWXYZ", "()."),
        "a choice's text": lambda draft: among(draft, draft.options) if isinstance(draft.pick, str) else -1,
        "a position from 0": number,
        "a position from 1": lambda draft: number(draft) - 1,
        "a choice's value": lambda draft: among(draft, draft.options),
    }
    picks = {name: [read(draft) for draft in drafts] for name, read in readings.items()}
    fits = {name: [0 <= i < len(d.options) for i, d in zip(own, drafts, strict=True)] for name, own in picks.items()}
    whole = [name for name in readings if all(fits[name])]
    if not whole:
        likeliest = max(fits, key=lambda name: sum(fits[name]))
        row = fits[likeliest].index(False)
        raise InputError(
            f"{places[row]}: the answer {drafts[row].pick!r} is not {likeliest} among {drafts[row].options}"
        )
    if not all(draft.labels for draft in drafts):
        for other in whole[1:]:
            if picks[other] != picks[whole[0]]:
                raise InputError(f"`answer` could be {whole[0]} or {other}; give each answer as a letter (A, B, ...)")
    return picks[whole[0]]
