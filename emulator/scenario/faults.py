"""Faults as they are written, and how each becomes a `Fault`."""

from __future__ import annotations

import dataclasses
import math
from typing import Annotated, Any, ClassVar

from pydantic import Field, PrivateAttr, ValidationInfo, model_validator

from emulator.faults import model
from emulator.faults.model import FOREVER, Fault, FaultKind, Phase, Trigger
from emulator.scenario import values
from emulator.scenario.base import Mistake, Model, Scope, fold_case, shown
from emulator.scenario.document import one_line
from emulator.scenario.parts import Ends, named_part, share_left
from emulator.scenario.selections import Rank, Ranks, some_ranks
from emulator.scenario.values import (
    Count,
    Dtype,
    Duration,
    Fraction,
    Lasting,
    Reads,
    Shape,
    Span,
    Text,
    Whole,
)
from emulator.trace.operations import COUNTED_KINDS, KIND_SYNONYMS

_TRAFFIC = (model.ANY, model.COLLECTIVE, *COUNTED_KINDS)
_WITH_TENSORS = tuple(name for name in _TRAFFIC if not name.endswith("barrier"))
_WRITES = (model.STORE_WRITE, "store_set", "store_add", "store_append", "store_queue_push")
_SET_UP = (model.INIT, model.NEW_GROUP)
_ON_STORES = (model.STORE, model.STORE_WRITE, *dict.fromkeys(model.STORE_CALLS.values()))
_OPERATIONS = (*_TRAFFIC, *_SET_UP, *_ON_STORES)
_ERRORS = [
    *("RuntimeError", "ValueError", "AssertionError", "MemoryError", "KeyboardInterrupt"),
    *("OSError", "TimeoutError", "ConnectionError", "FileNotFoundError", "FloatingPointError"),
    *("OutOfMemoryError", "DistBackendError", "DistNetworkError", "DistStoreError"),
]


def _group(value: object, scope: Scope) -> tuple[int, ...] | str:
    if isinstance(value, list):
        return some_ranks(value, scope)
    name = values.group_name(value, scope)
    # A script does not know the names, so its groups are told by their members.
    return name if scope.has_steps else scope.groups.get(name, name)


def _for_a_script(trigger: Trigger, ranks: tuple[int, ...], scope: Scope) -> Trigger:
    """Likewise a dimension, once it is known whose calls are counted."""
    dimension = trigger.group
    if scope.has_steps or not (isinstance(dimension, str) and dimension in scope.mesh.sizes):
        return trigger
    members = scope.mesh.members(dimension, ranks[0])
    if not all(rank in members for rank in ranks):
        cause = f"these ranks are in several groups along {dimension!r}; give a fault for each"
        raise Mistake(cause, "group")
    return dataclasses.replace(trigger, group=members)


def _node(value: object, scope: Scope) -> int:
    if (node := values.whole(value)) >= scope.nodes:
        raise Mistake(f"node {node} is out of range: there are nodes 0 to {scope.nodes - 1}")
    return node


def _attempt(value: object, _: Scope) -> int | str:
    if isinstance(value, str) and fold_case(value) == model.EVERY_ATTEMPT:
        return model.EVERY_ATTEMPT
    try:
        return values.whole(value)
    except Mistake:
        raise Mistake(f"expected a number from 0, or `all`, not {shown(value)}") from None


_ATTEMPT_SCHEMA = {"anyOf": [{"type": "integer", "minimum": 0}, {"const": model.EVERY_ATTEMPT}]}

Operation = Annotated[
    str, values.one_of("operation", _OPERATIONS, init=model.INIT, **KIND_SYNONYMS)
]


class OnRanks(Model):
    rank: Rank | None = None
    ranks: Ranks | None = None
    """In place of `rank`."""
    node: Annotated[int, Reads(_node, {"type": "integer", "minimum": 0})] | None = None
    """In place of `rank`: all the ranks of a node."""
    attempt: Annotated[int | str, Reads(_attempt, _ATTEMPT_SCHEMA)] | None = None
    """Only after this many restarts, or `all` for each anew. Default: until it has fired."""

    needs_ranks: ClassVar[bool] = True

    def named_ranks(self, scope: Scope) -> tuple[int, ...]:
        given = [key for key in ("rank", "ranks", "node") if getattr(self, key) is not None]
        if len(given) > 1:
            raise Mistake(f"give `{given[0]}` or `{given[1]}`, not both", given[1])
        if not given and self.needs_ranks:
            raise Mistake("say whom it hits, with `rank`, `ranks` or `node`")
        if self.node is not None:
            return _ranks_of(self.node, scope)
        return (self.rank,) if self.rank is not None else self.ranks or ()

    def aim(self, kind: FaultKind, scope: Scope) -> dict[str, Any]:
        named = self.named_ranks(scope)
        return {"ranks": named or tuple(range(scope.world)), "on_each": bool(named)}

    def trigger(self, kind: FaultKind) -> Trigger:
        return Trigger(operation=model.START)


def _ranks_of(node: int, scope: Scope) -> tuple[int, ...]:
    size = scope.world // scope.nodes
    return tuple(range(node * size, (node + 1) * size))


class Triggered(OnRanks):
    before: Operation | None = None
    during: Operation | None = None
    after: Operation | None = None
    nth: Count = 1
    """Of that rank's calls, from 1, those of DDP and FSDP included."""
    times: Count | None = None
    """How often it fires. Default: once, or with a probability without limit."""
    group: Annotated[tuple[int, ...] | str, Reads(_group, {"type": ["string", "array"]})] | None = (
        None
    )
    """Count only calls on this group: default, a name from `groups` or `mesh`, or its ranks."""
    key: Text | None = None
    """Count only store calls on this key; * and ? are wildcards."""
    at: Duration | None = None
    """Time from the start of the run."""
    probability: Fraction | None = None
    """For each call from the nth on, drawn from the seed."""

    operations: ClassVar[tuple[str, ...]] = _OPERATIONS  # the first is the default
    phases: ClassVar[tuple[Phase, ...]] = tuple(Phase)
    needs_trigger: ClassVar[bool] = True

    def trigger(self, kind: FaultKind) -> Trigger:
        given = [phase for phase in Phase if getattr(self, phase.value) is not None]
        if len(given) > 1:
            raise Mistake(
                f"give `{given[0].value}` or `{given[1].value}`, not both", given[1].value
            )
        is_counted = bool(given or self.model_fields_set & {"nth", "probability", "group", "key"})
        if not is_counted and self.at is None and self.needs_trigger:
            raise Mistake("say when: `before`, `during` or `after` an operation, or `at` a time")
        if not is_counted and kind in model.FROM_OUTSIDE:
            if self.times is not None:
                raise Mistake("`times` counts operations, and this fault has only a time", "times")
            return Trigger(at=self.at or 0)
        phase = given[0] if given else Phase.BEFORE
        operation = getattr(self, phase.value) or self._default_operation()
        self._check(kind, phase, operation)
        times = self.times or (1 if self.probability is None else math.inf)
        return Trigger(
            phase, operation, self.nth, times, self.at or 0, self.probability, self.group, self.key
        )

    def _default_operation(self) -> str:
        is_on_store = self.key is not None and model.STORE in self.operations
        return model.STORE if is_on_store else self.operations[0]

    def _check(self, kind: FaultKind, phase: Phase, operation: str) -> None:
        if phase not in self.phases:
            raise Mistake(f"`{kind.value}` changes the call itself; use `before`", phase.value)
        if operation not in self.operations:
            choices = ", ".join(self.operations)
            raise Mistake(f"`{kind.value}` cannot hit {operation}; use {choices}", phase.value)
        if self.key is not None and operation not in _ON_STORES:
            raise Mistake(f"{operation} has no key", "key")
        if self.group is not None and operation not in (*_TRAFFIC, model.NEW_GROUP):
            raise Mistake(f"{operation} is on no group", "group")


class Raise(Triggered):
    error: Annotated[str, values.one_of("error", _ERRORS)] = "RuntimeError"
    message: Text = "injected by dryrank"


class Stall(Triggered):
    lasts: Lasting = Field(FOREVER, alias="for")
    """Default: forever."""


class Slow(Triggered):
    by: Span
    lasts: Lasting = Field(0, alias="for")
    """Every such call is as slow for this long, or `forever`. Default: only this one."""


class LateStart(OnRanks):
    by: Span


class NodeLoss(Triggered):
    silent: bool = False
    """No connection is closed, as when the power fails."""

    def aim(self, kind: FaultKind, scope: Scope) -> dict[str, Any]:
        named, size = self.named_ranks(scope), scope.world // scope.nodes
        nodes = sorted({rank // size for rank in named})
        return {"ranks": named[:1], "side": sum((_ranks_of(node, scope) for node in nodes), ())}


class OnCall(Triggered):
    operations = _TRAFFIC
    phases = (Phase.BEFORE, Phase.DURING)


class WrongShape(OnCall):
    operations = _WITH_TENSORS
    shape: Shape | None = None
    """Default: twice as many rows."""


class WrongDtype(OnCall):
    operations = _WITH_TENSORS
    dtype: Dtype | None = None
    """Default: float64, or float32 in place of that."""


class OnData(Triggered):
    operations = _WITH_TENSORS
    element: Whole = 0


class BitFlip(OnData):
    bit: Annotated[int, values.wholes(0, 127)] | None = None
    """From the least significant. Default: the one below the sign."""


class OnAPart(Triggered):
    """`rank` is the one whose calls are counted: the first behind the part, unless given."""

    needs_trigger = False
    link: Ends | None = None
    """Its two ends, as in [node0/nic1, leaf1]."""
    nic: Text | None = None
    """As in node0/nic1."""
    switch: Text | None = None
    """As in leaf0, spine1 or node0/nvswitch."""
    lasts: Lasting = Field(FOREVER, alias="for")
    """It heals after this long. Default: forever."""

    def aim(self, kind: FaultKind, scope: Scope) -> dict[str, Any]:
        part = named_part(scope, self.link, self.nic, self.switch, self.node)
        counted = (self.rank,) if self.rank is not None else self.ranks or part.ranks or (0,)
        return {"ranks": counted[:1], "part": part}


class Throttle(OnAPart):
    to: Text
    """What is left of its bandwidth: a share such as 10%, or a rate such as 40Gbps."""

    def aim(self, kind: FaultKind, scope: Scope) -> dict[str, Any]:
        aim = super().aim(kind, scope)
        return aim | {"share": share_left(self.to, aim["part"])}


class OnLinks(OnAPart):
    """Between two sets of ranks, or on a part of the cluster."""

    peers: Ranks | None = None
    """The other side. Default: all other ranks."""
    one_way: bool = False
    """Only what goes to the peers is hit."""

    def aim(self, kind: FaultKind, scope: Scope) -> dict[str, Any]:
        if (self.link, self.nic, self.switch) != (None, None, None):
            for key in sorted(self.model_fields_set & {"peers", "one_way"}):
                raise Mistake(f"`{key}` is for a fault between ranks, not on a part", key)
            return super().aim(kind, scope)
        side = self.named_ranks(scope)
        if both := set(side).intersection(self.peers or ()):
            raise Mistake(f"rank {min(both)} is on both sides", "peers")
        if len(side) == scope.world:
            raise Mistake("no rank is left for the other side")
        return {"ranks": side[:1], "side": side}


class Flap(OnLinks):
    down: Span
    up: Span


class Delay(OnLinks):
    by: Span


class StoreCrash(Triggered):
    """`rank` is the one whose calls are counted: 0 unless given."""

    needs_ranks = False

    def aim(self, kind: FaultKind, scope: Scope) -> dict[str, Any]:
        return {"ranks": self.named_ranks(scope)[:1] or (0,)}


class StoreSlow(Triggered):
    needs_ranks = needs_trigger = False
    operations = (model.STORE_USE, *_OPERATIONS)
    by: Span
    lasts: Lasting = Field(FOREVER, alias="for")


class LostWrite(Triggered):
    needs_ranks = needs_trigger = False
    operations = _WRITES
    phases = (Phase.BEFORE, Phase.DURING)


_CARRIED_OVER = {"peers", "by", "lasts", "down", "up", "one_way", "silent", "error", "message"}
_CARRIED_OVER |= {"shape", "dtype", "element", "bit", "attempt"}


def _absent(alias: str | None = None) -> Any:
    return Field(None, alias=alias)


class FaultEntry(Model):
    noun: ClassVar[str] = "fault"

    crash: Triggered = _absent()
    """The rank is killed, with no clean-up."""
    raise_: Raise = _absent("raise")
    """The call raises an exception."""
    stall: Stall = _absent()
    """The rank stays alive and does nothing."""
    slow: Slow = _absent()
    """The rank takes longer, once or from then on."""
    late_start: LateStart = _absent()
    """The rank's program starts late."""
    node_loss: NodeLoss = _absent()
    """All the ranks of a node die at once."""
    skip: OnCall = _absent()
    """The call does nothing."""
    repeat: OnCall = _absent()
    """The call is made twice."""
    swap: OnCall = _absent()
    """The call is made after the rank's next one."""
    wrong_shape: WrongShape = _absent()
    wrong_dtype: WrongDtype = _absent()
    bit_flip: BitFlip = _absent()
    nan: OnData = _absent()
    partition: OnLinks = _absent()
    """Nothing gets through between two sets of ranks."""
    flap: Flap = _absent()
    """The link goes down and up in turn."""
    delay: Delay = _absent()
    """What crosses the link takes longer."""
    cut: OnAPart = _absent()
    """Nothing gets through a link, a NIC, a switch or a node's NICs."""
    throttle: Throttle = _absent()
    """A link, a NIC, a switch or a node's NICs lose bandwidth."""
    store_crash: StoreCrash = _absent()
    """The process that serves the store is killed."""
    store_slow: StoreSlow = _absent()
    """Store calls take longer."""
    lost_write: LostWrite = _absent()
    """A write to the store seems to succeed, and never arrives."""

    _fault: Fault = PrivateAttr()

    @property
    def fault(self) -> Fault:
        return self._fault

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, data: Any, read: Any, info: ValidationInfo) -> FaultEntry:
        assert isinstance(info.context, Scope)
        entry: FaultEntry = read(data)
        if len(entry.model_fields_set) != 1:
            raise Mistake("expected one fault, as in crash: {rank: 1, before: all_reduce, nth: 3}")
        (name,) = entry.model_fields_set
        kind, spec = FaultKind(name.rstrip("_")), getattr(entry, name)
        try:
            aim, trigger = spec.aim(kind, info.context), spec.trigger(kind)
            trigger = _for_a_script(trigger, aim["ranks"], info.context)
        except Mistake as mistake:
            raise Mistake(str(mistake), kind.value, *mistake.keys) from None
        details = {key: value for key, value in spec if key in _CARRIED_OVER}
        entry._fault = Fault(0, kind, one_line(data)[1:-1], trigger, **aim, **details)
        return entry
