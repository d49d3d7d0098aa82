"""What a backend decides in the life of an operation, and what it can ask of the life cycle."""

from __future__ import annotations

import abc
from collections.abc import Collection, Hashable, Iterable
from typing import Any, Protocol

from emulator.backends.in_flight import MatchedCollective, Operation
from emulator.backends.stores import ErrorReply
from emulator.kernel.tasks import Scheduler, Task
from emulator.model.backend_traits import BackendTraits
from emulator.model.operations import Signature
from emulator.model.trace.calls import Call
from emulator.model.trace.waits import Failure, Wait


class RunServices(Protocol):
    """The parts of the run that a policy acts on. `comm.life_cycle` documents the methods."""

    @property
    def scheduler(self) -> Scheduler[Any]: ...
    def join(self, operation: Operation, key: Hashable, kind: type[MatchedCollective]) -> Any: ...
    def jitter(self, call: Call) -> int: ...
    def duration(self, call: Call) -> int: ...
    def slowest(self, operations: list[Operation]) -> Call: ...
    def transfer(self, call: Call, jitter: int, operations: list[Operation]) -> None: ...
    def end(
        self, operation: Operation, error: str | None = None, missing: tuple[int, ...] = ()
    ) -> None: ...
    def release_followers(self, operation: Operation) -> None: ...
    def leave_collective(self, operation: Operation) -> None: ...
    def report_error(self, operation: Operation, error: str) -> None: ...
    def share_holdup(self, held: Operation, followers: Iterable[Operation]) -> None: ...
    def in_flight(self, rank: Task) -> list[Operation]: ...
    def cut_until(self, source: int, target: int) -> float | None: ...
    def fail(
        self,
        wait: Wait,
        message: str | None,
        closed_by: int | None = None,
        follows: Failure | None = None,
    ) -> Failure: ...
    def log(self, rank: Task, text: str) -> None: ...
    def abort(self, rank: Task, last_words: str) -> None: ...


class Policy(abc.ABC):
    """Each backend's folder has a `policy.py`, whose `POLICY` is a subclass of this.

    One instance serves all of that backend's groups. Its methods are in the order of an
    operation's life.
    """

    def __init__(self, traits: BackendTraits, run: RunServices) -> None:
        self.traits, self.run, self.scheduler = traits, run, run.scheduler

    @staticmethod
    def needs(signature: Signature, position: int, size: int) -> Collection[int] | None:
        """Returns the members that must start before this one can finish, or None for all."""
        return None

    @abc.abstractmethod
    def submit(self, operation: Operation) -> None:
        """Takes an operation that was just posted, and starts or queues it."""

    @abc.abstractmethod
    def start(self, operation: Operation) -> None:
        """Matches an operation that is no longer queued, and transfers those that lack nothing."""

    @abc.abstractmethod
    def has_partners(self, operation: Operation) -> bool:
        """Whether a transfer that a fault has held up can still go ahead."""

    @abc.abstractmethod
    def on_interrupted(self, operation: Operation) -> None:
        """A fault has stopped the operation's transfer, so the operation needs a deadline again."""

    @abc.abstractmethod
    def complete(self, operation: Operation) -> None:
        """The operation's data is across."""

    @abc.abstractmethod
    def begin_wait(self, operation: Operation, timeout: int | None) -> Call:
        """The rank blocks on the operation. Returns the call that really holds the rank up."""

    @abc.abstractmethod
    def time_out_wait(self, operation: Operation, wait: Wait) -> ErrorReply:
        """A wait with a timeout of its own has run out. Returns the error to raise."""

    def drop(self, operation: Operation) -> None:  # noqa: B027
        """The program has let go of a message's Work."""

    @abc.abstractmethod
    def close(self, member: Any) -> None:
        """The rank has destroyed the group."""

    @abc.abstractmethod
    def on_exit(self, member: Any, was_killed: bool) -> None:
        """The member's process has ended."""
