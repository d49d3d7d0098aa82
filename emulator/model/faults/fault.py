"""The table of faults, and a fault as resolved from what the user wrote. Times are nanoseconds."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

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
    PREEMPT = "preempt"
    GPU_ERROR = "gpu_error"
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


class FaultEffect(enum.Enum):
    """The families of faults. The engine, the client and the diagnosis treat a family alike."""

    KILLS = enum.auto()
    FREEZES = enum.auto()
    RAISES = enum.auto()
    DELAYS = enum.auto()
    REORDERS = enum.auto()  # a call is left out, repeated or moved
    ALTERS_CALL = enum.auto()  # a call is made with other tensors
    CORRUPTS = enum.auto()  # the values in a tensor change
    HITS_NETWORK = enum.auto()
    LOSES_WRITE = enum.auto()


class FaultSpec(NamedTuple):
    """One row of the table of faults."""

    effect: FaultEffect
    description: str | None = None  # for the schema of scenarios
    damage: str = ""  # completes "rank 1 ...", for a fault that can silently leave wrong values


FAULTS = {
    FaultKind.CRASH: FaultSpec(FaultEffect.KILLS, "The rank is killed, with no clean-up."),
    FaultKind.RAISE: FaultSpec(FaultEffect.RAISES, "The call raises an exception."),
    FaultKind.STALL: FaultSpec(FaultEffect.FREEZES, "The rank stays alive and does nothing."),
    FaultKind.SLOW: FaultSpec(FaultEffect.DELAYS, "The rank takes longer, once or from then on."),
    FaultKind.LATE_START: FaultSpec(FaultEffect.DELAYS, "The rank's program starts late."),
    FaultKind.NODE_LOSS: FaultSpec(FaultEffect.KILLS, "All the ranks of a node die at once."),
    FaultKind.PREEMPT: FaultSpec(
        FaultEffect.KILLS, "The rank gets SIGTERM, and SIGKILL after a grace period."
    ),
    FaultKind.GPU_ERROR: FaultSpec(
        FaultEffect.RAISES, "The rank's GPU gets a CUDA error, which every later call on it raises."
    ),
    FaultKind.SKIP: FaultSpec(
        FaultEffect.REORDERS, "The call does nothing.", damage="skipped a call"
    ),
    FaultKind.REPEAT: FaultSpec(
        FaultEffect.REORDERS, "The call is made twice.", damage="repeated a call"
    ),
    FaultKind.SWAP: FaultSpec(
        FaultEffect.REORDERS,
        "The call is made after the rank's next one.",
        damage="swapped two calls",
    ),
    FaultKind.WRONG_SHAPE: FaultSpec(
        FaultEffect.ALTERS_CALL, damage="made a call with another shape"
    ),
    FaultKind.WRONG_DTYPE: FaultSpec(
        FaultEffect.ALTERS_CALL, damage="made a call with another dtype"
    ),
    FaultKind.BIT_FLIP: FaultSpec(FaultEffect.CORRUPTS, damage="had a bit flipped"),
    FaultKind.NAN: FaultSpec(FaultEffect.CORRUPTS, damage="had a value turned into NaN"),
    FaultKind.PARTITION: FaultSpec(
        FaultEffect.HITS_NETWORK, "Nothing gets through between two sets of ranks."
    ),
    FaultKind.FLAP: FaultSpec(FaultEffect.HITS_NETWORK, "The link goes down and up in turn."),
    FaultKind.DELAY: FaultSpec(FaultEffect.HITS_NETWORK, "What crosses the link takes longer."),
    FaultKind.CUT: FaultSpec(
        FaultEffect.HITS_NETWORK, "Nothing gets through a link, a NIC, a switch or a node's NICs."
    ),
    FaultKind.THROTTLE: FaultSpec(
        FaultEffect.HITS_NETWORK, "A link, a NIC, a switch or a node's NICs lose bandwidth."
    ),
    FaultKind.STORE_CRASH: FaultSpec(
        FaultEffect.KILLS, "The process that serves the store is killed."
    ),
    FaultKind.STORE_SLOW: FaultSpec(FaultEffect.DELAYS, "Store calls take longer."),
    FaultKind.LOST_WRITE: FaultSpec(
        FaultEffect.LOSES_WRITE,
        "A write to the store seems to succeed, and never arrives.",
        damage="lost a write to the store",
    ),
}


def kinds_with(*effects: FaultEffect) -> frozenset[FaultKind]:
    return frozenset(kind for kind, spec in FAULTS.items() if spec.effect in effects)


ON_THE_NETWORK = kinds_with(FaultEffect.HITS_NETWORK)
ON_DATA = kinds_with(FaultEffect.CORRUPTS)
RAISING = kinds_with(FaultEffect.RAISES)
DEADLY = kinds_with(FaultEffect.KILLS)
# These act from outside a rank's code, so a timer can trigger them wherever the rank is.
FROM_OUTSIDE = kinds_with(FaultEffect.KILLS, FaultEffect.FREEZES, FaultEffect.HITS_NETWORK)


class Phase(str, enum.Enum):
    BEFORE = "before"
    DURING = "during"
    AFTER = "after"


# Names of operations in a trigger, besides the kinds of collectives and messages.
ANY = "any"
COLLECTIVE = "collective"
INIT = "init_process_group"
NEW_GROUP = "new_group"
STORE = "store"
STORE_WRITE = "store_write"
STORE_USE = "store_use"  # a store call, or the creation of a group; only for store_slow
START = "start"  # of the program; only for late_start

# From the name of a store's method to its name in a trigger.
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
    operation: str | None = None  # None when a timer triggers the fault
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
    on_each: bool = False  # the fault must fire on every one of those ranks
    side: tuple[int, ...] = ()  # ranks that it hits together; if empty, the triggering rank
    peers: tuple[int, ...] | None = None  # the ranks across the link; None for all others
    part: ClusterPart | None = None  # in place of `side` and `peers`
    share: float = 1  # the fraction of the part's bandwidth that is left
    # The fields from here to `attempt` are copied from the written options of the same name.
    by: int = 0
    lasts: float = FOREVER
    grace: int = 0
    away_for: float | None = None  # how long a node that the fault takes is missing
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
    attempt: int | str | None = None  # None for every attempt until the fault has fired
    fired_before: tuple[int, ...] = ()  # the triggering rank of each firing in earlier attempts

    @property
    def has_timer(self) -> bool:
        return self.trigger.operation is None

    @property
    def takes_nodes(self) -> bool:
        return self.kind in (FaultKind.NODE_LOSS, FaultKind.PREEMPT) and bool(self.side)

    def renumbered(self, numbers_of: Callable[[Sequence[int]], tuple[int, ...]]) -> Fault:
        """Returns the fault on the same machines, whose ranks now have other numbers or none."""
        group = self.trigger.group
        return replace(
            self,
            trigger=replace(
                self.trigger, group=numbers_of(group) if type(group) is tuple else group
            ),
            ranks=numbers_of(self.ranks),
            side=numbers_of(self.side),
            peers=self.peers and numbers_of(self.peers),
            part=self.part and self.part._replace(ranks=numbers_of(self.part.ranks)),
            fired_before=numbers_of(self.fired_before),
        )

    def disarmed(self) -> Fault:
        return replace(self, ranks=(), trigger=Trigger(operation=ANY))

    def for_attempt(self, attempt: int, start: int, fired: Sequence[int | None]) -> Fault:
        """Returns the fault as it applies to this attempt. If it does not apply, it has no ranks.

        For each earlier firing, `fired` has the rank whose call triggered it, or None for a timer.
        """
        trigger = self.trigger
        if self.attempt in (attempt, EVERY_ATTEMPT):
            return replace(self, trigger=replace(trigger, at=trigger.at and start + trigger.at))
        left = tuple(rank for rank in self.ranks if fired.count(rank) < trigger.times)
        if self.attempt is not None or not left or None in fired:
            return self.disarmed()
        fired_before = tuple(rank for rank in fired if rank is not None)
        return replace(self, ranks=left, fired_before=fired_before)
