"""Groups and operations while a run goes on, as the life cycle and the policies share them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from emulator.backends.round_numbers import RoundNumbers
from emulator.kernel.clock import Timer
from emulator.kernel.tasks import Task
from emulator.model.borrowed_buffers import BorrowedBuffer
from emulator.model.chunks import Chunks
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.waits import RankWait


class PostedCall(Protocol):
    """What a policy reads of the message in which a rank posted an operation."""

    @property
    def op(self) -> int: ...
    @property
    def timeout(self) -> int: ...
    @property
    def payload(self) -> Chunks | BorrowedBuffer | None: ...
    @property
    def parts(self) -> Chunks: ...
    @property
    def launch(self) -> Any: ...


@dataclass(eq=False, slots=True)
class LiveGroup:
    record: Group
    policy: Any  # of its backend
    members: dict[int, Any] = field(default_factory=dict)  # the policy's own, by position
    collectives: dict[Hashable, Any] = field(default_factory=dict)  # likewise, by match key
    numbers: RoundNumbers | None = None  # once a collective has used a further communicator

    @property
    def size(self) -> int:
        return len(self.record.members)


@dataclass(eq=False, slots=True)
class Member:
    """One rank's place in one group. A policy adds its own state in a subclass."""

    rank: Task
    group: LiveGroup
    position: int
    on_timeout: Callable[[AnyOperation], None]  # the policy's, for when a deadline passes


M = TypeVar("M", bound=Member)


@dataclass(eq=False, slots=True)
class MatchedCollective:
    """The one record of a whole collective, from its first member's start to its last one's end."""

    key: Hashable
    size: int
    present: dict[int, AnyOperation] = field(default_factory=dict)  # by position
    departures: int = 0
    is_on_the_host: bool = False  # on a backend that runs CPU and GPU collectives differently


@dataclass(eq=False, slots=True)
class Operation(Timer, Generic[M]):
    """One member's side of a collective or a message."""

    member: M
    post: PostedCall
    call: Call
    poster: Any = None  # the task of the thread that posted it
    collective: Any = None  # of the policy's own subclass of MatchedCollective
    behind: Sequence[AnyOperation] = ()  # those that must end first, on its stream or communicator
    is_held: bool = False  # its GPU has other work to do first
    followers: list[AnyOperation] | None = None  # those that have this one in `behind`
    is_under_way: bool = False  # it has all that it needs, and only a fault can stop it
    transfer: object = None  # identifies the transfer whose arrival is to complete it
    result: Chunks = ()
    source: int | None = None  # of a receive
    lag: int = 0  # of its rank when it was posted, as `Workloads` counts that

    @property
    def can_start(self) -> bool:
        return not (self.behind or self.is_held)

    def expire(self) -> None:
        self.member.on_timeout(self)

    def head(self) -> AnyOperation:
        """Returns the started operation that this one is queued behind, or else this one."""
        operation: AnyOperation = self
        while operation.behind:
            operation = operation.behind[0]
        return operation

    def as_wait(self) -> RankWait:
        """Returns the rank's wait for this operation, or what that would be if the rank waited."""
        call = self.head().call
        wait: RankWait | None = self.member.rank.wait
        if wait is not None and wait.subject is call:
            return wait
        return RankWait(call.rank, call, call.site, call.posted)


AnyOperation = Operation[Any]  # of whichever backend
