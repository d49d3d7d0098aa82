"""The signals that have reached a rank, and all else that waits for a thread's next bytecode."""

from __future__ import annotations

from collections import defaultdict, deque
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
        # All of these are by the thread's ident. Other threads leave the calls and the exceptions.
        self._depths: defaultdict[int, int] = defaultdict(int)  # of the blocks
        self.calls: dict[int, list[Callable[[], object]]] = {}
        self.exceptions: dict[int, type[BaseException]] = {}

    def listen(self, handle: Callable[[int], object] = raise_signal) -> None:
        """The rank's main thread calls this. `handle` runs the handler of a signal."""
        self._main_thread, self._handle = get_ident(), handle

    @property
    def is_on_main_thread(self) -> bool:
        return get_ident() == self._main_thread

    @property
    def are_held(self) -> bool:
        """Whether this is the main thread, and the end of a block will run the handlers."""
        return self.is_on_main_thread and self._depths[get_ident()] > 0

    def add(self, numbers: Iterable[int]) -> None:
        """A signal that comes again before it is handled is handled once."""
        self._numbers += [n for n in dict.fromkeys(numbers) if n not in self._numbers]

    def __enter__(self) -> None:
        self._depths[get_ident()] += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._depths[thread := get_ident()] -= 1
        is_any_pending = self._numbers or self.calls or self.exceptions
        if is_any_pending and not (self._depths[thread] or (kind and issubclass(kind, RankEnded))):
            self._run_pending()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Within a block that stands for native code, marks a part that stands for Python's."""
        depth = self._depths.pop(thread := get_ident(), 0)
        try:
            self._run_pending()
            yield
            self._run_pending()
        finally:
            self._depths[thread] = depth

    def _run_pending(self) -> None:
        thread = get_ident()
        while self._numbers and thread == self._main_thread:
            self._handle(self._numbers.popleft())
        for call in self.calls.pop(thread, ()):
            call()
        if (exception := self.exceptions.pop(thread, None)) is not None:
            raise exception
