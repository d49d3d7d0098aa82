"""What ranks wait for, how waits fail, and how ranks end."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from emulator.model.faults.fault import Fault
from emulator.model.source import CallSite, ErrorInfo
from emulator.model.trace.calls import Call
from emulator.model.trace.rendezvous import GroupJoin, KeyWait, StoreConnect

PARENT = -1  # stands in place of a rank for the process that spawned the ranks
# The `api` of a host's site, if only the whole GPU's synchronization makes it wait for that call.
WHOLE_GPU = "synchronize"


class NoProgress(enum.Enum):
    """The ways in which a rank makes no progress without waiting for any known peer."""

    SLEEPING = "sleeping"
    COMPUTING = "computing"  # waiting for kernels on its own GPU
    POLLING = "polling"  # sleeping in a loop that never ends
    SPINNING = "spinning"  # running without communicating
    OUTSIDE = "outside"  # blocked on something that the engine does not emulate
    LOCKED = "locked"  # on a lock or the like, which only another thread or rank can release
    FROZEN = "frozen"  # by a fault
    OVERDUE = "overdue"  # still running when a hardware run reached its deadline
    SILENT = "silent"  # its dump shows no further call, and nothing more is known


WaitSubject = Call | GroupJoin | StoreConnect | KeyWait | NoProgress


class ThreadWait(NamedTuple):
    """The lock, queue or the like on which a thread is blocked."""

    text: str  # completes the sentence "it waits ..."
    holder: int | None = None  # the number of the rank's thread that must act, if that is known
    is_in_a_cycle: bool = False
    advice: str | None = None  # for a wait that is on no lock or queue


class RankWait(NamedTuple):
    rank: int
    subject: WaitSubject
    site: CallSite
    since: int
    on: ThreadWait | None = None
    other_threads: tuple[RankWait, ...] = ()  # of the rank, that were blocked at the time
    host_site: CallSite | None = None  # where the host waits, for a call that is on a stream


@dataclass(frozen=True, eq=False)
class WaitSnapshot:
    """What every rank was waiting for at the moment when a wait failed.

    A rank whose main thread waits for another of its threads has the wait of that thread.
    """

    time: int
    waits: Mapping[int, RankWait]


@dataclass(frozen=True, eq=False, slots=True)
class Failure:
    """A wait that ended in an error, or that could never end."""

    wait: RankWait
    snapshot: WaitSnapshot
    message: str | None  # the error that the program got; None if it waits for ever
    closed_by: int | None = None  # the peer whose connection had closed
    follows: Failure | None = None  # the timeout that closed that connection


class Status(str, enum.Enum):
    FINISHED = "finished"
    FAILED = "failed"
    KILLED = "killed"
    STUCK = "stuck"


class RankEnd(NamedTuple):
    """How a rank ended."""

    status: Status
    time: int
    error: ErrorInfo | None = None
    wait: RankWait | None = None  # what the rank was waiting for when it was stopped
    fault: Fault | None = None  # the fault that killed it

    @property
    def shown_status(self) -> Status:
        """Users see a death by a fault as killed, though the diagnosis treats it as a failure."""
        return self.status if self.fault is None else Status.KILLED


# Where each rank is. A bare site is the last wait of a rank that is ready to run.
RankLocations = dict[int, RankEnd | RankWait | CallSite | None]


class UnevenWork(NamedTuple):
    """A rank computed for so much longer than a peer that the peer would really have timed out.

    The times are processor times since the two last communicated.
    """

    rank: int
    used: int
    site: CallSite
    waiter: int
    waiter_used: int
    waiter_site: CallSite
    timeout: int
