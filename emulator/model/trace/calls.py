"""Process groups, and the calls that ranks make on them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from emulator.model.backend_traits import BackendTraits
from emulator.model.faults.fault import DEFAULT_GROUP
from emulator.model.operations import POINT_TO_POINT, Signature
from emulator.model.recorder_entries import Entry
from emulator.model.source import CallSite
from emulator.model.training import TrainingContext


@dataclass(eq=False)
class Group:
    id: int
    name: str  # torch's name for it
    members: tuple[int, ...]  # global ranks, in the order of their positions in the group
    is_default: bool
    backend: str  # the name that it was created with, which is only for showing
    traits: BackendTraits
    dimension: str | None = None  # of the scenario's mesh, if the group lies along one
    timeout: int = 0  # of the group's latest call
    label: str = ""  # what tells it from other groups with the same members

    def is_selected_by(self, name: set[int] | str | None) -> bool:
        """Whether a user selects this group: by None, "default", a dimension or its members."""
        if name is None or isinstance(name, str):
            return name in (None, DEFAULT_GROUP if self.is_default else self.dimension)
        return len(self.members) == len(name) and name.issuperset(self.members)


class QueuePlace(NamedTuple):
    """A launch on one of a rank's GPU queues."""

    queue: int
    count: int  # type: ignore[assignment]
    clock: tuple[tuple[int, int], ...] = ()  # for each queue, how many launches come before it


@dataclass(eq=False, slots=True)
class Call:
    """One rank's side of a collective or a message."""

    rank: int
    group: Group
    position: int  # the rank within the group
    seq: int  # from 1; collectives and messages are numbered separately
    signature: Signature
    site: CallSite
    posted: int
    continues: bool = False  # the program's previous call needed this further operation
    ended: int | None = None
    error: str | None = None
    partner: Call | None = field(default=None, repr=False)  # the other side of a message
    dropped: bool = False  # the program let go of the Work while it was in flight
    marks: tuple[str, ...] = ()
    started: int | None = 0  # when it reached the front of its stream; None until then
    computes_until: int = 0  # when its GPU is done with the kernels ahead of it, once that is known
    after: tuple[Call, ...] = field(default=(), repr=False)  # calls ahead of it on streams
    place: QueuePlace | None = None  # among the kernels of a rank with data
    was_buffered: bool = False  # a send, or a broadcast's root, that did not wait for a receiver
    # The pairs of positions that its data crosses, if its backend knows them while it is in flight.
    hops: Iterable[tuple[int, int]] | None = field(default=None, repr=False)
    is_trimmed: bool = False  # it has been removed from the trace
    communicator: int = 0  # which of the group's; only calls on the same one can match
    own_seq: int | None = None  # the rank's own count, if several communicators make `seq` differ
    training: TrainingContext | None = None
    entries: tuple[Entry, ...] = field(default=(), repr=False)  # if the rank has made its own

    @property
    def arrival(self) -> int | None:
        """The time from which the call could match those of its peers."""
        return None if self.started is None else max(self.posted, self.started)

    @property
    def peer(self) -> int | None:
        """The global rank at the other end of a message, if that is known."""
        if self.partner is not None:
            return self.partner.rank
        position = self.signature.peer
        return None if position is None else self.group.members[position]

    def could_match(self, other: Call) -> bool:
        """Whether these are an unmatched send and receive that fit each other."""
        return (
            {self.signature.kind, other.signature.kind} == POINT_TO_POINT
            and self.group is other.group
            and self.communicator == other.communicator
            and self.partner is other.partner is None
            and (self.signature.tag == other.signature.tag or not self.group.traits.matches_tags)
            and self.signature.peer in (other.position, None)
            and other.signature.peer in (self.position, None)
        )
