"""NCCL in the engine. NCCL itself never times out: only torch's watchdog ends a hang."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from emulator.backends.in_flight import LiveGroup, MatchedCollective
from emulator.backends.nccl import rules
from emulator.backends.nccl.lone_roots import LoneRoots
from emulator.backends.nccl.watchdog import Nccl2Watchdog, Watchdog
from emulator.backends.policy import RunServices
from emulator.backends.stores import ErrorReply
from emulator.backends.stream_policy import GroupStore, StreamMember, StreamOperation, StreamPolicy
from emulator.kernel.tasks import Task
from emulator.model.backend_traits import BackendTraits
from emulator.model.job import MOST_GPUS
from emulator.model.trace.waits import RankWait


def _backend_error(message: str) -> ErrorReply:
    return ErrorReply("DistBackendError", message)


class NcclPolicy(StreamPolicy):
    shares_unique_id = True

    def __init__(self, traits: BackendTraits, run: RunServices) -> None:
        super().__init__(traits, run, rules.SEND_SLOTS)
        self._watchdog = Watchdog(run, self.close)
        self._nccl2_watchdog = Nccl2Watchdog(run, self.abort_operations)
        self._lone_roots = LoneRoots(self._messages.buffer_size, self._transfer)

    def _watchdog_of(self, member: StreamMember) -> Watchdog | Nccl2Watchdog:
        return self._nccl2_watchdog if member.settings.is_nccl2 else self._watchdog

    def add_member(
        self, rank: Task, group: LiveGroup, position: int, store: GroupStore | None, settings: Any
    ) -> StreamMember:
        member = super().add_member(rank, group, position, store, settings)
        if settings.hears_dump_signal:
            self._watchdog.monitor(member)
        return member

    def connect_error(self, member: StreamMember, key: str, store_error: ErrorReply) -> ErrorReply:
        if member.settings.is_nccl2:
            return store_error
        return _backend_error(rules.no_unique_id(member.position, key, store_error.message))

    def check_gpus(self, gpus: Mapping[int, int | None]) -> ErrorReply | None:
        first_on: dict[int, int] = {}
        for position, gpu in sorted(gpus.items()):
            if gpu is not None and first_on.setdefault(gpu, position) != position:
                return _backend_error(rules.duplicate_gpu(first_on[gpu], position, gpu % MOST_GPUS))
        return None

    def stale_id_error(self) -> tuple[int, ErrorReply]:
        return rules.TIME_TO_REDIAL, _backend_error(rules.root_is_gone())

    def _on_arrival(self, operation: StreamOperation, collective: MatchedCollective) -> None:
        super()._on_arrival(operation, collective)
        self._lone_roots.try_to_end(collective)

    def close(self, member: StreamMember) -> None:
        super().close(member)
        self._lone_roots.note_a_departure(member)

    def on_exit(self, member: StreamMember, was_killed: bool) -> None:
        super().on_exit(member, was_killed)
        if not was_killed:
            self._lone_roots.note_a_departure(member)

    def _set_deadline(self, operation: StreamOperation, keeps_order: bool = False) -> None:
        settings: rules.WatchdogSettings = operation.member.settings
        if (timeout := operation.post.timeout) and not settings.blocking_wait:
            due, now = operation.call.posted + timeout, self.scheduler.now
            check = settings.next_check(due if due > now else now)
            self.scheduler.set_deadline(operation, check, keeps_order)

    def _expire(self, operation: StreamOperation) -> None:
        member = operation.member
        if operation.has_deadline and not self.scheduler.defer_while_frozen(
            member.rank, operation.expire
        ):
            self._watchdog_of(member).time_out(operation)

    def _gives_up(self, member: StreamMember) -> bool:
        settings: rules.WatchdogSettings = member.settings
        return settings.is_nccl2 and settings.handling.kills

    def abort_error(self, member: StreamMember) -> str:
        return rules.NCCL2_FAILED if member.settings.is_nccl2 else rules.aborted(member.position)

    def time_out_wait(self, operation: StreamOperation, wait: RankWait) -> ErrorReply:
        return _backend_error(self._watchdog_of(operation.member).time_out_wait(operation, wait))


POLICY = NcclPolicy
