"""Which threads a block steers: its own, and those that are started inside it.

Streaming runs `generate` in a new thread, which must be steered. A server's other requests must
not be. Only a thread's parent tells the two apart, and Python doesn't record it. So while any block
is open, `Thread.start` is wrapped to note it.
"""

import functools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from steerguard.engine.steering.block import Block
from steerguard.engine.steering.sharing import Shared

# How long a block waits, as it ends, for a thread that it started to reach the model.
GRACE_SECONDS = 1.0

_entered: ContextVar[tuple[Block, ...]] = ContextVar("entered", default=())
_open: list[Block] = []


def open_blocks() -> list[Block]:
    """Those that steer the calling thread. Its own stand in for any that it inherited."""
    entered = [block for block in _entered.get() if block in _open]
    return entered or [
        block for block in list(_open) if threading.current_thread() in block.threads
    ]


@contextmanager
def inside(block: Block) -> Iterator[None]:
    _open.append(block)
    _entered.set((*_entered.get(), block))
    try:
        with _noting_parents.held():
            yield
    finally:
        # Not a reset: blocks may end in any order, and a generator's in another thread.
        _open.remove(block)
        _entered.set(tuple(other for other in _entered.get() if other in _open))


def wait_for_threads(block: Block) -> bool:
    """Returns whether every thread that the block started has reached the model, or ended."""
    deadline = time.monotonic() + GRACE_SECONDS
    while any(thread.is_alive() for thread in list(block.new_threads)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


@contextmanager
def _wrapping_start() -> Iterator[None]:
    start = threading.Thread.start

    @functools.wraps(start)
    def noting_start(thread: threading.Thread) -> None:
        for block in open_blocks():
            block.threads.add(thread)
            block.new_threads.add(thread)
        start(thread)

    threading.Thread.start = noting_start  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        if threading.Thread.start is noting_start:
            threading.Thread.start = start  # type: ignore[method-assign]


_noting_parents = Shared(_wrapping_start)
