"""UCC's policy for the rank that calls it, with the checks of `ProcessGroupUCC`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from emulator.backends.call_plans import Plan, Scaling
from emulator.backends.call_policy import GroupIdentity, StreamCallPolicy, StreamSettings
from emulator.backends.common_checks import (
    BITWISE_OPS,
    COMMON_DTYPES,
    ArgumentChecks,
    all_splits_error,
    other_rank,
)
from emulator.backends.ordered_plans import Scale, call_signature, ordered_plan
from emulator.backends.ucc.traits import TRAITS
from emulator.model.calls import CallSpec
from emulator.model.operations import OpKind
from emulator.model.tensors import is_floating_point, real_dtype
from emulator.network.patterns import DIRECT

_MISSING = {
    "allgather_coalesced_": "allgather_coalesced",
    "allgather_into_tensor_coalesced_": "allgather_into_tensor_coalesced",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor_coalesced",
    "recv_any_source_": "recvAnysource",
    "monitored_barrier_": "monitoredBarrier",
}
# These look the dtype up in a C++ map without checking that it is there.
_UNCHECKED_DTYPE = {"_allgather_base_", "_reduce_scatter_base_", "reduce_"}
_ONLY_ON_THE_HOST = frozenset({OpKind.BARRIER})


class UccCallPolicy(StreamCallPolicy):
    def make_plan(self, call: CallSpec) -> Plan:
        _check_tensors(call)
        average = Scale(Scaling.MULTIPLY, 1 / call.size) if call.reduce_op == "AVG" else None
        return ordered_plan(call, call_signature(call), after=average)

    def settings(self, group: GroupIdentity, variables: Mapping[str, str]) -> StreamSettings:
        if not (listed := variables.get("TORCH_UCC_BLOCKING_WAIT")):
            return StreamSettings(blocking_kinds=_ONLY_ON_THE_HOST)
        names = {name.strip().removesuffix("_base") for name in listed.lower().split(",")}
        kinds = {
            kind for kind in OpKind if names & {"all", kind.value, kind.value.replace("_", "")}
        }
        return StreamSettings(blocking_kinds=kinds | _ONLY_ON_THE_HOST)

    def stream_key(self, call: CallSpec, private_peer: int | None) -> Hashable:
        """Collectives, sends and receives have a stream each."""
        return call.kind if call.is_message else None

    def check_launch(self, call: CallSpec, position: int) -> None:
        if call.kind is OpKind.BARRIER:
            return
        dtype, op = real_dtype(call.share[0].dtype), call.reduce_op
        is_on_cpu = call.share[0].gpu is None
        if dtype not in COMMON_DTYPES and not _moves_bytes(call, is_on_cpu):
            if call.name in _UNCHECKED_DTYPE:
                raise IndexError("map::at")
            raise RuntimeError("Not supported data type for UCC")
        if op == "PREMUL_SUM":
            raise RuntimeError("Not supported ReduceOp for UCC")
        if op == "AVG" and dtype == "bool":
            raise RuntimeError("Cannot use ReduceOp.AVG with boolean inputs")
        if (
            (op in BITWISE_OPS and is_floating_point(dtype))
            or (op is not None and dtype == "float16" and is_on_cpu)
            or not 0 <= other_rank(call) < call.size
        ):
            raise RuntimeError(
                f"[torch/csrc/distributed/c10d/ProcessGroupUCC.cpp] [Rank {position}]"
                "[ProcessGroupUCC-0][READY]failed to init collective, error code -1: "
                "Operation is not supported, system error code 0"
            )


def _moves_bytes(call: CallSpec, is_on_cpu: bool) -> bool:
    """Whether UCC takes the tensors as plain bytes, and so takes any dtype."""
    if call.name == "allgather_":
        return is_on_cpu
    has_splits = call.input_splits or call.output_splits
    return call.operation.pattern in DIRECT and not has_splits


def _check_tensors(call: CallSpec) -> None:
    if call.name == "allreduce_coalesced_":
        raise ValueError("ProcessGroupUCC does not support allreduce_coalesced")
    if call.name in _MISSING:
        raise RuntimeError(f"Backend ucc does not support {_MISSING[call.name]}")
    if call.kind is OpKind.BARRIER:
        return
    if len(call.share) > 1:
        raise ValueError("ProcessGroupUCC takes 1 tensor")
    if call.share[0].is_sparse:
        raise ValueError("ProcessGroupUCC input tensor has to be dense")
    tensors = (*call.inputs, *call.outputs)
    checked = call.share if call.name == "allgather_" else tensors
    if not all(tensor.is_contiguous for tensor in checked):
        raise ValueError("ProcessGroupUCC input tensor has to be contiguous")
    if len({tensor.gpu for tensor in tensors}) > 1:
        raise ValueError("ProcessGroupUCC multidevice is not supported")
    _check_lists(call)
    _check_buffers(call)


def _check_lists(call: CallSpec) -> None:
    sides = ("output", call.outputs, "allgather_"), ("input", call.inputs, "reduce_scatter_")
    for side, shares, operator in sides:
        if call.name in (operator, "alltoall_") and len(shares) != call.size:
            raise RuntimeError(f"Tensor {side} list is not valid for the number of participants")
        must_be_even = call.name == operator and (side == "input" or shares[0].gpu is not None)
        if must_be_even and {share.numel for share in shares} != {call.share[0].numel}:
            raise RuntimeError("Tensor operand counts must be same")
    if call.name == "alltoall_base_" and (error := all_splits_error(call)):
        raise RuntimeError(error)


def _check_buffers(call: CallSpec) -> None:
    """Real UCC does not make these checks, and writes past the end of a buffer."""
    if call.name in ("gather_", "scatter_"):
        checks = ArgumentChecks(f"ProcessGroupUCC::{call.kind.value}")
        checks.root(call)
        checks.roots_list(call)
    if call.name in ("_allgather_base_", "_reduce_scatter_base_"):
        share, whole = sorted(tensor.nbytes for tensor in (*call.inputs, *call.outputs))
        if whole != share * call.size:
            raise RuntimeError(
                f"UCC needs {call.size} times the {share} bytes here, and got {whole}"
            )


POLICY = UccCallPolicy(TRAITS)
