"""The signals that have reached a rank, and whose Python handlers have yet to run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from signal import raise_signal
from threading import get_ident

from emulator.comm.host import RankEnded


class PendingSignals:
    """Python runs a handler on the main thread, and never while that thread is in native code.

    A `with` block on this object stands for such code. Handlers run when the outermost one ends.
    """

    def __init__(self) -> None:
        self._numbers: deque[int] = deque()
        self._main_thread: int | None = None
        self._handle: Callable[[int], object] = raise_signal
        self._depth = 0  # of the main thread's blocks

    def listen(self, handle: Callable[[int], object] = raise_signal) -> None:
        """The rank's main thread calls this. `handle` runs the handler of a signal."""
        self._main_thread, self._handle = get_ident(), handle

    @property
    def is_on_main_thread(self) -> bool:
        return get_ident() == self._main_thread

    @property
    def are_held(self) -> bool:
        """Whether this is the main thread, and the end of a block will run the handlers."""
        return self.is_on_main_thread and self._depth > 0

    def add(self, numbers: Iterable[int]) -> None:
        """A signal that comes again before it is handled is handled once."""
        self._numbers += [n for n in dict.fromkeys(numbers) if n not in self._numbers]

    def __enter__(self) -> None:
        if get_ident() == self._main_thread:
            self._depth += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if get_ident() == self._main_thread:
            self._depth -= 1
            if self._numbers and not self._depth and not (kind and issubclass(kind, RankEnded)):
                self._run_handlers()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Within a block that stands for native code, marks a part that stands for Python's."""
        if not self.is_on_main_thread:
            yield
            return
        depth, self._depth = self._depth, 0
        try:
            self._run_handlers()
            yield
            self._run_handlers()
        finally:
            self._depth = depth

    def _run_handlers(self) -> None:
        while self._numbers:
            self._handle(self._numbers.popleft())
