"""A turn that has not ended promptly: the thread is busy, or blocked outside the engine."""

from __future__ import annotations

from dataclasses import dataclass, field

from emulator.comm import protocol
from emulator.comm.protocol import BlockedOutside, Message, Releaser, Request
from emulator.comm.world import RankTask, World
from emulator.engine import threads
from emulator.kernel.real_time import monotonic
from emulator.model.source import CallSite
from emulator.model.trace.waits import NoProgress, RankWait

# All of these are in real seconds.
CHECK_INTERVAL = 0.02
IDLE_BEFORE_ASIDE = 1.0
_BUSY_BEFORE_ASIDE = 5.0  # for a thread that seems to spin until another changes something

COMMUNICATION = frozenset(
    {protocol.Post, protocol.BlockingPost, protocol.Await, protocol.Connect, protocol.JoinGroup}
    | {protocol.OpenStore, protocol.StoreCall, protocol.AwaitSiblings}
)


def communicates(messages: list[Message]) -> bool:
    return not COMMUNICATION.isdisjoint(map(type, messages))


def has_work(request: object) -> bool:
    """Whether a thread that is back from outside the engine has something to do."""
    return request is not None and not (type(request) is protocol.Unblocked and request.has_expired)


@dataclass(eq=False)
class LongTurn:
    task: RankTask
    began: float = field(default_factory=monotonic)
    busy_at: float = field(default_factory=monotonic)
    sampled_at: float = field(default_factory=monotonic)
    blocked: BlockedOutside | None = None
    messages: list[Message] = field(default_factory=list)
    is_over: bool = False

    @property
    def releaser(self) -> Releaser:
        if self.blocked is None:
            return Releaser.UNKNOWN
        return Releaser.TASK if self._awaits_only_tasks() else self.blocked.releaser

    def _awaits_only_tasks(self) -> bool:
        """Whether all the rank's children are emulated, and none of them is outside the engine."""
        if not (self.blocked and self.blocked.children and (helpers := self.task.main.helpers)):
            return False
        emulated = {pid for helper in helpers for pid in helper.pids}
        is_any_outside = any(task.is_outside for helper in helpers for task in helper.tasks)
        return emulated.issuperset(self.blocked.children) and not is_any_outside

    @property
    def needs_another_rank(self) -> bool:
        has_timeout = self.blocked is not None and self.blocked.has_timeout
        return self.releaser is Releaser.TASK and not has_timeout

    def receive(self, seconds: float) -> None:
        if not self.is_over:
            self.add(threads.receive(self.task, seconds), checks_activity=seconds > 0)

    def add(self, messages: list[Message], checks_activity: bool = True) -> None:
        for message in messages:
            if isinstance(message, BlockedOutside):
                self.blocked = message
            else:
                self.messages.append(message)
                self.is_over = isinstance(message, Request)
        if self.is_over:
            return
        if messages or (checks_activity and not self.task.host.is_idle(self._thread)):
            self.busy_at = monotonic()

    def idle_for(self) -> float:
        return monotonic() - self.busy_at

    def may_be_spinning(self) -> bool:
        if self.blocked or monotonic() - self.sampled_at < _BUSY_BEFORE_ASIDE:
            return False
        self.sampled_at = monotonic()
        return self.task.host.may_be_spinning(self._thread)

    @property
    def _thread(self) -> protocol.ThreadStarted | None:
        return self.task.background.started if self.task.background else None

    def as_wait(self, world: World) -> RankWait:
        if self.needs_another_rank:
            stall = NoProgress.LOCKED
        elif self.blocked or self.idle_for() > IDLE_BEFORE_ASIDE / 2:
            stall = NoProgress.OUTSIDE
        else:
            stall = NoProgress.SPINNING
        if self.blocked:
            return world.new_wait(self.task, stall, self.blocked.site)
        site = CallSite(
            self.task.host.stack(self._thread), thread=self._thread and self._thread.name
        )
        return world.new_wait(self.task, stall, site)
