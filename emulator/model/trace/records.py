"""The trace and its entries. Ranks are the launcher's; times are virtual nanoseconds."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from emulator.model.backend_traits import BackendTraits, traits_of_group
from emulator.model.faults.fault import DEFAULT_GROUP, Fault
from emulator.model.operations import POINT_TO_POINT, Kind, Shape, Signature
from emulator.model.source import Error, Frame, Site
from emulator.model.trace.choice_log import ChoiceLog
from emulator.model.trace.totals import Total, Totals

if TYPE_CHECKING:
    from emulator.model.trace.transfer_times import TransferTime
    from emulator.network.cluster import Cluster

PARENT = -1  # in place of a rank, for a process that has only started the ranks


@dataclass(eq=False)
class Group:
    id: int
    name: str  # torch's
    members: tuple[int, ...]  # by position
    is_default: bool
    backend: str = "gloo"
    dimension: str | None = None  # of the scenario's mesh, if the group lies along one
    timeout: int = 0  # of its latest call

    @property
    def traits(self) -> BackendTraits:
        return traits_of_group(self.backend)

    def is_called(self, name: set[int] | str | None) -> bool:
        """As users pick groups: all, the default one, those along a dimension, or by members."""
        if name is None or isinstance(name, str):
            return name in (None, DEFAULT_GROUP if self.is_default else self.dimension)
        return len(self.members) == len(name) and name.issuperset(self.members)


@dataclass(eq=False, slots=True)
class Call:
    rank: int
    group: Group
    position: int
    seq: int  # from 1; collectives and point to point are counted apart
    signature: Signature
    site: Site
    posted: int
    continues: bool = False  # it is a further part of the program's call before it
    ended: int | None = None
    error: str | None = None
    partner: Call | None = field(default=None, repr=False)  # point to point only
    dropped: bool = False  # the program let go of the Work while it was in flight
    marks: tuple[str, ...] = ()
    started: int | None = 0  # a call on a stream may have to wait for its turn there
    after: tuple[Call, ...] = field(default=(), repr=False)  # what it had to wait for
    was_buffered: bool = False  # a send that did not wait for its receive
    is_trimmed: bool = False  # it has left the trace

    @property
    def arrival(self) -> int | None:
        """When its peers could first have met it."""
        return None if self.started is None else max(self.posted, self.started)

    @property
    def peer(self) -> int | None:
        """The rank at the other end of a message, where that is known."""
        if self.partner is not None:
            return self.partner.rank
        position = self.signature.peer
        return None if position is None else self.group.members[position]

    def could_meet(self, other: Call) -> bool:
        """Whether these are an unmatched send and receive that fit each other."""
        return (
            {self.signature.kind, other.signature.kind} == POINT_TO_POINT
            and self.group is other.group
            and self.partner is other.partner is None
            and (self.signature.tag == other.signature.tag or not self.group.traits.matches_tags)
            and self.signature.peer in (other.position, None)
            and other.signature.peer in (self.position, None)
        )


class GroupSpec(NamedTuple):
    """A rank's idea of a group that it is about to join."""

    store: int
    prefix: str
    name: str
    position: int
    size: int
    declared: tuple[int, ...]  # the members that new_group was given; else empty
    is_default: bool
    is_lazy: bool = False  # the group exists, and this is its members' meeting in their first call

    @property
    def meeting(self) -> Hashable:
        """What all the members share."""
        return self[:3] + self[4:]


@dataclass(eq=False, slots=True)
class GroupJoin:
    rank: int
    enrolment: GroupSpec
    site: Site
    posted: int
    group: Group | None = None  # once everyone has come
    made_at: Site | None = None  # of a group that connects in its first operation
    stale: StaleKey | None = None  # the first that it read
    dimension: str | None = None  # as for a group
    is_split: bool = False  # it connects through a parent group, and not through the store

    @property
    def is_in_a_first_call(self) -> bool:
        """As opposed to the call that makes the group."""
        return self.enrolment.is_lazy and not self.is_split and self.site != self.made_at


class StaleKey(NamedTuple):
    """An address that an earlier group left in the store."""

    key: str
    left_by: GroupJoin
    is_from_before: bool = False  # the ranks were started anew since
    did_harm: bool = False


class NewGroup(NamedTuple):
    """A call of new_group, which every rank must make, member or not."""

    world: int  # the default group's id
    name: str
    members: tuple[int, ...]
    is_member: bool
    site: Site


@dataclass(frozen=True, eq=False)
class StoreConnect:
    """A rank opens a TCPStore."""

    rank: int
    port: int
    is_server: bool
    expected: int | None  # how many ranks a server waits for, itself included
    posted: int


KEYS_SHOWN = 200  # of those that a store held when a wait on it failed


@dataclass(eq=False)
class KeyWait:
    store: int
    keys: tuple[str, ...]  # those still missing
    present: tuple[str, ...] = ()  # some of the keys that the store held instead
    met_by: int | None = None  # who set the last of them, too late
    met_at: int | None = None


class Stall(enum.Enum):
    """Ways not to get on that involve no peer the engine knows of."""

    SLEEPING = "sleeping"
    POLLING = "polling"  # sleeping in a loop that never ends
    SPINNING = "spinning"  # running, and not communicating
    OUTSIDE = "outside"  # blocked on something that the engine has no part in
    LOCKED = "locked"  # likewise, and only another rank can release it
    FROZEN = "frozen"  # by a fault
    OVERDUE = "overdue"  # still running when a hardware run reached its deadline
    SILENT = "silent"  # its dump shows no further call, and no more is known


Subject = Call | GroupJoin | StoreConnect | KeyWait | Stall


class Wait(NamedTuple):
    rank: int
    subject: Subject
    site: Site
    since: int


@dataclass(frozen=True, eq=False)
class WaitSnapshot:
    """What every rank was waiting for at the moment when a wait failed."""

    time: int
    waits: dict[int, Wait]


@dataclass(frozen=True, eq=False, slots=True)
class Failure:
    """A wait that ended in an error, or that could never end."""

    wait: Wait
    impasse: WaitSnapshot
    message: str | None  # what the program was told; None if it waits for ever
    closed_by: int | None = None  # the peer whose connection had closed
    follows: Failure | None = None  # the timeout that closed that connection


class Status(str, enum.Enum):
    FINISHED = "finished"
    FAILED = "failed"
    KILLED = "killed"
    STUCK = "stuck"


class End(NamedTuple):
    status: Status
    time: int
    error: Error | None = None
    wait: Wait | None = None  # where it was when it was stopped
    fault: Fault | None = None  # that killed it

    @property
    def shown_status(self) -> Status:
        """To the diagnosis a death by a fault is a failure like any other."""
        return self.status if self.fault is None else Status.KILLED


# For each rank. A site alone is where a rank that is ready to go on last waited.
RankLocations = dict[int, End | Wait | Site | None]


class Hazard(NamedTuple):
    """Something wrong that one rank can see by itself."""

    code: str
    what: str  # completes "rank 0 ..."
    site: Site
    other: tuple[str, Site] | None = None  # the second party to it


class ReplicaState(NamedTuple):
    """A fingerprint of a DDP model, at a moment that is the same on every replica."""

    moment: tuple[int, ...]
    fingerprint: int
    after_step: bool  # of an optimizer; else before a forward pass
    site: Site


class ReplicaShapes(NamedTuple):
    """The parameters of a model that is being wrapped in DDP."""

    moment: tuple[int, int]  # the group, and its count of collectives
    shapes: tuple[Shape, ...]
    site: Site


class UnobservedError(NamedTuple):
    """An operation failed, and the program finished without ever looking."""

    group: int
    seq: int  # negated for a message

    @classmethod
    def of(cls, group: int, seq: int, kind: Kind) -> UnobservedError:
        return cls(group, -seq if kind in POINT_TO_POINT else seq)


class FaultNotApplied(NamedTuple):
    """A fault was due at a call that it could do nothing to."""

    fault: int
    why: str


class DataCorrupted(NamedTuple):
    """A fault has left some rank with wrong values."""

    fault: int


class MarkOpened(NamedTuple):
    """The rank has opened a stretch of this name, which may turn out to hold no operation."""

    name: str


class FaultPointReached(NamedTuple):
    """In a survey: a call that a fault could hit."""

    names: tuple[str, ...]  # its own, then those of its families
    site: Site


class ClockRead(NamedTuple):
    """In a survey."""

    place: tuple[Frame, ...]
    time: int


class CallerMessage(NamedTuple):
    """For whoever started the run. Unlike a return value, it arrives whatever the rank's end."""

    content: object


RankEvent = (
    NewGroup
    | Hazard
    | ReplicaState
    | ReplicaShapes
    | UnobservedError
    | FaultNotApplied
    | DataCorrupted
    | MarkOpened
    | FaultPointReached
    | ClockRead
    | CallerMessage
)


@dataclass(frozen=True, eq=False)
class Injection:
    """A fault fired."""

    fault: Fault
    time: int
    victims: tuple[int, ...]
    rank: int | None = None  # whose call set it off
    occasion: str = ""  # as in "before its 5th all_reduce"
    site: Site = field(default_factory=Site)
    keys: tuple[str, ...] = ()

    @property
    def until(self) -> float:
        return self.time + self.fault.lasts


class UnevenWork(NamedTuple):
    """Processor times since two ranks last met, which differ by more than the waiter's timeout."""

    rank: int
    used: int
    site: Site
    waiter: int
    waiter_used: int
    waiter_site: Site
    timeout: int


class TimedEvent(NamedTuple):
    rank: int
    time: int
    remark: RankEvent


@dataclass
class Trace:
    world: int
    groups: list[Group] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    trimmed: Totals = field(default_factory=Totals)  # of the calls that are no longer among those
    room: float = 0  # with more calls than this, it is time to trim
    joinings: list[GroupJoin] = field(default_factory=list)
    connectings: list[StoreConnect] = field(default_factory=list)
    remarks: list[TimedEvent] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    ends: dict[int, End] = field(default_factory=dict)
    faults: tuple[Fault, ...] = ()
    injections: list[Injection] = field(default_factory=list)
    # By fault and rank, the calls that fitted its trigger until it first fired.
    tallies: Counter[tuple[int, int]] = field(default_factory=Counter)
    holdups: dict[Subject, Injection] = field(default_factory=dict)
    releases: dict[Subject, int] = field(default_factory=dict)  # when those got through after all
    cluster: Cluster | None = None
    passages: list[TransferTime] = field(default_factory=list)
    choices: ChoiceLog = field(default_factory=ChoiceLog)
    notices: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)  # notices for a run that is not ok
    overdue: list[Wait] = field(default_factory=list)  # ranks at the wall-clock limit
    uneven_work: UnevenWork | None = None  # the first
    parent: End | None = None  # of a program that starts its own ranks
    dismissed: frozenset[int] = frozenset()  # ranks that it ended on purpose
    was_heeded: bool = False  # it has read the exit code of one that failed
    launcher_port: int | None = None
    is_real: bool = False  # then times are real
    is_imported: bool = False  # from dumps, which do not say whether a rank finished
    machines: int = 1  # on which the real ranks ran
    time_scale: float = 1  # what real times were divided by
    deterministic: bool = True
    attempt: int = 0  # how many restarts came before
    start: int = 0
    start_time: int | None = None  # what the wall clock read at time 0, if it was virtual
    is_restartable: bool = False
    duration: int = 0  # from the start of the run, and so of its first attempt
    digest: str = ""

    def totals(self) -> list[Total]:
        """Of all the calls of the run, trimmed or not."""
        return [*self.trimmed, *Totals().add(c for c in self.calls if c.posted <= self.duration)]

    def firings(self, fault: Fault) -> list[Injection]:
        return [
            it
            for it in self.injections
            if it.fault.index == fault.index and self.start <= it.time <= self.duration
        ]
