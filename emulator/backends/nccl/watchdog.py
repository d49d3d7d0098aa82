"""The watchdog and monitor threads of torch's `ProcessGroupNCCL`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from emulator.backends.nccl import rules
from emulator.backends.policy import RunServices
from emulator.backends.stream_policy import StreamMember, StreamOperation
from emulator.model.source import CallSite
from emulator.model.trace.waits import Failure, NoProgress, RankWait


class Watchdog:
    def __init__(self, run: RunServices, abort_group: Callable[[StreamMember], None]) -> None:
        self._run, self._scheduler, self._abort_group = run, run.scheduler, abort_group
        self._unsignalled: list[StreamMember] = []  # default-group members not yet told to dump
        self._last_signal: object = None

    def monitor(self, member: StreamMember) -> None:
        """The monitor thread of a rank's default group listens for the signal to dump."""
        self._unsignalled.append(member)

    def _record_timeout(self, operation: StreamOperation) -> str:
        call, label = operation.call, operation.post.launch.label
        call.error = rules.timed_out(call.position, label, self._scheduler.now - call.posted)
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
        status = operation.post.launch.number, member.last_enqueued, member.last_completed
        stack = [
            f"#{depth} {frame.function} from {frame.file}:{frame.line}"
            for depth, frame in enumerate(operation.call.site.frames)
        ]
        lines = [message, rules.failure_detected(settings.prefix, *status)]
        run.log(member.rank, "\n".join([*lines, "Stack trace of the failed collective: ", *stack]))
        if settings.dump_time:
            run.log(member.rank, f"{settings.prefix}First PG on this rank to signal dumping.")
            if self._last_signal != (signal := (scheduler.now, member.store)):
                self._last_signal = signal  # another through the same store would add nothing
                scheduler.after(rules.MONITOR_INTERVAL, partial(self._signal, member, failure))
        scheduler.after(settings.dump_time, partial(self._handle_error, member, message))

    def _handle_error(self, member: StreamMember, message: str) -> None:
        """Does what TORCH_NCCL_ASYNC_ERROR_HANDLING says."""
        run, rank, settings = self._run, member.rank, member.settings
        retry = partial(self._handle_error, member, message)
        if not rank.alive or self._scheduler.defer_while_frozen(rank, retry):
            return
        run.log(rank, rules.may_be_corrupt(member.position))
        if settings.handling.kills:
            run.log(rank, rules.going_down(member.position))
            run.abort(rank, rules.terminated(settings.prefix, message))
        elif settings.handling.aborts:
            self._abort_group(member)

    def _signal(self, sender: StreamMember, failure: Failure) -> None:
        """Tells every rank's monitor to dump, through the store."""
        if sender.store is not None and sender.store.is_gone:
            return
        members, self._unsignalled = self._unsignalled, []
        by_heartbeat: defaultdict[int, list[StreamMember]] = defaultdict(list)
        for member in sorted(members, key=lambda member: member.rank.index):
            settings: rules.WatchdogSettings = member.settings
            if not settings.dump_time or settings.blocking_wait or member.is_closed:
                continue
            if self._scheduler.now >= member.rank.frozen_until:
                origin = None if member.rank is sender.rank else sender.rank.index
                status = member.last_enqueued, member.last_completed
                lines = rules.dump_signal(settings.prefix, origin, *status)
                self._run.log(member.rank, "\n".join(lines))
            if settings.heartbeat:
                by_heartbeat[settings.heartbeat].append(member)
        for heartbeat, to_end in by_heartbeat.items():
            self._scheduler.deadline(heartbeat, partial(self._terminate, to_end, failure))

    def _terminate(self, members: list[StreamMember], failure: Failure) -> None:
        """The monitor ends a rank that is still there a heartbeat after the signal."""
        for member in members:
            rank, retry = member.rank, partial(self._terminate, [member], failure)
            if member.is_closed or self._scheduler.defer_while_frozen(rank, retry):
                continue
            message = rules.ended_by_the_monitor(member.settings.prefix)
            wait = rank.wait or RankWait(
                rank.index, NoProgress.SLEEPING, CallSite(), self._scheduler.now
            )
            self._run.fail(wait, message, follows=failure)
            self._run.abort(rank, message)

    def time_out_wait(self, operation: StreamOperation, wait: RankWait) -> str:
        member, message = operation.member, self._record_timeout(operation)
        position, label = member.position, operation.post.launch.label
        given_up = f"[Rank {position}] Work {label} timed out in blocking wait."
        lines = message, given_up, rules.may_be_corrupt(position), rules.going_down(position)
        self._run.log(member.rank, "\n".join(lines))
        self._run.fail(wait, message)
        self._abort_group(member)
        return message
