"""The options that faults share: which ranks a fault hits, and when."""

from __future__ import annotations

import dataclasses
import math
from typing import Annotated, Any, ClassVar

from emulator.model.faults import fault
from emulator.model.faults.fault import FaultKind, Phase, Trigger
from emulator.model.operations import COUNTED_NAMES, KIND_SYNONYMS
from emulator.scenario import values
from emulator.scenario.base import BadValue, ScenarioModel, Scope, fold_case, shown, the_one_given
from emulator.scenario.selections import Rank, Ranks, nonempty_ranks
from emulator.scenario.values import Duration, Fraction, ParsedBy, PositiveInt, Text

_SET_UP = (fault.INIT, fault.NEW_GROUP)
_ON_STORES = (fault.STORE, fault.STORE_WRITE, *dict.fromkeys(fault.STORE_CALLS.values()))
ALL_OPERATIONS = (*COUNTED_NAMES, *_SET_UP, *_ON_STORES)


def _group(value: object, scope: Scope) -> tuple[int, ...] | str:
    if isinstance(value, list):
        return nonempty_ranks(value, scope)
    name = values.group_name(value, scope)
    # A script does not know the names, so its groups are identified by their members.
    return name if scope.has_steps else scope.groups.get(name, name)


def with_group_as_members(trigger: Trigger, ranks: tuple[int, ...], scope: Scope) -> Trigger:
    """For a script, replaces a dimension of the mesh with the members of these ranks' group."""
    dimension = trigger.group
    if scope.has_steps or not (isinstance(dimension, str) and dimension in scope.mesh.sizes):
        return trigger
    members = scope.mesh.members(dimension, ranks[0])
    if not all(rank in members for rank in ranks):
        cause = f"these ranks are in several groups along {dimension!r}; give a fault for each"
        raise BadValue(cause, "group")
    return dataclasses.replace(trigger, group=members)


def _node(value: object, scope: Scope) -> int:
    if (node := values.integer(value)) >= scope.nodes:
        raise BadValue(f"node {node} is out of range: there are nodes 0 to {scope.nodes - 1}")
    return node


def _attempt(value: object, _: Scope) -> int | str:
    if isinstance(value, str) and fold_case(value) == fault.EVERY_ATTEMPT:
        return fault.EVERY_ATTEMPT
    try:
        return values.integer(value)
    except BadValue:
        raise BadValue(f"expected a number from 0, or `all`, not {shown(value)}") from None


_GROUP_SCHEMA = {"type": ["string", "array"]}
_ATTEMPT_SCHEMA = {"anyOf": [{"type": "integer", "minimum": 0}, {"const": fault.EVERY_ATTEMPT}]}

OperationName = Annotated[
    str, values.one_of("operation", ALL_OPERATIONS, init=fault.INIT, **KIND_SYNONYMS)
]


class OnRanks(ScenarioModel):
    rank: Rank | None = None
    ranks: Ranks | None = None
    """In place of `rank`."""
    node: Annotated[int, ParsedBy(_node, {"type": "integer", "minimum": 0})] | None = None
    """In place of `rank`: all the ranks of a node."""
    attempt: Annotated[int | str, ParsedBy(_attempt, _ATTEMPT_SCHEMA)] | None = None
    """Only after this many restarts, or `all` for each anew. Default: until it has fired."""

    needs_ranks: ClassVar[bool] = True
    # What the fault can hit. The first is the default.
    operations: ClassVar[tuple[str, ...]] = (fault.START,)
    # An exploration tries the fault in these phases. In any other, it acts as in one of these.
    distinct_phases: ClassVar[tuple[Phase, ...]] = (Phase.BEFORE,)

    @classmethod
    def required_durations(cls) -> list[str]:
        fields = cls.model_fields.items()
        return [name for name, field in fields if field.is_required() and field.annotation is int]

    def named_ranks(self, scope: Scope) -> tuple[int, ...]:
        given = the_one_given(rank=self.rank, ranks=self.ranks, node=self.node)
        if not given and self.needs_ranks:
            raise BadValue("say whom it hits, with `rank`, `ranks` or `node`")
        if self.node is not None:
            return ranks_of_node(self.node, scope)
        return (self.rank,) if self.rank is not None else self.ranks or ()

    def targets(self, scope: Scope) -> dict[str, Any]:
        """Returns the fields of `Fault` that say what is hit."""
        named = self.named_ranks(scope)
        return {"ranks": named or tuple(range(scope.world)), "on_each": bool(named)}

    def trigger(self, kind: FaultKind) -> Trigger:
        return Trigger(operation=fault.START)


def ranks_of_node(node: int, scope: Scope) -> tuple[int, ...]:
    size = scope.world // scope.nodes
    return tuple(range(node * size, (node + 1) * size))


class Triggered(OnRanks):
    before: OperationName | None = None
    during: OperationName | None = None
    after: OperationName | None = None
    nth: PositiveInt = 1
    """Of that rank's calls, from 1, those of DDP and FSDP included."""
    times: PositiveInt | None = None
    """How often it fires. Default: once, or with a probability without limit."""
    group: Annotated[tuple[int, ...] | str, ParsedBy(_group, _GROUP_SCHEMA)] | None = None
    """Count only calls on this group: default, a name from `groups` or `mesh`, or its ranks."""
    key: Text | None = None
    """Count only store calls on this key; * and ? are wildcards."""
    at: Duration | None = None
    """Time from the start of the run."""
    probability: Fraction | None = None
    """For each call from the nth on, drawn from the seed."""

    operations = ALL_OPERATIONS
    distinct_phases = tuple(Phase)
    phases: ClassVar[tuple[Phase, ...]] = tuple(Phase)
    needs_trigger: ClassVar[bool] = True

    def trigger(self, kind: FaultKind) -> Trigger:
        given = the_one_given(before=self.before, during=self.during, after=self.after)
        is_counted = bool(given or self.model_fields_set & {"nth", "probability", "group", "key"})
        if not is_counted and self.at is None and self.needs_trigger:
            raise BadValue("say when: `before`, `during` or `after` an operation, or `at` a time")
        if not is_counted and kind in fault.FROM_OUTSIDE:
            if self.times is not None:
                raise BadValue("`times` counts operations, and this fault has only a time", "times")
            return Trigger(at=self.at or 0)
        phase = Phase(given or Phase.BEFORE)
        operation = getattr(self, phase.value) or self._default_operation()
        self._check(kind, phase, operation)
        times = self.times or (1 if self.probability is None else math.inf)
        return Trigger(
            phase, operation, self.nth, times, self.at or 0, self.probability, self.group, self.key
        )

    def _default_operation(self) -> str:
        is_on_store = self.key is not None and fault.STORE in self.operations
        return fault.STORE if is_on_store else self.operations[0]

    def _check(self, kind: FaultKind, phase: Phase, operation: str) -> None:
        if phase not in self.phases:
            raise BadValue(f"`{kind.value}` changes the call itself; use `before`", phase.value)
        if operation not in self.operations:
            choices = ", ".join(self.operations)
            raise BadValue(f"`{kind.value}` cannot hit {operation}; use {choices}", phase.value)
        if self.key is not None and operation not in _ON_STORES:
            raise BadValue(f"{operation} has no key", "key")
        if self.group is not None and operation not in (*COUNTED_NAMES, fault.NEW_GROUP):
            raise BadValue(f"{operation} is on no group", "group")
