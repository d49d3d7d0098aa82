"""The options of each kind of fault."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import Field

from emulator.model.faults import fault
from emulator.model.faults.fault import FOREVER, FaultKind, Phase
from emulator.model.job import TEARDOWN_GRACE
from emulator.model.operations import COUNTED_NAMES, OPERATIONS, Extent
from emulator.network import part_names, parts
from emulator.network.cluster import default_cluster
from emulator.scenario import values
from emulator.scenario.base import BadValue, Scope, shown, the_one_given
from emulator.scenario.fault_triggers import ALL_OPERATIONS, OnRanks, Triggered, ranks_of_node
from emulator.scenario.selections import Ranks
from emulator.scenario.values import Duration, DurationOrForever, ParsedBy, PositiveDuration, Text

_LEAST_SHARE = 1e-6
_BARRIERS = [row.kind for row in OPERATIONS.values() if row.input is row.output is Extent.NOTHING]
_WITH_TENSORS = tuple(name for name in COUNTED_NAMES if name not in _BARRIERS)
_WRITES = (fault.STORE_WRITE, "store_set", "store_add", "store_append", "store_queue_push")
_ERRORS = [
    *("RuntimeError", "ValueError", "AssertionError", "MemoryError", "KeyboardInterrupt"),
    *("OSError", "TimeoutError", "ConnectionError", "FileNotFoundError", "FloatingPointError"),
    *("OutOfMemoryError", "DistBackendError", "DistNetworkError", "DistStoreError"),
]


class Raise(Triggered):
    error: Annotated[str, values.one_of("error", _ERRORS)] = "RuntimeError"
    message: Text = "injected by dryrank"


class Stall(Triggered):
    lasts: DurationOrForever = Field(FOREVER, alias="for")
    """Default: forever."""


class Slow(Triggered):
    by: PositiveDuration
    lasts: DurationOrForever = Field(0, alias="for")
    """Every such call is as slow for this long, or `forever`. Default: only this one."""


class LateStart(OnRanks):
    by: PositiveDuration


class NodeLoss(Triggered):
    silent: bool = False
    """No connection is closed, as when the power fails."""
    away_for: DurationOrForever | None = Field(None, alias="for")
    """The node is back after this long. Default: never if the job can shrink, and else at once."""

    def targets(self, scope: Scope) -> dict[str, Any]:
        named, size = self.named_ranks(scope), scope.world // scope.nodes
        nodes = sorted({rank // size for rank in named})
        return {"ranks": named[:1], "side": sum((ranks_of_node(node, scope) for node in nodes), ())}


class Preempt(Triggered):
    """With `node`, all its ranks are hit at once, and the node is then lost."""

    grace: Duration = TEARDOWN_GRACE
    """From SIGTERM to SIGKILL. Default: 30s."""
    away_for: DurationOrForever | None = Field(None, alias="for")
    """With `node`: as for node_loss, counted from the end of the grace period."""

    def targets(self, scope: Scope) -> dict[str, Any]:
        if self.node is not None:
            side = self.named_ranks(scope)
            return {"ranks": side[:1], "side": side}
        if self.away_for is not None:
            raise BadValue("`for` says how long a node is away, so it needs `node`", "for")
        return super().targets(scope)


class GpuError(Triggered):
    distinct_phases = (Phase.BEFORE, Phase.AFTER)
    message: Text = "uncorrectable ECC error encountered"
    """The words that follow "CUDA error: "."""


class OnCall(Triggered):
    operations = COUNTED_NAMES
    phases = (Phase.BEFORE, Phase.DURING)
    distinct_phases = (Phase.BEFORE,)


class WrongShape(OnCall):
    operations = _WITH_TENSORS
    shape: values.Shape | None = None
    """Default: twice as many rows."""


class WrongDtype(OnCall):
    operations = _WITH_TENSORS
    dtype: values.Dtype | None = None
    """Default: float64, or float32 in place of that."""


class OnData(Triggered):
    operations = _WITH_TENSORS
    distinct_phases = (Phase.BEFORE, Phase.AFTER)
    element: values.NonNegativeInt = 0


class BitFlip(OnData):
    bit: Annotated[int, values.integers(0, 127)] | None = None
    """From the least significant. Default: the one below the sign."""


def _ends(value: object, _: Scope) -> tuple[str, str]:
    ends = re.split(r"\s*(?:,|<?-+>|\s-+\s|--)\s*", value) if isinstance(value, str) else value
    if not (isinstance(ends, list) and len(ends) == 2):
        raise BadValue(f"expected its two ends, as in [node0/nic1, leaf1], not {shown(value)}")
    return values.text(ends[0]), values.text(ends[1])


class OnAPart(Triggered):
    """`rank` is the one whose calls are counted: the first behind the part, unless given."""

    needs_trigger = False
    link: Annotated[tuple[str, str], ParsedBy(_ends, {"type": ["array", "string"]})] | None = None
    """Its two ends, as in [node0/nic1, leaf1]."""
    nic: Text | None = None
    """As in node0/nic1."""
    switch: Text | None = None
    """As in leaf0, spine1 or node0/nvswitch."""
    lasts: DurationOrForever = Field(FOREVER, alias="for")
    """It heals after this long. Default: forever."""

    def targets(self, scope: Scope) -> dict[str, Any]:
        part = self._part(scope)
        counted = (self.rank,) if self.rank is not None else self.ranks or part.ranks or (0,)
        return {"ranks": counted[:1], "part": part}

    def _part(self, scope: Scope) -> parts.ClusterPart:
        cluster = scope.cluster or default_cluster(scope.world, scope.nodes)
        nic, node = self.nic, self.node
        if nic is not None and node is not None and "node" not in nic.lower():
            nic, node = f"node{node}/nic{nic.lower().removeprefix('nic')}", None
        given = the_one_given(link=self.link, nic=nic, switch=self.switch, node=node)
        try:
            if self.link is not None:
                return part_names.named_link(cluster, *self.link)
            if nic is not None:
                return part_names.named_nic(cluster, nic)
            if self.switch is not None:
                return part_names.named_switch(cluster, self.switch)
        except part_names.NoSuchPartError as error:
            raise BadValue(str(error), str(given)) from None
        if node is None:
            raise BadValue("say which part it hits, with `link`, `nic`, `switch` or `node`")
        return parts.node(cluster, node)


class Throttle(OnAPart):
    to: Text
    """What is left of its bandwidth: a share such as 10%, or a rate such as 40Gbps."""

    def targets(self, scope: Scope) -> dict[str, Any]:
        targets = super().targets(scope)
        return targets | {"share": _share_left(self.to, targets["part"])}


def _share_left(written: str, part: parts.ClusterPart) -> float:
    """Returns the fraction of the part's bandwidth that a percentage or a rate stands for."""
    try:
        is_share = written.endswith("%") or values.number(written) is not None
        share = values.fraction(written) if is_share else values.rate(written) / 8e9 / part.rate
    except BadValue:
        cause = f"expected a share such as 10%, or a rate such as 40Gbps, not {shown(written)}"
        raise BadValue(cause, "to") from None
    if share > 1:
        raise BadValue(f"{part.name} has only {part.rate * 8:g}Gbps to begin with", "to")
    if share < _LEAST_SHARE:
        raise BadValue("that leaves next to nothing; use `cut`", "to")
    return share


class OnLinks(OnAPart):
    """Between two sets of ranks, or on a part of the cluster."""

    peers: Ranks | None = None
    """The other side. Default: all other ranks."""
    one_way: bool = False
    """Only what goes to the peers is hit."""

    def targets(self, scope: Scope) -> dict[str, Any]:
        if (self.link, self.nic, self.switch) != (None, None, None):
            if key := min(self.model_fields_set & {"peers", "one_way"}, default=None):
                raise BadValue(f"`{key}` is for a fault between ranks, not on a part", key)
            return super().targets(scope)
        side = self.named_ranks(scope)
        if both := set(side).intersection(self.peers or ()):
            raise BadValue(f"rank {min(both)} is on both sides", "peers")
        if len(side) == scope.world:
            raise BadValue("no rank is left for the other side")
        return {"ranks": side[:1], "side": side}


class Flap(OnLinks):
    down: PositiveDuration
    up: PositiveDuration


class Delay(OnLinks):
    by: PositiveDuration


class StoreCrash(Triggered):
    """`rank` is the one whose calls are counted: 0 unless given."""

    needs_ranks = False

    def targets(self, scope: Scope) -> dict[str, Any]:
        return {"ranks": self.named_ranks(scope)[:1] or (0,)}


class StoreSlow(Triggered):
    needs_ranks = needs_trigger = False
    operations = (fault.STORE_USE, *ALL_OPERATIONS)
    by: PositiveDuration
    lasts: DurationOrForever = Field(FOREVER, alias="for")


class LostWrite(Triggered):
    needs_ranks = needs_trigger = False
    operations = _WRITES
    phases = (Phase.BEFORE, Phase.DURING)
    distinct_phases = (Phase.BEFORE,)


OPTIONS: dict[FaultKind, type[OnRanks]] = {
    FaultKind.CRASH: Triggered,
    FaultKind.RAISE: Raise,
    FaultKind.STALL: Stall,
    FaultKind.SLOW: Slow,
    FaultKind.LATE_START: LateStart,
    FaultKind.NODE_LOSS: NodeLoss,
    FaultKind.PREEMPT: Preempt,
    FaultKind.GPU_ERROR: GpuError,
    FaultKind.SKIP: OnCall,
    FaultKind.REPEAT: OnCall,
    FaultKind.SWAP: OnCall,
    FaultKind.WRONG_SHAPE: WrongShape,
    FaultKind.WRONG_DTYPE: WrongDtype,
    FaultKind.BIT_FLIP: BitFlip,
    FaultKind.NAN: OnData,
    FaultKind.PARTITION: OnLinks,
    FaultKind.FLAP: Flap,
    FaultKind.DELAY: Delay,
    FaultKind.CUT: OnAPart,
    FaultKind.THROTTLE: Throttle,
    FaultKind.STORE_CRASH: StoreCrash,
    FaultKind.STORE_SLOW: StoreSlow,
    FaultKind.LOST_WRITE: LostWrite,
}
