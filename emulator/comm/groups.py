"""A connected group: its members, their operations in flight, and their lost connections."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from emulator.comm.protocol import Completion, Post
from emulator.comm.world import RankState
from emulator.kernel.clock import Deadline
from emulator.model.operations import Kind
from emulator.model.trace.records import Call, Failure, Group


class Closure(NamedTuple):
    """Why a member's connections are gone."""

    message: str  # what its peers are told
    timeout: Failure | None = None  # its own, if that closed them


@dataclass(eq=False)
class LiveGroup:
    record: Group
    members: list[Member] = field(default_factory=list)
    closed: dict[int, Closure] = field(default_factory=dict)  # by position
    last_closed: int = -1

    @property
    def size(self) -> int:
        return len(self.members)


@dataclass(eq=False)
class Member:
    rank: RankState
    group: LiveGroup
    position: int
    queued: deque[Operation] = field(default_factory=deque)  # collectives with no worker yet
    running: list[Operation] = field(default_factory=list)
    messages: dict[Operation, None] = field(default_factory=dict)  # sends and receives in flight
    # The same in order, by kind, peer and tag. Those that are over are cleared away on sight.
    offers: dict[tuple[Kind, int | None, int], deque[Operation]] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Operation:
    member: Member
    post: Post
    call: Call
    slot: object = None  # the key of the collective that it joined
    deadline: Deadline | None = None
    under_way: bool = False  # it has all that it needs, and only a fault can stop it now
    ending: Completion | None = None  # what it is then on its way to

    def call_off_deadline(self) -> None:
        if self.deadline is not None:
            self.deadline.action = None
            self.deadline = None
