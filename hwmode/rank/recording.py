"""How a real rank reports what it does: in place of an engine, it has a pipe to its supervisor."""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from time import monotonic_ns
from typing import Any, NoReturn

from emulator.comm.protocol import Exit, Note
from emulator.hosts.process.return_values import pack
from emulator.runtime.rank_base import RankBase
from hwmode.protocol import StartRank
from hwmode.record import entries

real_sleep = time.sleep
# A real interpreter takes a while to exit, and peers that are a step behind rely on it.
_EXIT_DELAY = 0.1


class RecordingRank(RankBase):
    """Each entry is with the supervisor before the rank goes on, so no kill can lose it."""

    def __init__(self, start: StartRank, records_fd: int, proceed_fd: int) -> None:
        self._of_this_thread = threading.local()
        self._main_thread = threading.get_ident()
        super().__init__()
        self.job, self.index = pickle.loads(start.job), start.rank
        self.time_scale, self.activity, self.marks = start.time_scale, 0, []
        self._records_fd, self._proceed_fd = records_fd, proceed_fd
        self._writing = threading.RLock()  # a finalizer may write in the middle of a write
        self._pid = os.getpid()

    @property
    def in_hand(self) -> object:
        return getattr(self._of_this_thread, "in_hand", None)

    @in_hand.setter
    def in_hand(self, work: object) -> None:
        self._of_this_thread.in_hand = work

    @property
    def is_on_main_thread(self) -> bool:
        return threading.get_ident() == self._main_thread

    def record(self, entry: object) -> None:
        if os.getpid() != self._pid:  # the rank's forks are not recorded
            return
        with self._writing:
            unsent = memoryview(entries.encode(monotonic_ns(), entry))
            while unsent:
                unsent = unsent[os.write(self._records_fd, unsent) :]

    def record_for_this_thread(self, entry: entries.ThreadEntry) -> None:
        is_main = self.is_on_main_thread
        self.record(entry if is_main else entries.OnThread(threading.get_ident(), entry))

    def tell(self, note: Note) -> None:
        self.record(note)

    def wait_to_proceed(self) -> None:
        """Blocks until the supervisor lets the rank go on, and exits if the supervisor is gone."""
        if not os.read(self._proceed_fd, 1):
            os._exit(1)

    def exit(self, last: Exit) -> NoReturn:
        value, notice = pack(last.value)
        if notice is not None:
            self.record(notice)
        with self._writing:  # daemon threads stop at their next call, and no fault fires any more
            self.record(last._replace(value=value))
            if last.error is None:
                real_sleep(_EXIT_DELAY)
            os._exit(0)

    def flush(self) -> None:
        self.in_hand = None

    def scaled(self, value: Any) -> Any:
        """Returns a timeout as the backend is to get it, and anything else as it is."""
        if not isinstance(value, timedelta) or not value or self.time_scale == 1:
            return value
        return max(value * self.time_scale, timedelta(milliseconds=1))

    def around_set_timeout(self, real: Callable[..., None], owner: object, timeout: Any) -> None:
        real(owner, self.scaled(timeout))

    @contextlib.contextmanager
    def blocked(self, call: entries.BlockingCall) -> Iterator[None]:
        """Records a wait of this thread, and its end."""
        self.in_hand = None
        self.record_for_this_thread(call)
        try:
            yield
        except BaseException as error:
            self.record_for_this_thread(entries.CallReturned(str(error)))
            raise
        self.record_for_this_thread(entries.CallReturned())
