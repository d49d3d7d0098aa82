"""The checks that ProcessGroupNCCL makes of its arguments, with its own words."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist

from emulator.backends.nccl import rules as nccl
from emulator.c10d.gloo.checks import Checks
from emulator.c10d.invocations import Invocation
from emulator.c10d.streamed import checks
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.runtime import memory

_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_FLOAT8 = {"float8_e4m3fn", "float8_e5m2"}
_ONLY_MOVED = {"float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"}
_MISSING = {"allgather_coalesced_": "allgather_coalesced", "recv_any_source_": "recvAnysource"}
_MANY = "Expecting one tensor only but got multiple. You are probably using multiple devices under "
_MANY += "one thread. The support for such usage has been deprecated."
_COALESCED = {"allreduce_coalesced_", "allgather_into_tensor_coalesced_"}
_COALESCED |= {"reduce_scatter_tensor_coalesced_"}


def check_contiguous(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if not any(tensor.is_contiguous(memory_format=layout) for layout in _FORMATS):
            raise ValueError("Tensors must be contiguous")


def check_tensors(call: Invocation, gpus: list[int | None]) -> None:
    """These come before the call is counted. `gpus` are the devices of all its tensors."""
    if call.name in _MISSING:
        raise NotImplementedError(f"ProcessGroupNCCL does not support {_MISSING[call.name]}")
    if call.kind is Kind.MONITORED_BARRIER:
        raise RuntimeError("Backend nccl does not support monitoredBarrier, only GLOO does.")
    if call.kind is Kind.BARRIER:
        return
    share = call.share
    if len(share) > 1 and call.name not in _COALESCED:
        raise RuntimeError(_MANY)
    if call.name == "allreduce_" and share[0].is_sparse and None not in gpus:
        raise RuntimeError(
            "NCCL does not support all_reduce with sparse tensors. "
            "Please use dense tensors instead."
        )
    if None in gpus or any(tensor.is_sparse for tensor in (*call.inputs, *call.outputs)):
        raise ValueError("Tensors must be CUDA and dense")
    if len(set(gpus)) > 1:
        raise ValueError("Expecting all tensors on the same device")
    _check_layout(call)
    _SHAPES.get(call.name, lambda _: None)(call)


def _check_layout(call: Invocation) -> None:
    if call.kind in POINT_TO_POINT:
        if memory.dim_order(call.share[0]) is None:
            raise ValueError("Tensors for P2P must be non-overlapping and dense")
    elif call.name == "allreduce_coalesced_":
        if len({tensor.dtype for tensor in call.share}) > 1:
            raise TypeError("Tensors must have identical type")
        if None in map(memory.dim_order, call.share):
            raise ValueError("Tensors must be non-overlapping and dense")
    elif call.name not in ("_reduce_scatter_base_", "scatter_"):
        both = call.kind is Kind.ALL_TO_ALL or call.name == "_allgather_base_"
        check_contiguous(call.inputs + call.outputs if both else call.share)


def _all_gather_tensors(call: Invocation) -> None:
    for output, own in zip(call.outputs, call.inputs, strict=True):
        if output.dtype != own.dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if output.numel() != own.numel() * call.group.size():
            raise ValueError(
                "output tensor size must be equal to world_size times input tensor size"
            )


def _reduce_scatter_tensors(call: Invocation) -> None:
    for output, whole in zip(call.outputs, call.inputs, strict=True):
        if output.dtype != whole.dtype:
            raise TypeError("input tensor must be the same type as the output tensor.")
        if whole.numel() != output.numel() * call.group.size():
            raise ValueError("input tensor must be the same size as output size times world size")


def _list_of_shares(call: Invocation) -> None:
    is_gather, size = call.kind is Kind.ALL_GATHER, call.group.size()
    shares = call.outputs if is_gather else call.inputs
    if len(shares) != size:
        # NCCL does not look, and goes past the end of its buffer.
        raise ValueError(f"NCCL needs a list of {size} tensors here, and got {len(shares)}")
    if shares[call.group.rank()].numel() != call.share[0].numel():
        part = "_broadcast_oop" if is_gather else "_reduce_oop"
        raise ValueError(
            f"Tensor input and output of {part} must have the same number of elements "
        )


def _all_to_all(call: Invocation) -> None:
    if {len(call.inputs), len(call.outputs)} != {size := call.group.size()}:
        raise ValueError(f"NCCL needs lists of {size} tensors here")


def _rooted(call: Invocation) -> None:
    checks.check_rooted_lists(call, Checks(call.kind.value, "ProcessGroupNCCL", ValueError))


_SHAPES: dict[str, Callable[[Invocation], None]] = {
    "_allgather_base_": _all_gather_tensors,
    "allgather_into_tensor_coalesced_": _all_gather_tensors,
    "_reduce_scatter_base_": _reduce_scatter_tensors,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter_tensors,
    "allgather_": _list_of_shares,
    "reduce_scatter_": _list_of_shares,
    "alltoall_": _all_to_all,
    "alltoall_base_": checks.check_splits,
    "gather_": _rooted,
    "scatter_": _rooted,
}


def check_types(call: Invocation) -> None:
    """These come after the call is counted and the communicator made, and launch nothing."""
    if call.kind is Kind.BARRIER:
        return
    dtype, op, size = checks.real_dtype(call), checks.reduce_op(call), call.group.size()
    name = memory.dtype_name(dtype)
    if op is not None and name in _ONLY_MOVED:
        raise RuntimeError("Unsupported Float8 type for NCCL reduction")
    if dtype not in checks.CARRIED and name not in _FLOAT8 | _ONLY_MOVED:
        raise TypeError(
            "Input tensor data type is not supported for NCCL process group: "
            + memory.type_name(dtype)
        )
    if op in checks.BIT_OPS:
        raise ValueError(f"Cannot use ReduceOp.{op} with NCCL")
    if op == "AVG" and dtype is torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if op == "PREMUL_SUM" and not (dtype.is_floating_point and dtype in checks.CARRIED):
        raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")
    if not 0 <= (root := call.get("root_rank", call.get("dst", call.get("src", 0)))) < size:
        last = f"invalid root {root} (root should be in the 0..{size} range)"
        raise dist.DistBackendError(nccl.invalid_argument(last))
