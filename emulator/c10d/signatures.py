"""A call as the trace has it. Tests hold those for Gloo to what its planners give."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from emulator.c10d.gloo.reductions import OP_NAMES
from emulator.c10d.invocations import OBJECT_APIS, Invocation
from emulator.c10d.plans import as_real, raw_signature, signature_of
from emulator.model.operations import Kind, Signature
from emulator.runtime.memory import dtype_name

# The backend takes these operators' tensors as they lie in memory.
RAW = {"allreduce_", "broadcast_", "reduce_", "scatter_"}


_OP_TYPES = {
    "_allgather_base_": "_ALLGATHER_BASE",
    "_reduce_scatter_base_": "_REDUCE_SCATTER_BASE",
    "allgather_into_tensor_coalesced_": "COALESCED",
    "reduce_scatter_tensor_coalesced_": "COALESCED",
    "gather_into_tensor_": "GATHER",
    "recv_any_source_": "RECVANYSOURCE",
}


def op_type(call: Invocation) -> str:
    """Its member of torch's OpType."""
    return _OP_TYPES.get(call.name, call.name.rstrip("_").upper())


def signatures(call: Invocation, backend: str) -> list[Signature]:
    pickled = call.site.api in OBJECT_APIS
    return [signature._replace(pickled=pickled) for signature in _parts(call, backend)]


def _parts(call: Invocation, backend: str) -> list[Signature]:
    kind, share = call.kind, call.share
    if not share:
        return [Signature(kind)]
    if share[0].is_sparse:
        return [
            Signature(Kind.SPARSE_ALL_REDUCE, dtype_name(share[0].dtype), (tuple(share[0].shape),))
        ]
    op = call.get("reduce_op")
    fields: dict[str, Any] = {
        "reduce_op": None if op is None else OP_NAMES[op.op()],
        "root": call.get("root_rank"),
        "peer": call.get("dst", call.get("src")),
        "tag": call.get("tag", 0),
    }
    if kind is Kind.REDUCE_SCATTER and backend == "gloo":  # which all-reduces each input
        return [raw_signature(kind, as_real(whole), **fields) for whole in call.inputs]
    if kind is Kind.REDUCE_SCATTER:
        share = call.inputs
    elif call.name == "allgather_" and backend == "nccl" and _are_uneven(call.outputs):
        share = call.outputs  # which, unlike the rank's own share, all the members agree on
    if call.name == "reduce_scatter_" and not _are_uneven(share):
        whole = signature_of(kind, [as_real(tensor) for tensor in share], **fields)
        return [whole._replace(shapes=((len(share), *whole.shapes[0]),))]
    if kind is Kind.ALL_TO_ALL:
        sends, receives = _sizes(call, "input", call.inputs), _sizes(call, "output", call.outputs)
        if call.name == "alltoall_base_":
            return [raw_signature(kind, share[0], sends=sends, receives=receives)]
        return [signature_of(kind, share, sends=sends, receives=receives)]
    if op is not None or kind is Kind.BROADCAST:
        share = [as_real(tensor) for tensor in share]
    return [
        raw_signature(kind, share[0], **fields)
        if call.name in RAW
        else signature_of(kind, share, **fields)
    ]


def _are_uneven(tensors: Sequence[torch.Tensor]) -> bool:
    return len({tensor.shape for tensor in tensors}) > 1


def _sizes(call: Invocation, side: str, tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """The bytes that go to, or come from, each member."""
    if call.name != "alltoall_base_":
        return tuple(tensor.nbytes for tensor in tensors)
    whole, size = tensors[0], call.group.size()
    row = math.prod(whole.shape[1:]) * whole.element_size()
    splits = call.get(f"{side}_split_sizes")
    return tuple(rows * row for rows in splits) if splits else (whole.nbytes // size,) * size
