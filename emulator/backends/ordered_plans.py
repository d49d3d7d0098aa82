"""The plan of a backend that posts each call as one operation, as NCCL and UCC do.

It follows from the operator's row in the table of operations alone.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from emulator.backends.call_plans import (
    BoundPlan,
    BoundTransfer,
    CallTensors,
    Plan,
    Scaling,
    Transfer,
    raw_signature,
    signature_of,
    strided_misuse,
)
from emulator.model.calls import CallSpec
from emulator.model.chunks import Chunk, Chunks, cut, join
from emulator.model.operations import Extent, OpKind, Role, Signature
from emulator.model.tensors import TensorSpec


class Scale(NamedTuple):
    how: Scaling
    by: float | None  # None for the factor of a PREMUL_SUM


def ordered_plan(
    call: CallSpec,
    signature: Signature,
    before: Scale | None = None,
    after: Scale | None = None,
    is_raw: bool | None = None,
) -> Plan:
    """`before` scales the rank's input, and `after` the reduced result.

    `is_raw` says whether the backend takes the tensors' memory as it lies.
    """
    outputs = call.outputs if _receives(call) else ()
    is_raw = _is_raw(call) if is_raw is None else is_raw
    misuse = strided_misuse([*call.inputs, *outputs]) if is_raw else None
    bind = functools.partial(_bind, signature, before, after, is_raw)
    return Plan(call.op_type, (Transfer(signature),), bind, misuse)


def call_signature(call: CallSpec, share: Sequence[TensorSpec] | None = None) -> Signature:
    """Returns the call as the trace records it. `share` takes the place of the call's own."""
    kind, operation, operator = call.kind, call.operation, call.operator
    share = share or call.share
    if not share:
        return Signature(kind)
    if share[0].is_sparse:
        return Signature(OpKind.SPARSE_ALL_REDUCE, share[0].dtype, (share[0].shape,))
    fields: dict[str, Any] = {
        "reduce_op": call.reduce_op,
        "root": call.root,
        "peer": call.peer,
        "tag": call.tag,
    }
    if operation.has_splits:
        fields["sends"] = _bytes_per_member(call, call.inputs, call.input_splits)
        fields["receives"] = _bytes_per_member(call, call.outputs, call.output_splits)
    reduces_shares = operation.reduces and operation.input is Extent.ALL_SHARES
    if reduces_shares:
        share = call.inputs
    if operation.reduces or operation.is_in_place:
        share = [tensor.as_real() for tensor in share]
    if reduces_shares and not operator.is_whole and not are_uneven(share):
        stacked = (len(share), *share[0].shape)
        return signature_of(kind, share, **fields)._replace(shapes=(stacked,))
    if operator.is_raw or (operation.has_splits and operator.is_whole):
        return raw_signature(kind, share[0], **fields)
    return signature_of(kind, share, **fields)


def are_uneven(tensors: Sequence[TensorSpec]) -> bool:
    return len({tensor.shape for tensor in tensors}) > 1


def _bytes_per_member(
    call: CallSpec, tensors: Sequence[TensorSpec], splits: Sequence[int]
) -> tuple[int, ...]:
    if not call.operator.is_whole:
        return tuple(tensor.nbytes for tensor in tensors)
    whole = tensors[0]
    if not splits:
        return (whole.nbytes // call.size,) * call.size
    row = whole.reshaped(whole.shape[1:]).nbytes
    return tuple(rows * row for rows in splits)


def _receives(call: CallSpec) -> bool:
    return call.is_root or call.operation.root is not Role.DESTINATION


def _is_raw(call: CallSpec) -> bool:
    """Tensors that come in a list, one for each member, are copied and so may have any strides."""
    operator = call.operator
    return operator.is_whole or call.is_message or (operator.is_raw and call.operation.is_in_place)


def _bind(
    signature: Signature,
    before: Scale | None,
    after: Scale | None,
    is_raw: bool,
    call: CallSpec,
    tensors: CallTensors,
) -> BoundPlan:
    ops = tensors.ops
    inputs, result = call.inputs_among(tensors), call.outputs_among(tensors)
    outputs = result if _receives(call) else ()
    factor = before and (ops.premul_factor() if before.by is None else before.by)

    def read() -> Chunks:
        data = [ops.read_raw(tensor) if is_raw else ops.read([tensor]) for tensor in inputs]
        if before is not None:
            data = [ops.scale(chunk, call.inputs[0].dtype, before.how, factor) for chunk in data]
        return _pack(call, signature, data)

    def receive(chunks: Chunks) -> None:
        for tensor, spec, own in zip(outputs, call.outputs, _unpack(call, chunks), strict=False):
            if after is not None:
                own = (ops.scale(join(own), spec.dtype, after.how, after.by),)
            if is_raw:
                ops.write_raw(tensor, *own)
            else:
                ops.fill(tensor, *own)

    transfer = BoundTransfer(read, receive, call.share_among(tensors))
    reads = [tensor for tensor in inputs if not any(tensor is output for output in outputs)]
    return BoundPlan([transfer], reads, outputs, result or inputs)


def _pack(call: CallSpec, signature: Signature, data: list[Chunk]) -> Chunks:
    """Turns the bytes of each input into one chunk, or into a chunk for each member."""
    if call.operation.input is not Extent.ALL_SHARES:
        return (join(data),)
    if not call.operator.is_whole:
        return tuple(data)
    if call.operation.has_splits:
        return cut(data[0], signature.sends)
    shares = (cut(whole, [len(whole) // call.size] * call.size) for whole in data)
    return tuple(map(join, zip(*shares, strict=True)))


def _unpack(call: CallSpec, chunks: Chunks) -> Iterable[Chunks]:
    """Turns the chunks that arrived into those that fill each output."""
    if not chunks:
        return ()
    if call.operation.output is not Extent.ALL_SHARES:
        return zip(cut(chunks[0], [output.nbytes for output in call.outputs]))
    if not call.operator.is_whole:
        return zip(chunks)
    if call.operation.has_splits:
        return [chunks]
    sizes = [tensor.nbytes for tensor in call.inputs]
    return zip(*(cut(chunk, sizes) for chunk in chunks), strict=True)
