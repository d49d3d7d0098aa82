"""The checks of torch's `ProcessGroupUCC`, which come before any call reaches the library.

Hardware mode's own group over the library makes them too.
"""

from __future__ import annotations

from collections.abc import Sequence

from emulator.backends.common_checks import (
    COMMON_DTYPES,
    ArgumentChecks,
    all_splits_error,
    other_rank,
)
from emulator.backends.ucc.oversized import used_part
from emulator.model.calls import CallSpec
from emulator.model.operations import OpKind
from emulator.model.tensors import TensorSpec
from emulator.network.patterns import DIRECT

_MISSING = {
    "allgather_coalesced_": "allgather_coalesced",
    "allgather_into_tensor_coalesced_": "allgather_into_tensor_coalesced",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor_coalesced",
    "gather_into_tensor_": "gather_into_tensor",
    "recv_any_source_": "recvAnysource",
    "monitored_barrier_": "monitoredBarrier",
}
# These look the dtype up in a C++ map without checking that it is there.
_UNCHECKED_DTYPE = {"_allgather_base_", "_reduce_scatter_base_", "reduce_"}
_UNCHECKED_STRIDES = {"allgather_", "gather_", "scatter_", "alltoall_", "alltoall_base_"}
_FOR_TRUTH_VALUES = {"SUM": "MAX", "PRODUCT": "MIN"}


def before_connecting(call: CallSpec) -> None:
    if call.name == "allreduce_coalesced_":
        raise ValueError("ProcessGroupUCC does not support allreduce_coalesced")
    if call.name in _MISSING:
        raise RuntimeError(f"Backend ucc does not support {_MISSING[call.name]}")
    if call.kind is OpKind.BARRIER:
        return
    if len(call.share) != 1:
        raise ValueError(f"ProcessGroupUCC takes 1 tensor. Got {len(call.share)}. ")
    tensors = (*call.sources, *call.targets)
    if any(tensor.is_sparse for tensor in tensors):
        raise ValueError("ProcessGroupUCC input tensor has to be dense")
    checked = call.targets if call.name == "reduce_scatter_" else tensors
    if call.name not in _UNCHECKED_STRIDES and not all(each.is_contiguous for each in checked):
        raise ValueError("ProcessGroupUCC input tensor has to be contiguous")
    if len({tensor.gpu for tensor in tensors}) > 1:
        raise ValueError("ProcessGroupUCC multidevice is not supported")
    _check_lists(call)
    _check_bounds(used_part(call))


def after_connecting(call: CallSpec) -> None:
    if call.kind is OpKind.BARRIER:
        return
    dtype, is_reduce = call.share[0].dtype, call.kind is OpKind.REDUCE
    if call.reduce_op == "PREMUL_SUM":
        raise IndexError("map::at") if is_reduce else RuntimeError("Not supported ReduceOp for UCC")
    if call.reduce_op == "AVG" and dtype == "bool" and not is_reduce:
        raise RuntimeError("Cannot use ReduceOp.AVG with boolean inputs")
    dtypes = {tensor.dtype for tensor in (*call.sources, *call.targets)}
    if not (dtypes <= COMMON_DTYPES or _moves_bytes(call)):
        if call.name in _UNCHECKED_DTYPE:
            raise IndexError("map::at")
        raise RuntimeError("Not supported data type for UCC")


def reduce_op_of(call: CallSpec) -> str:
    """Returns the op that the library is given. torch's `reduce` adds up truth values as bytes."""
    op, is_logical = call.reduce_op or "SUM", call.share[0].dtype == "bool"
    return _FOR_TRUTH_VALUES.get(op, op) if is_logical and call.kind is not OpKind.REDUCE else op


def copies_its_list(call: CallSpec) -> bool:
    """Otherwise the library gets every tensor's memory as it lies."""
    is_on_a_gpu = bool(call.share) and call.share[0].gpu is not None
    return call.name == "reduce_scatter_" or (call.name == "allgather_" and is_on_a_gpu)


def is_whole(call: CallSpec) -> bool:
    """Whether one tensor holds equal shares. For all else torch uses the library's "v" forms."""
    return call.operator.is_whole and not (call.input_splits or call.output_splits)


def _moves_bytes(call: CallSpec) -> bool:
    """Whether the library takes the tensors as plain bytes, and so takes any dtype."""
    if call.name == "allgather_":
        return not copies_its_list(call)
    return call.operation.pattern in DIRECT and not (call.input_splits or call.output_splits)


def _check_lists(call: CallSpec) -> None:
    sides = ("output", call.outputs, "allgather_"), ("input", call.inputs, "reduce_scatter_")
    for side, shares, operator in sides:
        if call.name in (operator, "alltoall_") and len(shares) != call.size:
            raise RuntimeError(f"Tensor {side} list is not valid for the number of participants")
        must_be_even = call.name == operator and copies_its_list(call)
        if must_be_even and {share.numel for share in shares} != {call.share[0].numel}:
            raise RuntimeError("Tensor operand counts must be same")
    if call.name == "alltoall_base_" and (error := all_splits_error(call)):
        raise RuntimeError(error)


def _check_bounds(call: CallSpec) -> None:
    """torch does not make these checks, and the library would crash or overrun a buffer."""
    checks = ArgumentChecks(f"ProcessGroupUCC::{call.kind.value}")
    if not 0 <= other_rank(call) < call.size:
        checks.fail(f"invalid {'peer' if call.is_message else 'root'} rank: {other_rank(call)}")
    if call.peer == call.position and call.share[0].gpu is None:
        checks.fail("the library divides by zero when a rank is its own peer")
    if call.name in ("gather_", "scatter_"):
        checks.roots_list(call)
    if call.name in ("_allgather_base_", "_reduce_scatter_base_"):
        share = call.share[0].nbytes
        whole = (call.targets if call.kind is OpKind.ALL_GATHER else call.sources)[0].nbytes
        if whole != share * call.size:
            checks.fail(f"needs {call.size} times the {share} bytes here, and got {whole}")
    if min((*call.input_splits, *call.output_splits), default=0) < 0:
        checks.fail("a split size is negative")
    if call.kind is OpKind.ALL_TO_ALL and is_whole(call):
        given, room = call.sources[0].nbytes, call.targets[0].nbytes
        if given != room:
            checks.fail(f"the input has {given} bytes, and the output {room}")
    if call.name == "allgather_" and any(
        output.nbytes < call.share[0].nbytes for output in call.outputs
    ):
        checks.fail(f"writes the input's {call.share[0].nbytes} bytes to every output")
    if not copies_its_list(call) and _overlaps((*call.sources, *call.targets)):
        checks.fail("a tensor's elements overlap in memory")


def _overlaps(tensors: Sequence[TensorSpec]) -> bool:
    for tensor in tensors:
        steps = zip(tensor.shape, tensor.strides or (), strict=False)
        if tensor.strides and 1 + sum((size - 1) * stride for size, stride in steps) < tensor.numel:
            return True
    return False
