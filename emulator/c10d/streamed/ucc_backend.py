"""`ProcessGroupUCC`, with its checks."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from emulator.backends.ucc import rules as ucc
from emulator.c10d.backends import Backend
from emulator.c10d.gloo.checks import Checks
from emulator.c10d.invocations import Invocation
from emulator.c10d.streamed import checks, plans
from emulator.c10d.streamed.backend import WHOLE_GROUP, StreamedBackend
from emulator.c10d.streamed.pending_ops import PendingStreamOp, StreamWork
from emulator.comm.protocol import StreamLaunch
from emulator.cuda.tensors.placement import device_of
from emulator.model.operations import POINT_TO_POINT, Kind

_MISSING = {
    "allgather_coalesced_": "allgather_coalesced",
    "allgather_into_tensor_coalesced_": "allgather_into_tensor_coalesced",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor_coalesced",
    "recv_any_source_": "recvAnysource",
    "monitored_barrier_": "monitoredBarrier",
}
_BARE_LOOKUP = {"_allgather_base_", "_reduce_scatter_base_", "reduce_"}


class ProcessGroupUCC(StreamedBackend):
    real = getattr(torch._C._distributed_c10d, "ProcessGroupUCC", None)
    NAME = "ucc"

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta = dist.default_pg_timeout
    ) -> None:
        super().__init__(store, rank, size, timeout, watch=None)
        listed = os.environ.get("TORCH_UCC_BLOCKING_WAIT", "none").lower()
        self._blocking = {name.strip().removesuffix("_base") for name in listed.split(",")}

    def issue(self, call: Invocation, gpu: int | None) -> StreamWork:
        _check_tensors(call, gpu)
        self.connect([WHOLE_GROUP], None, call.site)  # for a message too, it takes all the members
        _check_types(self, call, gpu)
        size, is_average = self.size(), checks.reduce_op(call) == "AVG"
        average = (lambda total: total * (1 / size)) if is_average else None
        stream = call.kind if call.kind in POINT_TO_POINT else None
        self.follow(call, gpu, stream)
        queued = self.prepare(call, plans.plan(call, self.NAME, None, average), gpu)
        self.launch([queued], stream, StreamLaunch(()))
        return self.work_for([queued], is_tagged=gpu is not None)

    def blocks_the_host(
        self, flights: Sequence[PendingStreamOp], gpu: int | None, limit: int
    ) -> bool:
        kind = flights[0].kind
        is_listed = not self._blocking.isdisjoint({"all", kind.value.replace("_", ""), kind.value})
        return gpu is None or kind is Kind.BARRIER or is_listed


def _check_tensors(call: Invocation, gpu: int | None) -> None:
    if call.name == "allreduce_coalesced_":
        raise ValueError("ProcessGroupUCC does not support allreduce_coalesced")
    if call.name in _MISSING:
        raise RuntimeError(f"Backend ucc does not support {_MISSING[call.name]}")
    if call.kind is Kind.BARRIER:
        return
    if len(call.share) > 1:
        raise ValueError("ProcessGroupUCC takes 1 tensor")
    if call.share[0].is_sparse:
        raise ValueError("ProcessGroupUCC input tensor has to be dense")
    tensors = call.inputs + call.outputs
    if not all(
        tensor.is_contiguous() for tensor in (call.share if call.name == "allgather_" else tensors)
    ):
        raise ValueError("ProcessGroupUCC input tensor has to be contiguous")
    if len(set(map(device_of, tensors))) > 1:
        raise ValueError("ProcessGroupUCC multidevice is not supported")
    _check_sizes(call, gpu)


def _check_sizes(call: Invocation, gpu: int | None) -> None:
    size = call.group.size()
    for side, shares in (("output", call.outputs), ("input", call.inputs)):
        has_shares = {"output": "allgather_", "input": "reduce_scatter_"}[side] == call.name
        if (has_shares or call.name == "alltoall_") and len(shares) != size:
            raise RuntimeError(f"Tensor {side} list is not valid for the number of participants")
        is_checked = has_shares and (gpu is not None or side == "input")
        if is_checked and {share.numel() for share in shares} != {call.share[0].numel()}:
            raise RuntimeError("Tensor operand counts must be same")
    if call.name == "alltoall_base_":
        checks.check_splits(call)
    # For these UCC would go on, and write past the end of a buffer.
    if call.name in ("gather_", "scatter_"):
        checks.check_rooted_lists(call, Checks(call.kind.value, "ProcessGroupUCC"))
    if call.name in ("_allgather_base_", "_reduce_scatter_base_"):
        share, whole = sorted(tensor.nbytes for tensor in (*call.inputs, *call.outputs))
        if whole != share * size:
            raise RuntimeError(f"UCC needs {size} times the {share} bytes here, and got {whole}")


def _check_types(backend: Backend, call: Invocation, gpu: int | None) -> None:
    if call.kind is Kind.BARRIER:
        return
    dtype, op = checks.real_dtype(call), checks.reduce_op(call)
    is_split = call.get("input_split_sizes") or call.get("output_split_sizes")
    moves_bytes = call.kind in (Kind.GATHER, Kind.SCATTER, Kind.ALL_TO_ALL) and not is_split
    if dtype not in checks.CARRIED and not (
        moves_bytes or (call.name == "allgather_" and gpu is None)
    ):
        if call.name in _BARE_LOOKUP:
            raise IndexError("map::at")
        raise RuntimeError("Not supported data type for UCC")
    if op == "PREMUL_SUM":
        raise RuntimeError("Not supported ReduceOp for UCC")
    if op == "AVG" and dtype is torch.bool:
        raise RuntimeError("Cannot use ReduceOp.AVG with boolean inputs")
    has_no_reducer = op is not None and dtype is torch.float16 and gpu is None
    is_on_the_group = (
        0 <= call.get("root_rank", call.get("dst", call.get("src", 0))) < backend.size()
    )
    if (op in checks.BIT_OPS and dtype.is_floating_point) or has_no_reducer or not is_on_the_group:
        raise RuntimeError(ucc.not_supported(backend.rank()))
