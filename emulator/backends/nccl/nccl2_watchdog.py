"""The watchdog of `ProcessGroupNCCL2`. It acts as soon as it sees a timeout, on its own rank."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from emulator.backends.nccl import nccl2, rules
from emulator.backends.policy import RunServices
from emulator.backends.stream_policy import StreamMember, StreamOperation
from emulator.model.trace.waits import RankWait


class Nccl2Watchdog:
    def __init__(self, run: RunServices, abort_operations: Callable[[StreamMember], None]) -> None:
        """This watchdog aborts a member's operations, and leaves closing the group to the rank."""
        self._run, self._scheduler, self._abort_operations = run, run.scheduler, abort_operations

    def time_out(self, operation: StreamOperation) -> None:
        member = operation.member
        is_first = not member.has_timed_out
        if is_first:
            self._record_timeout(operation, operation.as_wait())
        operation.call.error = nccl2.WORK_TIMED_OUT
        if member.settings.handling.kills:
            operation.transfer = None  # the process is doomed, so no result may reach the program
        self._run.report_error(operation, nccl2.WORK_TIMED_OUT)
        if is_first:
            self._handle_error(member)

    def time_out_wait(self, operation: StreamOperation, wait: RankWait) -> str:
        member, now = operation.member, self._scheduler.now
        self._record_timeout(operation, wait)
        operation.call.error = nccl2.WORK_TIMED_OUT
        self._abort_operations(member)
        settings: rules.WatchdogSettings = member.settings
        if not settings.blocking_wait:
            delay = settings.next_check(now) - now
            self._scheduler.after(delay, partial(self._handle_error, member))
        return nccl2.WORK_TIMED_OUT

    def _record_timeout(self, operation: StreamOperation, wait: RankWait) -> None:
        member, elapsed = operation.member, self._scheduler.now - operation.call.posted
        member.has_timed_out = True
        self._run.log(member.rank, nccl2.timed_out(member.settings.prefix, elapsed))
        self._run.fail(wait, nccl2.GROUP_TIMED_OUT)  # the Work's error contains these words too

    def _handle_error(self, member: StreamMember) -> None:
        """Closing the group stops the watchdog, unless the watchdog has already got here."""
        settings, retry = member.settings, partial(self._handle_error, member)
        if member.is_closed or self._scheduler.defer_while_frozen(member.rank, retry):
            return
        if settings.handling.kills:
            text = nccl2.aborting(settings.prefix, member.position, settings.dump_time)
            self._run.log(member.rank, text)
            self._scheduler.after(settings.dump_time, partial(self._terminate, member))
        elif settings.handling.aborts:
            self._abort_operations(member)

    def _terminate(self, member: StreamMember) -> None:
        rank, retry = member.rank, partial(self._terminate, member)
        if rank.alive and not self._scheduler.defer_while_frozen(rank, retry):
            self._run.abort(rank, nccl2.WORK_TIMED_OUT)
