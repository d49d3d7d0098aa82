"""A rank on real process groups, as the client's fault injector and the shared seams see it."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from time import monotonic_ns
from typing import TypeVar

from emulator.client.blocking import Blocking, as_generator, run_in_place
from emulator.comm.protocol import Inject, Request
from emulator.model.faults.fault import FaultKind
from emulator.model.units import to_seconds
from emulator.runtime.call_sites import capture_site
from hwmode.network.addresses import STORES
from hwmode.protocol import StartRank
from hwmode.rank.pending_ops import RealOps
from hwmode.rank.recording import RecordingRank, real_sleep
from hwmode.record import entries

T = TypeVar("T")

_SIGNALS = {FaultKind.CRASH: signal.SIGKILL, FaultKind.STALL: signal.SIGSTOP}


class RealRank(RecordingRank):
    def __init__(self, start: StartRank, records_fd: int, proceed_fd: int) -> None:
        super().__init__(start, records_fd, proceed_fd)
        self.ops = RealOps(self)
        self.started = monotonic_ns()
        # In a namespace, `localhost` and the machine's name do not lead to the other ranks.
        self.address_of_stores = None if start.namespace is None else STORES

    def run(self, steps: Blocking[T]) -> T:
        with self.signals:
            return run_in_place(steps)

    def finish_collectives(self) -> None:
        if faults := self.faults:  # a thread may have made a call since the program returned
            self.run(faults.finish())
        self.ops.finish()

    def elapsed(self) -> int:
        return self.job.start + round((monotonic_ns() - self.started) / self.time_scale)

    @as_generator
    def request(self, request: Request) -> None:
        """The only request of a real rank is to inject a fault."""
        assert isinstance(request, Inject)
        kind = self.job.faults[request.fault].kind
        self.ops.poll()  # or a kill could lose the end of an operation
        self.record(request)
        if kind in _SIGNALS:
            signal.pthread_kill(threading.get_ident(), _SIGNALS[kind])
        elif kind in entries.COORDINATOR_FAULTS:
            self.wait_to_proceed()
        if kind is FaultKind.PREEMPT:
            self._signal_self(signal.SIGTERM)

    def _signal_self(self, number: int) -> None:
        """A handler waits for the call that the fault hits, as if the rank were already in it."""
        if callable(signal.getsignal(number)) and self.signals.are_held:
            self.signals.add([number])
        else:
            os.kill(os.getpid(), number)

    def sleep(self, duration: int) -> None:
        """Another thread's sleep is not recorded, since it does not say why the rank is late."""
        with contextlib.ExitStack() as recording:
            if self.is_on_main_thread:
                recording.enter_context(self.blocked(entries.WaitForTime(capture_site())))
            real_sleep(to_seconds(duration) * self.time_scale)

    @as_generator
    def pause(self, duration: int) -> None:
        self.sleep(duration)
