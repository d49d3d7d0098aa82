"""The entries that a real rank writes to its pipe, from which the coordinator builds the trace.

Each rank numbers its own groups and operations, so the numbers differ between ranks.
"""

from __future__ import annotations

import pickle
import struct
from typing import NamedTuple

from emulator.model.faults.fault import ON_THE_NETWORK, FaultKind
from emulator.model.operations import Signature
from emulator.model.source import CallSite
from emulator.model.trace.rendezvous import GroupSpec
from emulator.model.training import TrainingContext

LENGTH = struct.Struct("!Q")

# A rank asks the coordinator for these faults and waits. It carries out all others itself.
COORDINATOR_FAULTS = ON_THE_NETWORK | {
    FaultKind.NODE_LOSS,
    FaultKind.PREEMPT,
    FaultKind.STORE_CRASH,
}


def encode(clock: int, entry: object) -> bytes:
    body = pickle.dumps((clock, entry), pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


class Ready(NamedTuple):
    """The rank has finished its imports, and waits for the run to start."""


class MissingRequirement(NamedTuple):
    """The program asked for a backend or for GPUs that the machine does not have."""

    message: str


class OpPosted(NamedTuple):
    op: int
    group: int
    seq: int
    signature: Signature
    site: CallSite
    continues: bool
    marks: tuple[str, ...] = ()
    training: TrainingContext | None = None


class OpRetracted(NamedTuple):
    """The backend refused the arguments, so the posted operation never started."""

    op: int


class OpEnded(NamedTuple):
    op: int
    error: str | None
    source: int | None = None  # the sender that a receive from any source was matched with


class KeysWritten(NamedTuple):
    store: str
    keys: tuple[str, ...]


class GroupLeft(NamedTuple):
    group: int


class WaitForOp(NamedTuple):
    op: int
    site: CallSite


class WaitForGroup(NamedTuple):
    """The rank is creating a process group."""

    group: int
    store: str
    group_spec: GroupSpec  # its `store` is filled in when the ranks' logs are matched
    site: CallSite
    backend: str
    timeout: int = 0  # before the time scale was applied
    has_gpus: bool = False


class WaitToConnect(NamedTuple):
    """The rank is in its first call on a group that connects lazily, and has posted nothing yet."""

    group: int
    ops: tuple[int, ...]  # of that call
    site: CallSite


class WaitForStore(NamedTuple):
    """The rank is opening a TCPStore, as its server or as a client."""

    store: str
    port: int
    is_server: bool
    expected: int | None  # the number of clients that a server waits for
    site: CallSite


class WaitForKeys(NamedTuple):
    """The rank is in a store call."""

    store: str
    keys: tuple[str, ...]
    site: CallSite
    blocks: bool  # whether the call waits until the keys exist


class WaitForTime(NamedTuple):
    """The main thread is sleeping."""

    site: CallSite


class WaitForThread(NamedTuple):
    """The main thread is joining another, or waiting for an event, a future or a queue."""

    site: CallSite


BlockingCall = (
    WaitForOp
    | WaitForGroup
    | WaitToConnect
    | WaitForStore
    | WaitForKeys
    | WaitForTime
    | WaitForThread
)


class CallReturned(NamedTuple):
    """The thread's innermost blocking call has returned or raised."""

    error: str | None = None


ThreadEntry = OpPosted | BlockingCall | CallReturned
MAIN_THREAD = 0


class OnThread(NamedTuple):
    """An entry of a thread other than the main one. Threads may share a name, but not a number."""

    thread: int
    entry: ThreadEntry
