"""One call of a `c10d::` operator, with specs in place of its tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

from emulator.model.operations import OPERATIONS, C10dOperator, Extent, OperationSpec, OpKind, Role
from emulator.model.tensors import TensorSpec

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

OPERATORS: dict[str, tuple[OperationSpec, C10dOperator]] = {
    operator.name: (row, operator) for row in OPERATIONS.values() for operator in row.operators
}


class TensorArguments(Protocol[T_co]):
    """The operator's input and output arguments, flattened. In place, both are the same."""

    @property
    def sources(self) -> Sequence[T_co]: ...

    @property
    def targets(self) -> Sequence[T_co]: ...


@dataclass(frozen=True, eq=False)
class CallSpec:
    """Equal calls share one of these, so that the checks and the plan are worked out once.

    Roots and peers are positions in the group.
    """

    name: str  # of the operator
    size: int  # of the group
    position: int  # of the caller, or of any member for which the call is the same
    sources: tuple[TensorSpec, ...] = ()
    targets: tuple[TensorSpec, ...] = ()
    list_lengths: tuple[int, ...] = ()  # of the inner lists, if an argument is a list of lists
    reduce_op: str | None = None
    root: int | None = None
    root_tensor: int = 0
    peer: int | None = None  # None in a recv: any source
    tag: int = 0
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()
    device_ids: tuple[int, ...] = ()
    is_async: bool = True
    timeout_ms: int = -1  # -1 for the group's
    wait_all_ranks: bool = False
    plans: dict[object, Any] = field(default_factory=dict, init=False, repr=False)  # by backend

    @cached_property
    def operation(self) -> OperationSpec:
        return OPERATORS[self.name][0]

    @cached_property
    def operator(self) -> C10dOperator:
        return OPERATORS[self.name][1]

    @cached_property
    def kind(self) -> OpKind:
        return self.operation.kind

    @cached_property
    def is_message(self) -> bool:
        return self.operation.is_message

    @property
    def is_root(self) -> bool:
        return self.root == self.position

    @property
    def op_type(self) -> str:
        """The operator's member of torch's OpType."""
        operator = self.operator
        if operator.is_whole and operator.is_coalesced:
            return "COALESCED"
        return operator.op_type or operator.name.rstrip("_").upper()

    def inputs_among(self, arguments: TensorArguments[T]) -> Sequence[T]:
        """Returns the tensors whose values this rank sends."""
        only_receives = self.operation.root is Role.SOURCE and not self.is_root
        return () if only_receives and self.operation.is_in_place else arguments.sources

    def outputs_among(self, arguments: TensorArguments[T]) -> Sequence[T]:
        """Returns the tensors that the operation may write on this rank."""
        operation = self.operation
        if operation.is_in_place:
            only_sends = operation.root is Role.SOURCE and self.is_root
        else:
            only_sends = operation.root is Role.DESTINATION and not self.is_root
        return () if only_sends else arguments.targets

    def share_among(self, arguments: TensorArguments[T]) -> Sequence[T]:
        """Returns the tensors that stand for one rank's share of the operation."""
        if self.operation.has_splits:
            return arguments.sources[:1]
        if self.operation.input is Extent.ALL_SHARES:
            return arguments.targets
        return self.inputs_among(arguments) or self.outputs_among(arguments)

    def lists_of(self, tensors: Sequence[T]) -> list[Sequence[T]]:
        """Undoes the flattening of the argument that is a list of lists."""
        bounds = itertools.pairwise(itertools.accumulate(self.list_lengths, initial=0))
        return [tensors[start:end] for start, end in bounds]

    @cached_property
    def inputs(self) -> Sequence[TensorSpec]:
        return self.inputs_among(self)

    @cached_property
    def outputs(self) -> Sequence[TensorSpec]:
        return self.outputs_among(self)

    @cached_property
    def share(self) -> Sequence[TensorSpec]:
        return self.share_among(self)

    @cached_property
    def numels(self) -> tuple[int, int]:
        """The elements of the input and of the output. A missing side counts as the other."""
        given = sum(tensor.numel for tensor in self.inputs or self.outputs)
        return given, sum(tensor.numel for tensor in self.outputs or self.inputs)
