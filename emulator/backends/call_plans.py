"""A plan says what a call posts. Binding it to tensors gives the bytes, and says where results go.

A plan depends only on the call's spec, so it is cached. A call without data is never bound.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from emulator.model.borrowed_buffers import BorrowedBuffer
from emulator.model.calls import CallSpec
from emulator.model.chunks import Chunk, Chunks
from emulator.model.faults.fault import Fault
from emulator.model.operations import OpKind, Shape, Signature
from emulator.model.tensors import TensorSpec

Tensor = Any  # only `TensorOps` looks inside one
Tensors = Sequence[Tensor]
Receiver = Callable[[Chunks], None]


class Scaling(enum.Enum):
    """The ways in which backends scale a reduction. Each rounds differently."""

    DIVIDE = enum.auto()
    DIVIDE_AND_TRUNCATE = enum.auto()
    MULTIPLY = enum.auto()
    MULTIPLY_IN_DTYPE = enum.auto()  # the factor is first rounded to the tensor's dtype


class BoundTransfer(NamedTuple):
    """The data of one transfer."""

    # A function, where the inputs may be read only once their stream has got to the call.
    payload: Chunks | BorrowedBuffer | Callable[[], Chunks] | None = ()  # None if it is absent
    receive: Receiver | None = None
    profiled: Tensors = ()  # the tensors that the profiler's event names
    give_back: Callable[[bool], None] | None = None  # ends a loan; takes whether the call succeeded

    def read_payload(self) -> Chunks | BorrowedBuffer | None:
        return self.payload() if callable(self.payload) else self.payload


class TensorOps(Protocol):
    """What plans and faults do to tensors. "Raw" means the memory as it lies, ignoring strides."""

    def bind(self, plan: Plan, call: CallSpec, tensors: CallTensors, /) -> BoundPlan: ...

    def unobserved(self) -> AbstractContextManager[object]:
        """Hides the tensor operations within it from the program's modes and the race detector."""

    def read(self, tensors: Tensors, /) -> Chunk: ...

    def write(self, tensors: Tensors, data: Chunk, /) -> None: ...

    def fill(self, tensor: Tensor, /, *chunks: Chunk) -> None: ...

    def read_raw(self, tensor: Tensor, /) -> Chunk: ...

    def write_raw(self, tensor: Tensor, /, *chunks: Chunk) -> None: ...

    def copier(self, lists: Sequence[Tensors], /) -> Receiver:
        """Writes each member's chunk into its own list of tensors, as `copy_` would."""

    def share_copier(self, whole: Tensor, count: int, /) -> Receiver:
        """Likewise, into equal parts of one tensor."""

    def copy(self, source: Tensor, target: Tensor, /) -> None: ...

    def clone(self, tensor: Tensor, /) -> Tensor: ...

    def chunk(self, tensor: Tensor, count: int, /) -> Tensors: ...

    def leading(self, tensor: Tensor, numel: int, /) -> Tensor:
        """Views the first elements of a contiguous tensor."""

    def unstack(self, tensor: Tensor, shape: Shape, /) -> Tensors:
        """Views the tensor in this shape, and returns its rows."""

    def scale(self, data: Chunk, dtype: str, how: Scaling, by: Any, /) -> Chunk: ...

    def premul_factor(self) -> Any:
        """Returns the factor of the PREMUL_SUM that is being made."""

    def borrow(self, tensor: Tensor, /) -> tuple[BorrowedBuffer, Callable[[bool], None]] | None:
        """Lends the tensor's memory, if that is safe. The function gives it back."""

    def sparse_sum(self, tensors: Tensors, /) -> tuple[Chunks, Receiver]: ...

    def cast(self, tensor: Tensor, dtype: str, /) -> Tensor: ...

    def resize(self, tensor: Tensor, shape: Shape, /) -> Tensor:
        """Returns a copy that is cut short, or padded with zeros."""

    def corrupt(self, tensors: Tensors, fault: Fault, /) -> None: ...


class CallTensors(NamedTuple):
    """The tensors that a `CallSpec` describes."""

    ops: TensorOps
    sources: Tensors
    targets: Tensors


class BoundPlan(NamedTuple):
    transfers: Sequence[BoundTransfer]
    reads: Tensors = ()  # the program must not write these until the call ends
    writes: Tensors = ()  # nor touch these at all
    result: Iterable[Any] = ()  # the value of the Work's future
    on_wait: Callable[[], None] | None = None


class Transfer(NamedTuple):
    """One operation of the engine. A backend may make several of one call."""

    signature: Signature
    rejected: str | None = None  # it fails at once, but the program learns of that only in wait()
    error_on_arrival: str | None = None  # it runs, and then fails on this rank


class Misuse(NamedTuple):
    """Arguments that the backend accepts, and makes garbage of."""

    code: str  # of the finding
    what: str


class Plan(NamedTuple):
    op_type: str  # a member of torch's OpType
    transfers: Sequence[Transfer]
    bind: Callable[[CallSpec, CallTensors], BoundPlan]
    misuse: Misuse | None = None
    has_future: bool = True


def signature_of(kind: OpKind, tensors: Sequence[TensorSpec], **fields: Any) -> Signature:
    shapes = tuple(tensor.shape for tensor in tensors)
    nbytes = sum(tensor.nbytes for tensor in tensors)
    return Signature(kind, tensors[0].dtype, shapes, nbytes, **fields)


def raw_signature(kind: OpKind, tensor: TensorSpec, **fields: Any) -> Signature:
    """For a tensor whose memory is sent as it lies."""
    return signature_of(kind, [tensor], dim_order=tensor.dim_order or (), **fields)


def strided_misuse(tensors: Sequence[TensorSpec]) -> Misuse | None:
    for tensor in tensors:
        if tensor.dim_order is None:
            layout = f"shape {list(tensor.shape)}, strides {list(tensor.strides or ())}"
            return Misuse("strided-tensor", f"a tensor with gaps or overlaps in memory ({layout})")
    return None
