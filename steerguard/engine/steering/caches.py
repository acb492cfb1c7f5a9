"""What a cache holds: how many columns, and which of them were steered.

A cache is right for a call only if its columns were steered as that call would steer them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from steerguard.core.errors import InputError
from steerguard.engine.steering.block import Placement

# It is kept on the cache itself, so that a copy of the cache has it too.
ATTRIBUTE = "_steerguard_history"


@dataclass(frozen=True)
class History:
    length: int
    placements: tuple[Placement, ...]


def cache_among(values: Iterable[object]) -> Any:
    return next((value for value in values if hasattr(value, "get_seq_length")), None)


def history_of(cache: Any) -> History:
    if cache is None:
        return History(0, ())
    known = getattr(cache, ATTRIBUTE, History(0, ()))
    if not any(getattr(cache, "is_linear", ())):
        length = int(cache.get_seq_length())
    elif cache.has_previous_state():
        # Before transformers counted them, a recurrent state had no length.
        length = known.length or int(cache.get_seq_length())
    else:
        length = 0
    return History(length, known.placements if length else ())


def note(cache: Any, history: History) -> None:
    if cache is not None:
        setattr(cache, ATTRIBUTE, history)


def check(history: History, wanted: Sequence[Placement]) -> None:
    if _edited(history.placements, history.length) != _edited(wanted, history.length):
        raise InputError(
            "this cache was not steered as the vector was scored: it is from before the block, or "
            "from an earlier turn, whose reply was steered. Leave it out, so that the prompt is "
            "read afresh"
        )


def _edited(placements: Sequence[Placement], length: int) -> list[tuple[str, int, int]]:
    edited = []
    for placement in placements:
        runs = filter(None, placement.columns(0, length))
        edited += [(placement.vector_digest, run.start, run.stop) for run in runs]
    return sorted(edited)
