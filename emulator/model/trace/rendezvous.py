"""How ranks find each other: joining a group, connecting to a store, and waiting for its keys."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from emulator.model.source import CallSite
from emulator.model.trace.calls import Group
from emulator.model.training import TrainingContext

KEYS_SHOWN = 200  # the most keys that `KeyWait.present` holds


class GroupSpec(NamedTuple):
    """One rank's description of a group that it is about to join."""

    store: int
    prefix: str
    name: str
    position: int
    size: int
    declared: tuple[int, ...]  # the members that new_group was given; otherwise empty
    is_default: bool
    is_lazy: bool = False  # the group already exists, and its members connect in their first call

    @property
    def rendezvous_key(self) -> Hashable:
        """All fields but the position: the key on which the members must agree."""
        return self[:3] + self[4:]

    @property
    def namespace(self) -> tuple[int, str]:
        """Where the members publish their addresses."""
        return self.store, self.prefix


@dataclass(eq=False, slots=True)
class GroupJoin:
    rank: int
    group_spec: GroupSpec
    site: CallSite
    posted: int
    group: Group | None = None  # set once all members have joined
    made_at: CallSite | None = None  # where a group that connects lazily was created
    stale: StaleKey | None = None  # the first stale key that the rank read
    dimension: str | None = None  # as in `Group`
    is_split: bool = False  # the group connects through its parent group, not through the store
    is_pair: bool = False  # only two ranks connect, for their messages
    is_transport: bool = False  # the communicator exists, and lacks its rings or one direction
    is_in_a_collective: bool = False
    gpus: tuple[int, ...] = ()  # on which the rank has used the group, the latest last
    label: str = ""  # as in `Group`
    training: TrainingContext | None = None  # of the call that connects

    @property
    def is_in_a_first_call(self) -> bool:
        """Whether the rank connects in an operation, rather than where it creates the group."""
        return self.group_spec.is_lazy and not self.is_split and self.site != self.made_at

    @property
    def is_on_another_gpu(self) -> bool:
        """Whether the rank needs a further communicator, because it has changed its GPU."""
        return len(self.gpus) > 1 and not (self.is_pair or self.is_transport or self.is_split)


class StaleKey(NamedTuple):
    """An address that an earlier group left in the store."""

    key: str
    left_by: GroupJoin
    is_from_earlier_attempt: bool = False  # the job has restarted since the key was written
    did_harm: bool = False


@dataclass(frozen=True, eq=False)
class StoreConnect:
    """A rank opens a TCPStore."""

    rank: int
    port: int
    is_server: bool
    expected: int | None  # how many ranks a server waits for, itself included
    posted: int
    is_counted: bool = True  # by a server that waits for its clients


@dataclass(eq=False)
class KeyWait:
    store: int
    keys: tuple[str, ...]  # those that are still missing
    present: tuple[str, ...] = ()  # keys that the store held when the wait failed
    set_by: int | None = None  # the rank that set the last missing key, too late
    set_at: int | None = None
