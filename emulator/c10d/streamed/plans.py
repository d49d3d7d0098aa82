"""What a call sends and does with what arrives, once the backend has accepted its arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from emulator.c10d.invocations import Invocation
from emulator.c10d.plans import Payload, Plan, Tensors, Transfer, as_real, strided
from emulator.c10d.signatures import RAW, op_type, signatures
from emulator.model.operations import POINT_TO_POINT, Kind, Signature
from emulator.runtime import memory

Scale = Callable[[torch.Tensor], torch.Tensor]

# One tensor holds the shares of all the members.
_WHOLE_OUTPUT = {"_allgather_base_", "allgather_into_tensor_coalesced_", "gather_into_tensor_"}
_WHOLE_INPUT = {"_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"}


def plan(call: Invocation, backend: str, before: Scale | None, after: Scale | None) -> Plan:
    """`before` scales the rank's input, and `after` the sum."""
    (signature,), size = signatures(call, backend), call.group.size()
    inputs, outputs = call.inputs, call.outputs
    if call.kind is Kind.REDUCE and not call.is_root:
        outputs = []
    is_raw = call.name in (*RAW, *_WHOLE_OUTPUT, *_WHOLE_INPUT, "alltoall_base_")
    is_raw = (is_raw or call.kind in POINT_TO_POINT) and call.kind is not Kind.SCATTER
    data = [memory.read_raw(it) if is_raw else memory.read([it]) for it in inputs]
    if before is not None:
        data = [_scaled(part, inputs[0].dtype, before) for part in data]

    def receive(payload: Payload) -> None:
        for tensor, part in zip(outputs, _parts(call, outputs, payload), strict=False):
            part = part if after is None else _scaled(part, tensor.dtype, after)
            memory.write_raw(tensor, part) if is_raw else memory.write([tensor], part)

    transfer = Transfer(signature, _payload(call, signature, data, size), receive, None, call.share)
    return Plan(
        op_type(call),
        [transfer],
        is_async=not call.is_blocking or call.kind in POINT_TO_POINT,
        result=call.outputs or inputs,
        inputs=[it for it in inputs if not any(it is output for output in outputs)],
        outputs=outputs,
        garbage=strided([*inputs, *outputs]) if is_raw else None,
    )


def _scaled(data: bytes, dtype: torch.dtype, scale: Scale) -> bytes:
    values = as_real(memory.from_bytes(data, dtype, [len(data) // dtype.itemsize]))
    wide = values.float() if values.element_size() == 1 and values.is_floating_point() else values
    return memory.read([scale(wide).to(values.dtype)])


def _cut(data: bytes, sizes: Sequence[int]) -> list[bytes]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [data[start:end] for start, end in bounds]


def _payload(call: Invocation, signature: Signature, data: list[bytes], size: int) -> Payload:
    if call.name in _WHOLE_INPUT:
        shares = (_cut(whole, [len(whole) // size] * size) for whole in data)
        return tuple(map(b"".join, zip(*shares, strict=True)))
    if call.name == "alltoall_base_":
        return tuple(_cut(data[0], signature.sends))
    if call.kind in (Kind.REDUCE_SCATTER, Kind.SCATTER, Kind.ALL_TO_ALL):
        return tuple(data)
    return (b"".join(data),)


def _parts(call: Invocation, outputs: Tensors, payload: Payload) -> list[bytes]:
    """One for each output."""
    if call.name in _WHOLE_OUTPUT:
        each = (_cut(member, [it.nbytes for it in call.inputs]) for member in payload)
        return list(map(b"".join, zip(*each, strict=True)))
    if call.name == "alltoall_base_":
        return [b"".join(payload)]
    if call.kind in (Kind.ALL_GATHER, Kind.GATHER, Kind.ALL_TO_ALL) or not payload:
        return list(payload)
    return _cut(payload[0], [output.nbytes for output in outputs])
