"""A rank on real process groups: in place of an engine it has a pipe to write to."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from time import monotonic_ns
from typing import Any, NoReturn

from emulator.comm.protocol import Exit, External, Inject, Note, Reply, Request
from emulator.hosts.process.return_values import pack
from emulator.model.faults.fault import FaultKind
from emulator.model.job import Job
from emulator.model.units import to_seconds
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank import Rank, driving
from hwmode.record import entries

real_sleep = time.sleep

_SELF_INFLICTED = {FaultKind.CRASH: signal.SIGKILL, FaultKind.STALL: signal.SIGSTOP}
# A real interpreter takes a while to exit, and peers that are a step behind rely on it.
_LINGER = 0.1


class Pipe:
    """Each entry is in the supervisor's hands before the rank goes on, so no kill can lose it."""

    def __init__(self, fd: int, cue: int) -> None:
        self._fd, self._cue = fd, cue
        self._writing = threading.RLock()  # a finalizer may write in the middle of a write
        self._pid = os.getpid()

    def tell(self, entry: object) -> None:
        if os.getpid() == self._pid:
            with self._writing:
                unsent = memoryview(entries.encode(monotonic_ns(), entry))
                while unsent:
                    unsent = unsent[os.write(self._fd, unsent) :]

    def await_cue(self) -> None:
        if not os.read(self._cue, 1):
            os._exit(1)

    def ask(self, request: Request) -> Reply:
        self.tell(request)
        return Reply(0, 0)

    def die(self, last: Exit) -> NoReturn:
        value, notice = pack(last.value)
        for entry in (notice, last._replace(value=value)):
            if entry is not None:
                self.tell(entry)
        real_sleep(_LINGER * (last.error is None))
        os._exit(0)


class RealRank(Rank):
    is_emulated = False

    def __init__(self, job: Job, index: int, pipe: Pipe, time_scale: float) -> None:
        super().__init__(job, index, pipe)
        self.pipe = pipe
        self.time_scale = time_scale
        self.before_a_fault: Callable[[], None] = lambda: None
        self.started = monotonic_ns()
        self.overdue_error: BaseException | None = None  # that a fault raised on another thread

    def elapsed(self) -> int:
        return self.job.start + round((monotonic_ns() - self.started) / self.time_scale)

    def scaled(self, value: Any) -> Any:
        """A timeout as the backend is to get it. Anything else stays as it is."""
        if not isinstance(value, timedelta) or not value or self.time_scale == 1:
            return value
        return max(value * self.time_scale, timedelta(milliseconds=1))

    def tell(self, note: Note) -> None:
        self.pipe.tell(note)

    def ask(self, request: Request) -> None:
        assert isinstance(request, Inject)
        kind = self.job.faults[request.fault].kind
        self.before_a_fault()
        self.pipe.tell(request)
        if kind in _SELF_INFLICTED:
            signal.pthread_kill(threading.get_ident(), _SELF_INFLICTED[kind])
        elif kind in entries.COORDINATOR_FAULTS:
            self.pipe.await_cue()

    def sleep(self, duration: int, externals: Sequence[External] = ()) -> None:
        with self.blocked(entries.WaitForTime(capture_site())):
            real_sleep(to_seconds(duration) * self.time_scale)

    @contextlib.contextmanager
    def blocked(self, block: entries.BlockingCall) -> Iterator[None]:
        """Only the main thread's waits are the rank's."""
        if driving() is None:
            yield
            return
        self.in_hand = None
        self.pipe.tell(block)
        try:
            yield
        except BaseException as error:
            self.pipe.tell(entries.CallReturned(str(error)))
            raise
        self.pipe.tell(entries.CallReturned())

    def raise_what_is_overdue(self) -> None:
        error, self.overdue_error = self.overdue_error, None
        if error is not None:
            raise error
