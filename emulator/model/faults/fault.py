"""A fault, as checked and resolved from what the user wrote. Times are nanoseconds."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from emulator.network.parts import ClusterPart

FOREVER = math.inf


class FaultKind(str, enum.Enum):
    CRASH = "crash"
    RAISE = "raise"
    STALL = "stall"
    SLOW = "slow"
    LATE_START = "late_start"
    NODE_LOSS = "node_loss"
    SKIP = "skip"
    REPEAT = "repeat"
    SWAP = "swap"
    WRONG_SHAPE = "wrong_shape"
    WRONG_DTYPE = "wrong_dtype"
    BIT_FLIP = "bit_flip"
    NAN = "nan"
    PARTITION = "partition"
    FLAP = "flap"
    DELAY = "delay"
    CUT = "cut"
    THROTTLE = "throttle"
    STORE_CRASH = "store_crash"
    STORE_SLOW = "store_slow"
    LOST_WRITE = "lost_write"


ON_THE_NETWORK = frozenset(
    {FaultKind.PARTITION, FaultKind.FLAP, FaultKind.DELAY, FaultKind.CUT, FaultKind.THROTTLE}
)
ON_DATA = frozenset({FaultKind.BIT_FLIP, FaultKind.NAN})
DEADLY = frozenset({FaultKind.CRASH, FaultKind.NODE_LOSS, FaultKind.STORE_CRASH})
# These act from outside a rank's code, so a timer can set them off wherever the rank is.
FROM_OUTSIDE = DEADLY | ON_THE_NETWORK | {FaultKind.STALL}


class Phase(str, enum.Enum):
    BEFORE = "before"
    DURING = "during"
    AFTER = "after"


# Names of operations in a trigger, beside the kinds of collectives and messages.
ANY = "any"
COLLECTIVE = "collective"
INIT = "init_process_group"
NEW_GROUP = "new_group"
STORE = "store"
STORE_WRITE = "store_write"
STORE_USE = "store_use"  # a store call, or the creation of a group; only for store_slow
START = "start"  # of the program; only for late_start

STORE_WRITES = {
    "set": "store_set",
    "multi_set": "store_set",
    "add": "store_add",
    "append": "store_append",
    "compare_set": "store_compare_set",
    "delete_key": "store_delete_key",
    "queue_push": "store_queue_push",
}
STORE_CALLS = STORE_WRITES | {
    "get": "store_get",
    "multi_get": "store_get",
    "wait": "store_wait",
    "check": "store_check",
    "barrier": "store_barrier",
    "queue_pop": "store_queue_pop",
}
STORE_WAITS = frozenset({"get", "multi_get", "wait", "barrier", "queue_pop"})

DEFAULT_GROUP = "default"
EVERY_ATTEMPT = "all"


@dataclass(frozen=True)
class Trigger:
    phase: Phase = Phase.BEFORE
    operation: str | None = None  # None when a timer sets the fault off
    nth: int = 1
    times: float = 1
    at: int = 0  # calls before this time are not counted
    probability: float | None = None
    group: tuple[int, ...] | str | None = None  # its members, or its name
    key: str | None = None  # a glob for the end of a store key


@dataclass(frozen=True)
class Fault:
    index: int
    kind: FaultKind
    text: str  # on one line, as `--fault` takes it
    trigger: Trigger
    ranks: tuple[int, ...]  # whose calls are counted
    on_each: bool = False  # it must fire on every one of them
    side: tuple[int, ...] = ()  # the ranks that it hits together; empty for the one that fires it
    peers: tuple[int, ...] | None = None  # across the link; None for all others
    part: ClusterPart | None = None  # of the cluster, in place of the two sides
    share: float = 1  # of its bandwidth, that is left
    by: int = 0
    lasts: float = FOREVER
    down: int = 0
    up: int = 0
    one_way: bool = False
    silent: bool = False
    error: str = ""
    message: str = ""
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    element: int = 0
    bit: int | None = None
    attempt: int | str | None = None  # None for whichever comes to it, until it has fired
    spent: tuple[int, ...] = ()  # the rank of each firing in earlier attempts

    @property
    def has_timer(self) -> bool:
        return self.trigger.operation is None
