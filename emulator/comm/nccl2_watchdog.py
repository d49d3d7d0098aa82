"""The watchdog of `ProcessGroupNCCL2`. It acts as soon as it sees a timeout, on its own rank."""

from __future__ import annotations

from functools import partial

from emulator.backends.nccl import nccl2
from emulator.backends.nccl import rules as nccl
from emulator.comm.communicators import Seat
from emulator.comm.protocol import Completion
from emulator.comm.stream_ops import Kernel
from emulator.comm.watchdog import Watchdog
from emulator.model.trace.records import Wait


class Nccl2Watchdog(Watchdog):
    """Its `abort` ends a member's operations without closing the seat, which the program does."""

    def _time_out(self, kernel: Kernel) -> None:
        world, seat = self._world, kernel.seat
        if kernel.deadline is None or world.put_off(seat.rank, partial(self._time_out, kernel)):
            return
        is_first = not seat.has_timed_out
        if is_first:
            self._report(kernel, kernel.as_wait())
        error = kernel.call.error = nccl2.WORK_TIMED_OUT
        if _watch_of(seat).handling.kills:
            kernel.ending = None  # the process is doomed, so no result may reach the program
        world.complete(seat.rank, Completion(kernel.post.op, error=error, is_interim=True))
        if is_first:
            self._handle_the_failure(seat)

    def time_out_a_blocking_wait(self, kernel: Kernel, wait: Wait) -> str:
        seat, world, watch = kernel.seat, self._world, _watch_of(kernel.seat)
        self._report(kernel, wait)
        kernel.call.error = nccl2.WORK_TIMED_OUT
        self._abort(seat)
        if not watch.blocking_wait:
            look = watch.next_look(world.now)
            world.after(look - world.now, partial(self._handle_the_failure, seat))
        return nccl2.WORK_TIMED_OUT

    def _report(self, kernel: Kernel, wait: Wait) -> None:
        seat, elapsed = kernel.seat, self._world.now - kernel.call.posted
        seat.has_timed_out = True
        seat.rank.host.log(nccl2.timed_out(_watch_of(seat).prefix, elapsed))
        self._world.fail(wait, nccl2.GROUP_TIMED_OUT)  # words that the Work's error has too

    def _handle_the_failure(self, seat: Seat) -> None:
        """Closing the group stops the watchdog, unless it has already got here."""
        world, watch = self._world, _watch_of(seat)
        if seat.is_closed or world.put_off(seat.rank, partial(self._handle_the_failure, seat)):
            return
        if watch.handling.kills:
            seat.rank.host.log(nccl2.aborting(watch.prefix, seat.position, watch.dump_time))
            world.after(watch.dump_time, partial(self._end_the_process, seat))
        elif watch.handling.aborts:
            self._abort(seat)

    def _end_the_process(self, seat: Seat) -> None:
        rank, world = seat.rank, self._world
        if rank.alive and not world.put_off(rank, partial(self._end_the_process, seat)):
            world.abort(rank, nccl2.WORK_TIMED_OUT)


def _watch_of(seat: Seat) -> nccl.WatchdogSettings:
    assert seat.watch is not None
    return seat.watch
