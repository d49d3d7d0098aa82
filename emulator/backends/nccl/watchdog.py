"""The watchdog threads of torch's NCCL backends, and what they log."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from emulator.backends.nccl import rules
from emulator.backends.nccl.traits import TRAITS
from emulator.backends.policy import RunServices
from emulator.backends.stream_policy import StreamMember, StreamOperation
from emulator.kernel.tasks import Task
from emulator.model.source import CallSite
from emulator.model.trace.waits import Failure, NoProgress, RankWait
from emulator.model.units import MILLISECOND, SECOND

_MONITOR_INTERVAL = SECOND
_TIMEOUT_CAUGHT = "Watchdog caught collective operation timeout"
_NCCL2_WORK_TIMED_OUT = f"{_TIMEOUT_CAUGHT}: {rules.NCCL2_TIMED_OUT}"
_MAY_BE_CORRUPT = (
    "Some NCCL operations have failed or timed out. Due to the asynchronous nature of CUDA "
    "kernels, subsequent GPU operations might run on corrupted/incomplete data."
)
_GOING_DOWN = "To avoid data inconsistency, we are taking the entire process down."


class Watchdog:
    """The watchdog and the monitor of `ProcessGroupNCCL`."""

    def __init__(self, run: RunServices, abort_group: Callable[[StreamMember], None]) -> None:
        self._run, self._scheduler, self._abort_group = run, run.scheduler, abort_group
        self._unsignalled: list[StreamMember] = []  # those with a monitor, not yet told to dump
        self._undumped: dict[Task, StreamMember] = {}  # those whose monitor has a file to write
        self._last_signal: object = None

    def monitor(self, member: StreamMember) -> None:
        """The monitor thread of a rank's first group listens for the signal to dump."""
        self._unsignalled.append(member)
        if member.settings.dump_file is not None:
            self._undumped[member.rank] = member

    def _dump(self, ranks: Iterable[Task]) -> None:
        members = [self._undumped.pop(rank) for rank in ranks if rank in self._undumped]
        if files := {
            member.rank: member.settings.dump_file
            for member in members
            if not member.is_closed and self._scheduler.now >= member.rank.frozen_until
        }:
            self._run.write_dumps(TRAITS.recorder, files)

    def _record_timeout(self, operation: StreamOperation) -> str:
        call, label = operation.call, operation.post.launch.label
        call.error = (
            f"[Rank {call.position}] {_TIMEOUT_CAUGHT}: {label} ran for "
            f"{(self._scheduler.now - call.posted) // MILLISECOND} milliseconds before timing out."
        )
        return call.error

    def time_out(self, operation: StreamOperation) -> None:
        run, scheduler, member = self._run, self._scheduler, operation.member
        wait, message = operation.as_wait(), self._record_timeout(operation)
        is_first, member.has_timed_out = not member.has_timed_out, True
        failure = run.fail(wait, message) if is_first else None
        run.report_error(operation, message)
        if failure is None:
            return
        settings: rules.WatchdogSettings = member.settings
        status = (
            f"{settings.prefix} failure detected by watchdog at work sequence id: "
            f"{operation.post.launch.number} PG status: last enqueued work: "
            f"{member.last_enqueued}, last completed work: {member.last_completed}"
        )
        stack = [
            f"#{depth} {frame.function} from {frame.file}:{frame.line}"
            for depth, frame in enumerate(operation.call.site.frames)
        ]
        lines = message, status, "Stack trace of the failed collective: ", *stack
        run.log(member.rank, "\n".join(lines))
        run.log(member.rank, f"{settings.prefix}First PG on this rank to signal dumping.")
        if self._last_signal != (signal := (scheduler.now, member.store)):
            self._last_signal = signal  # another through the same store would add nothing
            scheduler.after(_MONITOR_INTERVAL, partial(self._signal, member, failure))
        if member.rank in self._undumped:  # its own monitor needs no store to hear of it
            scheduler.after(_MONITOR_INTERVAL, partial(self._dump, [member.rank]))
        scheduler.after(settings.dump_time, partial(self._handle_error, member, message))

    def _handle_error(self, member: StreamMember, message: str) -> None:
        """Does what TORCH_NCCL_ASYNC_ERROR_HANDLING says."""
        run, rank, settings = self._run, member.rank, member.settings
        retry = partial(self._handle_error, member, message)
        if not rank.alive or self._scheduler.defer_while_frozen(rank, retry):
            return
        run.log(rank, f"[Rank {member.position}] {_MAY_BE_CORRUPT}")
        if settings.handling.kills:
            run.log(rank, f"[Rank {member.position}] {_GOING_DOWN}")
            run.abort(
                rank,
                "terminate called after throwing an instance of 'c10::DistBackendError'\n"
                f"  what():  {settings.prefix}Process group watchdog thread terminated with "
                f"exception: {message}",
            )
        elif settings.handling.aborts:
            self._abort_group(member)

    def _signal(self, sender: StreamMember, failure: Failure) -> None:
        """Tells every rank's monitor to dump, through the store."""
        if sender.store is not None and sender.store.is_gone:
            return
        self._dump(list(self._undumped))
        members, self._unsignalled = self._unsignalled, []
        by_heartbeat: defaultdict[int, list[StreamMember]] = defaultdict(list)
        for member in sorted(members, key=lambda member: member.rank.index):
            settings: rules.WatchdogSettings = member.settings
            if member.is_closed:
                continue
            if self._scheduler.now >= member.rank.frozen_until:
                self._log_signal(member, sender)
            if settings.heartbeat:
                by_heartbeat[settings.heartbeat].append(member)
        for heartbeat, to_end in by_heartbeat.items():
            self._scheduler.deadline(heartbeat, partial(self._terminate, to_end, failure))

    def _log_signal(self, member: StreamMember, sender: StreamMember) -> None:
        prefix, is_own = member.settings.prefix, member.rank is sender.rank
        origin = "this local rank" if is_own else f" rank {sender.rank.index}"
        observed = f"{prefix}Observed flight recorder dump signal from another rank via TCPStore."
        received = (
            f"{prefix}Received a dump signal due to a collective timeout from {origin} and we will "
            "try our best to dump the debug info. Last enqueued NCCL work: "
            f"{member.last_enqueued}, last completed NCCL work: {member.last_completed}."
        )
        self._run.log(member.rank, received if is_own else f"{observed}\n{received}")

    def _terminate(self, members: list[StreamMember], failure: Failure) -> None:
        """The monitor ends a rank that is still there a heartbeat after the signal."""
        for member in members:
            rank, retry = member.rank, partial(self._terminate, [member], failure)
            if member.is_closed or self._scheduler.defer_while_frozen(rank, retry):
                continue
            message = (
                f"{member.settings.prefix}Terminating the process after attempting to dump debug "
                "info, due to collective timeout or exception."
            )
            wait = rank.wait or RankWait(
                rank.index, NoProgress.SLEEPING, CallSite(), self._scheduler.now
            )
            self._run.fail(wait, message, follows=failure)
            self._run.abort(rank, message)

    def time_out_wait(self, operation: StreamOperation, wait: RankWait) -> str:
        member, message = operation.member, self._record_timeout(operation)
        given_up = f"Work {operation.post.launch.label} timed out in blocking wait."
        texts = given_up, _MAY_BE_CORRUPT, _GOING_DOWN
        lines = (f"[Rank {member.position}] {text}" for text in texts)
        self._run.log(member.rank, "\n".join([message, *lines]))
        self._run.fail(wait, message)
        self._abort_group(member)
        return message


class Nccl2Watchdog:
    """`ProcessGroupNCCL2`'s watchdog acts as soon as it sees a timeout, on its own rank."""

    def __init__(self, run: RunServices, abort_operations: Callable[[StreamMember], None]) -> None:
        """This watchdog aborts a member's operations, and leaves closing the group to the rank."""
        self._run, self._scheduler, self._abort_operations = run, run.scheduler, abort_operations

    def time_out(self, operation: StreamOperation) -> None:
        member = operation.member
        is_first = not member.has_timed_out
        if is_first:
            self._record_timeout(operation, operation.as_wait())
        operation.call.error = _NCCL2_WORK_TIMED_OUT
        if member.settings.handling.kills:
            operation.transfer = None  # the process is doomed, so no result may reach the program
        self._run.report_error(operation, _NCCL2_WORK_TIMED_OUT)
        if is_first:
            self._handle_error(member)

    def time_out_wait(self, operation: StreamOperation, wait: RankWait) -> str:
        member, now = operation.member, self._scheduler.now
        self._record_timeout(operation, wait)
        operation.call.error = _NCCL2_WORK_TIMED_OUT
        self._abort_operations(member)
        settings: rules.WatchdogSettings = member.settings
        if not settings.blocking_wait:
            delay = settings.next_check(now) - now
            self._scheduler.after(delay, partial(self._handle_error, member))
        return _NCCL2_WORK_TIMED_OUT

    def _record_timeout(self, operation: StreamOperation, wait: RankWait) -> None:
        member, ms = operation.member, (self._scheduler.now - operation.call.posted) // MILLISECOND
        member.has_timed_out = True
        self._run.log(member.rank, f"{member.settings.prefix}Operation timed out after {ms} ms")
        self._run.fail(wait, rules.NCCL2_TIMED_OUT)  # the Work's error contains these words too

    def _handle_error(self, member: StreamMember) -> None:
        """Closing the group stops the watchdog, unless the watchdog has already got here."""
        settings, retry = member.settings, partial(self._handle_error, member)
        if member.is_closed or self._scheduler.defer_while_frozen(member.rank, retry):
            return
        if settings.handling.kills:
            self._run.log(
                member.rank,
                f"{settings.prefix}Aborting process on rank {member.position} due to timeout - "
                "timeout watchdog detected operation timeout\n"
                f"{settings.prefix}Waiting {settings.dump_time // MILLISECOND}ms for health check "
                "and flight recorder dump before aborting",
            )
            self._scheduler.after(settings.dump_time, partial(self._terminate, member))
        elif settings.handling.aborts:
            self._abort_operations(member)

    def _terminate(self, member: StreamMember) -> None:
        rank, retry = member.rank, partial(self._terminate, member)
        if rank.alive and not self._scheduler.defer_while_frozen(rank, retry):
            self._run.abort(rank, _NCCL2_WORK_TIMED_OUT)
