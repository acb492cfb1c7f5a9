"""A context that many threads hold at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class Shared:
    """It is entered for its first holder and left after its last, in whatever order they go."""

    def __init__(self, context: Callable[[], AbstractContextManager[object]]) -> None:
        self._context = context
        self._lock = threading.RLock()
        self._stack = ExitStack()
        self.holders = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self.holders:
                self._stack.enter_context(self._context())
            self.holders += 1
        try:
            yield
        finally:
            with self._lock:
                self.holders -= 1
                if not self.holders:
                    self._stack.close()
