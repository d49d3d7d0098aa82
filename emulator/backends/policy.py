"""What a backend decides in the life of an operation, and what it can ask of the life cycle."""

from __future__ import annotations

import abc
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, Generic, Protocol

from emulator.backends.in_flight import AnyOperation, M, MatchedCollective, Operation
from emulator.backends.outages import Outage
from emulator.backends.stores import ErrorReply
from emulator.kernel.tasks import Scheduler, Task
from emulator.model.backend_traits import BackendTraits
from emulator.model.operations import Signature
from emulator.model.recorder_entries import DumpFile
from emulator.model.trace.calls import Call
from emulator.model.trace.waits import Failure, RankWait


class RunServices(Protocol):
    """The parts of the run that a policy acts on. `comm.life_cycle` documents the methods."""

    @property
    def scheduler(self) -> Scheduler[Any]: ...
    def join(
        self, operation: AnyOperation, key: Hashable, kind: type[MatchedCollective]
    ) -> Any: ...
    def jitter(self, call: Call) -> int: ...
    def duration(self, call: Call) -> int: ...
    def slowest(self, operations: list[AnyOperation]) -> Call: ...
    def transfer(self, call: Call, jitter: int, operations: list[AnyOperation]) -> None: ...
    def end(
        self, operation: AnyOperation, error: str | None = None, missing: tuple[int, ...] = ()
    ) -> None: ...
    def release_followers(self, operation: AnyOperation) -> None: ...
    def leave_collective(self, operation: AnyOperation) -> None: ...
    def report_error(self, operation: AnyOperation, error: str) -> None: ...
    def blame_same_fault(self, held: AnyOperation, followers: Iterable[AnyOperation]) -> None: ...
    def in_flight(self, rank: Task) -> list[AnyOperation]: ...
    def cut_until(self, source: int, target: int) -> float | None: ...
    def outages(self, operation: AnyOperation) -> list[Outage]: ...
    def fail(
        self,
        wait: RankWait,
        message: str | None,
        closed_by: int | None = None,
        follows: Failure | None = None,
    ) -> Failure: ...
    def log(self, rank: Task, text: str) -> None: ...
    def write_dumps(self, recorder: str, files: Mapping[Task, DumpFile]) -> None: ...
    def abort(self, rank: Task, last_words: str) -> None: ...


class Policy(abc.ABC, Generic[M]):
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
    def submit(self, operation: Operation[M]) -> None:
        """Takes an operation that was just posted, and starts or queues it."""

    @abc.abstractmethod
    def start(self, operation: Operation[M]) -> None:
        """Matches an operation that is no longer queued, and transfers those that lack nothing."""

    @abc.abstractmethod
    def has_partners(self, operation: Operation[M]) -> bool:
        """Whether a transfer that a fault has held up can still go ahead."""

    @abc.abstractmethod
    def on_interrupted(self, operation: Operation[M]) -> None:
        """A fault has stopped the operation's transfer, so the operation needs a deadline again."""

    @abc.abstractmethod
    def complete(self, operation: Operation[M]) -> None:
        """The operation's data is across."""

    @abc.abstractmethod
    def begin_wait(self, operation: Operation[M], timeout: int | None) -> Call:
        """The rank blocks on the operation. Returns the call that really holds the rank up."""

    @abc.abstractmethod
    def time_out_wait(self, operation: Operation[M], wait: RankWait) -> ErrorReply:
        """A wait with a timeout of its own has run out. Returns the error to raise."""

    def drop(self, operation: Operation[M]) -> None:
        """The program has let go of a message's Work."""

    @abc.abstractmethod
    def close(self, member: M) -> None:
        """The rank has destroyed the group."""

    @abc.abstractmethod
    def on_exit(self, member: M, was_killed: bool) -> None:
        """The member's process has ended."""
