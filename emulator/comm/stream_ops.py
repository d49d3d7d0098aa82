"""An NCCL or UCC operation, as the engine holds it."""

from __future__ import annotations

from dataclasses import dataclass, field

from emulator.comm.communicators import Seat
from emulator.comm.protocol import Completion, Post, StreamLaunch
from emulator.kernel.clock import Deadline
from emulator.model.trace.records import Call, Wait


@dataclass(eq=False, slots=True)
class Kernel:
    seat: Seat
    post: Post
    launch: StreamLaunch
    call: Call
    order: int  # among deadlines
    behind: list[Kernel] = field(default_factory=list)  # on its stream or its communicator
    ahead_of: list[Kernel] = field(default_factory=list)
    slot: object = None
    deadline: Deadline | None = None
    under_way: bool = False
    ending: Completion | None = None
    held_back: Completion | None = None  # UCC reports completions in the order of posting

    def call_off_deadline(self) -> None:
        if self.deadline is not None:
            self.deadline.action = None
            self.deadline = None

    def head(self) -> Kernel:
        """The one that is running, and that this one is queued behind."""
        kernel = self
        while kernel.behind:
            kernel = kernel.behind[0]
        return kernel

    def as_wait(self) -> Wait:
        call, wait = self.head().call, self.seat.rank.wait
        if wait is not None and wait.subject is call:
            return wait
        return Wait(call.rank, call, call.site, call.posted)
