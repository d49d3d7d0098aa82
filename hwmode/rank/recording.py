"""How a real rank reports what it does: in place of an engine, it has a pipe to its supervisor."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from time import monotonic_ns
from typing import Any, NoReturn

from emulator.comm.protocol import Exit, Note
from emulator.hosts.process.return_values import pack
from emulator.model.job import Job
from emulator.runtime.rank_base import RankBase, any_driving_rank
from hwmode.record import entries

real_sleep = time.sleep
# A real interpreter takes a while to exit, and peers that are a step behind rely on it.
_EXIT_DELAY = 0.1


class RecordPipe:
    """Each entry is with the supervisor before the rank goes on, so no kill can lose it."""

    def __init__(self, fd: int, cue: int) -> None:
        self._fd, self._cue = fd, cue
        self._writing = threading.RLock()  # a finalizer may write in the middle of a write
        self._pid = os.getpid()

    def write(self, entry: object) -> None:
        if os.getpid() != self._pid:  # the rank's forks are not recorded
            return
        with self._writing:
            unsent = memoryview(entries.encode(monotonic_ns(), entry))
            while unsent:
                unsent = unsent[os.write(self._fd, unsent) :]

    def await_cue(self) -> None:
        """Blocks until the supervisor lets the rank go on, and exits if the supervisor is gone."""
        if not os.read(self._cue, 1):
            os._exit(1)

    def exit(self, last: Exit) -> NoReturn:
        value, notice = pack(last.value)
        if notice is not None:
            self.write(notice)
        self.write(last._replace(value=value))
        if last.error is None:
            real_sleep(_EXIT_DELAY)
        os._exit(0)


class RecordingRank(RankBase):
    def __init__(self, job: Job, index: int, pipe: RecordPipe, time_scale: float) -> None:
        super().__init__()
        self.job, self.index, self.pipe, self.time_scale = job, index, pipe, time_scale
        self.record, self.activity, self.marks = pipe.write, 0, []
        self.deferred_error: BaseException | None = None  # that a fault raised on another thread

    def tell(self, note: Note) -> None:
        self.pipe.write(note)

    def flush(self) -> None:
        self.in_hand = None

    def scaled(self, value: Any) -> Any:
        """Returns a timeout as the backend is to get it, and anything else as it is."""
        if not isinstance(value, timedelta) or not value or self.time_scale == 1:
            return value
        return max(value * self.time_scale, timedelta(milliseconds=1))

    @contextlib.contextmanager
    def blocked(self, call: entries.BlockingCall) -> Iterator[None]:
        """Records a wait and its end. Only the main thread's waits are the rank's."""
        if any_driving_rank() is None:
            yield
            return
        self.in_hand = None
        self.pipe.write(call)
        try:
            yield
        except BaseException as error:
            self.pipe.write(entries.CallReturned(str(error)))
            raise
        self.pipe.write(entries.CallReturned())

    def raise_any_deferred_error(self) -> None:
        error, self.deferred_error = self.deferred_error, None
        if error is not None:
            raise error
