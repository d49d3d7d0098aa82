"""What a real rank writes to its pipe. Groups and operations are numbered by that rank."""

from __future__ import annotations

import pickle
import struct
from typing import NamedTuple

from emulator.model.faults.fault import FaultKind
from emulator.model.operations import Signature
from emulator.model.source import Site
from emulator.model.trace.records import GroupSpec

LENGTH = struct.Struct("!Q")

# The rank asks for these and waits. Every other fault it carries out itself.
STRUCK_FROM_AFAR = frozenset({FaultKind.NODE_LOSS, FaultKind.STORE_CRASH})


def encode(clock: int, entry: object) -> bytes:
    body = pickle.dumps((clock, entry), pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


class Ready(NamedTuple):
    pass


class Lacks(NamedTuple):
    """The program asked for a backend or for GPUs that are not there."""

    what: str


class Posts(NamedTuple):
    op: int
    group: int
    seq: int
    signature: Signature
    site: Site
    continues: bool
    marks: tuple[str, ...] = ()


class Retracts(NamedTuple):
    """The backend refused the arguments, so there never was such an operation."""

    op: int


class Ends(NamedTuple):
    op: int
    error: str | None
    source: int | None = None


class Writes(NamedTuple):
    store: str
    keys: tuple[str, ...]


class Leaves(NamedTuple):
    group: int


class Awaits(NamedTuple):
    op: int
    site: Site


class Joins(NamedTuple):
    group: int
    store: str
    enrolment: GroupSpec  # but for its store
    site: Site
    backend: str
    timeout: int = 0  # before it was scaled


class Dials(NamedTuple):
    store: str
    port: int
    is_server: bool
    expected: int | None
    site: Site


class Asks(NamedTuple):
    store: str
    keys: tuple[str, ...]
    site: Site
    blocks: bool  # until the keys are there


class Sleeps(NamedTuple):
    site: Site


Block = Awaits | Joins | Dials | Asks | Sleeps


class Returns(NamedTuple):
    """From the latest block."""

    error: str | None = None
