"""torch's watchdog and monitor threads for NCCL: the only things that ever end a hang there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from emulator.backends.nccl import rules as nccl
from emulator.comm.communicators import Communicators, Seat
from emulator.comm.protocol import Completion
from emulator.comm.stream_ops import Kernel
from emulator.comm.world import World
from emulator.model.source import Site
from emulator.model.trace.records import Failure, Stall, Wait


class Watchdog:
    def __init__(
        self, world: World, communicators: Communicators, abort: Callable[[Seat], None]
    ) -> None:
        self._world = world
        self._default_seats = communicators.default_seats
        self._abort = abort
        self._told_to_dump = 0  # of those
        self._last_signal: object = None

    def watch(self, kernel: Kernel) -> None:
        """The clock runs from when the operation was queued, not from when it started."""
        watch, timeout, world = kernel.seat.watch, kernel.post.timeout, self._world
        if watch is not None and not watch.blocking_wait and timeout:
            look = watch.next_look(max(kernel.call.posted + timeout, world.now))
            expire = partial(self._time_out, kernel)
            kernel.deadline = world.deadline(look - world.now, expire, kernel.order)

    def _verdict(self, kernel: Kernel) -> str:
        call = kernel.call
        call.error = nccl.timed_out(
            call.position, kernel.launch.label, self._world.now - call.posted
        )
        return call.error

    def _time_out(self, kernel: Kernel) -> None:
        world, seat, watch = self._world, kernel.seat, kernel.seat.watch
        assert watch is not None
        if kernel.deadline is None or world.put_off(seat.rank, partial(self._time_out, kernel)):
            return
        wait, message = kernel.as_wait(), self._verdict(kernel)
        is_first, seat.has_timed_out = not seat.has_timed_out, True
        failure = world.fail(wait, message) if is_first else None
        # The Work holds the error from now on, while its kernel goes on waiting.
        world.complete(seat.rank, Completion(kernel.post.op, error=message, is_interim=True))
        if failure is None:
            return
        status = kernel.launch.number, seat.enqueued, seat.completed
        stack = [
            f"#{depth} {frame.function} from {frame.file}:{frame.line}"
            for depth, frame in enumerate(kernel.call.site.frames)
        ]
        lines = [message, nccl.failure_detected(watch.prefix, *status)]
        seat.rank.host.log("\n".join([*lines, "Stack trace of the failed collective: ", *stack]))
        if watch.dump_time:
            seat.rank.host.log(f"{watch.prefix}First PG on this rank to signal dumping.")
            if self._last_signal != (signal := (world.now, seat.server)):
                self._last_signal = signal  # another through the same store would add nothing
                world.after(nccl.MONITOR_INTERVAL, partial(self._spread_the_signal, seat, failure))
        world.after(watch.dump_time, partial(self._act, seat, watch, message))

    def _act(self, seat: Seat, watch: nccl.WatchdogSettings, message: str) -> None:
        rank, world = seat.rank, self._world
        if not rank.alive or world.put_off(rank, partial(self._act, seat, watch, message)):
            return
        rank.host.log(nccl.may_be_corrupt(seat.position))
        if watch.handling.kills:
            rank.host.log(nccl.going_down(seat.position))
            world.abort(rank, nccl.terminated(watch.prefix, message))
        elif watch.handling.aborts:
            self._abort(seat)

    def _spread_the_signal(self, sender: Seat, failure: Failure) -> None:
        """Through the store, to the monitor of every rank's default group."""
        if sender.server is not None and sender.server.gone:
            return
        untold, self._told_to_dump = (
            self._default_seats[self._told_to_dump :],
            len(self._default_seats),
        )
        counting_down: defaultdict[int, list[Seat]] = defaultdict(list)
        for seat in sorted(untold, key=lambda seat: seat.rank.index):
            watch = seat.watch
            if watch and watch.dump_time and not (watch.blocking_wait or seat.is_closed):
                who = None if seat.rank is sender.rank else sender.rank.index
                lines = nccl.dump_signal(watch.prefix, who, seat.enqueued, seat.completed)
                if self._world.now >= seat.rank.frozen_until:
                    seat.rank.host.log("\n".join(lines))
                if watch.heartbeat:
                    counting_down[watch.heartbeat].append(seat)
        for heartbeat, seats in counting_down.items():
            self._world.deadline(heartbeat, partial(self._end_the_ranks, seats, failure))

    def _end_the_ranks(self, seats: list[Seat], failure: Failure) -> None:
        world = self._world
        for seat in seats:
            if seat.is_closed or seat.watch is None:
                continue
            if not world.put_off(seat.rank, partial(self._end_the_ranks, [seat], failure)):
                message = nccl.ended_by_the_monitor(seat.watch.prefix)
                wait = seat.rank.wait or world.wait_for(seat.rank, Stall.SLEEPING, Site())
                world.fail(wait, message, follows=failure)
                world.abort(seat.rank, message)

    def time_out_a_blocking_wait(self, kernel: Kernel, wait: Wait) -> str:
        seat, message = kernel.seat, self._verdict(kernel)
        given_up = f"[Rank {seat.position}] Work {kernel.launch.label} timed out in blocking wait."
        warnings = nccl.may_be_corrupt(seat.position), nccl.going_down(seat.position)
        seat.rank.host.log("\n".join([message, given_up, *warnings]))
        self._world.fail(wait, message)
        self._abort(seat)
        return message
