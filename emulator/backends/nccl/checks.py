"""The checks that ProcessGroupNCCL makes of its arguments, in its own words."""

from __future__ import annotations

from collections.abc import Sequence

from emulator.backends.common_checks import (
    BITWISE_OPS,
    COMMON_DTYPES,
    ArgumentChecks,
    all_splits_error,
    other_rank,
)
from emulator.backends.nccl import rules
from emulator.model.calls import CallSpec
from emulator.model.operations import OpKind
from emulator.model.tensors import TensorSpec, is_floating_point, real_dtype, scalar_type_name
from emulator.model.torch_errors import error_class

_FLOAT8_REDUCED = {"float8_e4m3fn", "float8_e5m2"}
_FLOAT8_ONLY_MOVED = {"float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"}
_DTYPES = COMMON_DTYPES | _FLOAT8_REDUCED | _FLOAT8_ONLY_MOVED
_MISSING = {"allgather_coalesced_": "allgather_coalesced", "recv_any_source_": "recvAnysource"}
_SEVERAL_TENSORS = (
    "Expecting one tensor only but got multiple. You are probably using multiple devices under "
    "one thread. The support for such usage has been deprecated."
)


def check_contiguous(tensors: Sequence[TensorSpec]) -> None:
    if not all(tensor.is_contiguous or tensor.is_channels_last for tensor in tensors):
        raise ValueError("Tensors must be contiguous")


def check_tensors(call: CallSpec) -> None:
    """These checks come before the call is counted."""
    if call.name in _MISSING:
        raise NotImplementedError(f"ProcessGroupNCCL does not support {_MISSING[call.name]}")
    if call.kind is OpKind.MONITORED_BARRIER:
        raise RuntimeError("Backend nccl does not support monitoredBarrier, only GLOO does.")
    if call.kind is OpKind.BARRIER:
        return
    if len(call.share) != 1 and not call.operator.is_coalesced:
        raise RuntimeError(_SEVERAL_TENSORS)
    tensors = (*call.inputs, *call.outputs)
    gpus = {tensor.gpu for tensor in tensors}
    if call.name == "allreduce_" and call.share[0].is_sparse and None not in gpus:
        raise RuntimeError(
            "NCCL does not support all_reduce with sparse tensors. "
            "Please use dense tensors instead."
        )
    if None in gpus or any(tensor.is_sparse for tensor in tensors):
        raise ValueError("Tensors must be CUDA and dense")
    if len(gpus) > 1:
        raise ValueError("Expecting all tensors on the same device")
    _check_layout(call)
    _check_sizes(call)


def _check_layout(call: CallSpec) -> None:
    if call.is_message:
        if call.share[0].dim_order is None:
            raise ValueError("Tensors for P2P must be non-overlapping and dense")
    elif call.name == "allreduce_coalesced_":
        if len({tensor.dtype for tensor in call.share}) > 1:
            raise TypeError("Tensors must have identical type")
        if any(tensor.dim_order is None for tensor in call.share):
            raise ValueError("Tensors must be non-overlapping and dense")
    elif call.kind is OpKind.ALL_TO_ALL or call.name == "_allgather_base_":
        check_contiguous((*call.inputs, *call.outputs))
    elif call.name not in ("_reduce_scatter_base_", "scatter_"):
        check_contiguous(call.share)


def _check_sizes(call: CallSpec) -> None:
    match call.name:
        case "_allgather_base_" | "allgather_into_tensor_coalesced_":
            _all_gather_whole(call)
        case "_reduce_scatter_base_" | "reduce_scatter_tensor_coalesced_":
            _reduce_scatter_whole(call)
        case "allgather_" | "reduce_scatter_":
            _list_of_shares(call)
        case "alltoall_" if not len(call.inputs) == len(call.outputs) == call.size:
            raise ValueError(f"NCCL needs lists of {call.size} tensors here")
        case "alltoall_base_" if error := all_splits_error(call):
            raise RuntimeError(error)
        case "gather_" | "scatter_":
            checks = ArgumentChecks(f"ProcessGroupNCCL::{call.kind.value}", ValueError)
            checks.root(call)
            checks.roots_list(call)


def _all_gather_whole(call: CallSpec) -> None:
    for output, own in zip(call.outputs, call.inputs, strict=True):
        if output.dtype != own.dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if output.numel != own.numel * call.size:
            raise ValueError(
                "output tensor size must be equal to world_size times input tensor size"
            )


def _reduce_scatter_whole(call: CallSpec) -> None:
    for output, whole in zip(call.outputs, call.inputs, strict=True):
        if output.dtype != whole.dtype:
            raise TypeError("input tensor must be the same type as the output tensor.")
        if whole.numel != output.numel * call.size:
            raise ValueError("input tensor must be the same size as output size times world size")


def _list_of_shares(call: CallSpec) -> None:
    is_gather = call.kind is OpKind.ALL_GATHER
    shares = call.outputs if is_gather else call.inputs
    if len(shares) != call.size:
        # Real NCCL does not check, and goes past the end of its buffer.
        raise ValueError(f"NCCL needs a list of {call.size} tensors here, and got {len(shares)}")
    if shares[call.position].numel != call.share[0].numel:
        method = "_broadcast_oop" if is_gather else "_reduce_oop"
        raise ValueError(
            f"Tensor input and output of {method} must have the same number of elements "
        )


def check_types(call: CallSpec) -> None:
    """These checks come after the call is counted and the communicator is made."""
    if call.kind is OpKind.BARRIER:
        return
    dtype, op = real_dtype(call.share[0].dtype), call.reduce_op
    if op is not None and dtype in _FLOAT8_ONLY_MOVED:
        raise RuntimeError("Unsupported Float8 type for NCCL reduction")
    if dtype not in _DTYPES:
        raise TypeError(
            "Input tensor data type is not supported for NCCL process group: "
            + scalar_type_name(dtype)
        )
    if op in BITWISE_OPS:
        raise ValueError(f"Cannot use ReduceOp.{op} with NCCL")
    if op == "AVG" and dtype == "bool":
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if op == "PREMUL_SUM" and not (is_floating_point(dtype) and dtype in COMMON_DTYPES):
        raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")
    if not 0 <= (root := other_rank(call)) < call.size:
        last = f"invalid root {root} (root should be in the 0..{call.size} range)"
        raise error_class("DistBackendError")(rules.invalid_argument(last))
