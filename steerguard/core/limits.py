"""Sizes past which input is refused at once. docs/reference.md lists them."""

from steerguard.core.errors import InputError

POOL = 262_144
TASK_ROWS = 200_000
TASK_BYTES = 256 * 2**20
VECTOR_BYTES = 32 * 2**30
PROMPT_TOKENS = 32_768
NEW_TOKENS = 4_096


def check(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} is past the limit of {limit:,}")
