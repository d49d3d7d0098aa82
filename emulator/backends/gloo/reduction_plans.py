"""Gloo's plans for the operators that reduce. Each is followed by the function that binds it."""

from __future__ import annotations

import functools

from emulator.backends.call_plans import (
    BoundPlan,
    BoundTransfer,
    CallTensors,
    Plan,
    Scaling,
    TensorOps,
    Tensors,
    Transfer,
    raw_signature,
    signature_of,
    strided_misuse,
)
from emulator.backends.common_checks import cpp_type
from emulator.backends.gloo import ring
from emulator.backends.gloo.checks import (
    average_error,
    check_all_reduce,
    check_all_reduce_coalesced,
    check_equal,
    checks_of,
    dtype_error,
    reduction_error,
)
from emulator.backends.ordered_plans import call_signature
from emulator.model.borrowed_buffers import BLOCK
from emulator.model.calls import CallSpec
from emulator.model.chunks import Chunks, join
from emulator.model.operations import OpKind
from emulator.model.tensors import TensorSpec


@functools.lru_cache(maxsize=1024)
def _in_place(
    kind: OpKind, tensor: TensorSpec, op: str | None, root: int | None = None
) -> Transfer:
    signature = raw_signature(kind, tensor.as_real(), reduce_op=op, root=root)
    rejected = reduction_error(tensor.dtype, op, kind)
    return Transfer(signature, rejected, average_error(tensor.dtype, op))


def _bind_in_place(
    call: CallSpec, transfer: Transfer, dtype: str, ops: TensorOps, tensors: Tensors
) -> BoundTransfer:
    """Several tensors of one rank are combined before they are sent, and all get the result."""
    if transfer.rejected:
        return BoundTransfer(profiled=tensors)
    first, signature = tensors[0], transfer.signature

    def receive(chunks: Chunks) -> None:
        if chunks:  # a borrowed tensor already holds the result
            for tensor in tensors:
                ops.write_raw(tensor, chunks[0])
        if call.reduce_op == "AVG" and not transfer.error_on_arrival:
            total = chunks[0] if chunks else ops.read_raw(first)
            ops.write_raw(first, ops.scale(total, dtype, Scaling.DIVIDE, call.size))

    is_worth_lending = signature.nbytes >= BLOCK and signature.root is None
    if is_worth_lending and not call.is_async and len(tensors) == 1 and (loan := ops.borrow(first)):
        return BoundTransfer(loan[0], receive, tensors, give_back=loan[1])
    data = ops.read_raw(first)
    for other in tensors[1:]:
        data = ring.combine(signature, data, ops.read_raw(other))
    return BoundTransfer((data,), receive, tensors)


def all_reduce(call: CallSpec) -> Plan:
    check_all_reduce(call.sources)
    return _sparse_all_reduce(call) if call.sources[0].is_sparse else _reduce_in_place(call)


def reduce(call: CallSpec) -> Plan:
    checks = checks_of("reduce")
    checks.root(call)
    checks.root_tensor(call)
    checks.single(call.sources)
    checks.dense(call.sources)
    return _reduce_in_place(call)


def _reduce_in_place(call: CallSpec) -> Plan:
    transfer = _in_place(call.kind, call.sources[0], call.reduce_op, call.root)

    def bind(call: CallSpec, tensors: CallTensors) -> BoundPlan:
        ops, own, _ = tensors
        bound = _bind_in_place(call, transfer, call.sources[0].dtype, ops, own)
        return BoundPlan((bound,), (), own, own)

    return Plan(call.op_type, (transfer,), bind, strided_misuse(call.sources))


def _sparse_all_reduce(call: CallSpec) -> Plan:
    if call.reduce_op != "SUM":
        checks_of("allreduce").fail(
            "unsupported reduction operation "
            "(allreduce of sparse tensors only works with ReduceOp.SUM)"
        )

    def bind(call: CallSpec, tensors: CallTensors) -> BoundPlan:
        chunks, receive = tensors.ops.sparse_sum(tensors.sources)
        return BoundPlan([BoundTransfer(chunks, receive, tensors.sources)], result=tensors.sources)

    transfer = Transfer(call_signature(call), dtype_error(call.sources[0].dtype))
    return Plan("_ALLREDUCE_SPARSE", (transfer,), bind)


def all_reduce_coalesced(call: CallSpec) -> Plan:
    check_all_reduce_coalesced(call.sources)
    dtype, op = call.sources[0].dtype, call.reduce_op
    signature = signature_of(call.kind, [it.as_real() for it in call.sources], reduce_op=op)
    transfer = Transfer(signature, reduction_error(dtype, op, call.kind), average_error(dtype, op))

    def bind(call: CallSpec, tensors: CallTensors) -> BoundPlan:
        ops, own, _ = tensors

        def receive(chunks: Chunks) -> None:
            if op != "AVG":
                ops.write(own, join(chunks))
            elif not transfer.error_on_arrival:
                ops.write(own, ops.scale(join(chunks), dtype, Scaling.DIVIDE, call.size))

        return BoundPlan([BoundTransfer((ops.read(own),), receive, own)], (), own, own)

    return Plan("ALLREDUCE", (transfer,), bind)


def _bind_each(
    call: CallSpec, transfers: list[Transfer], ops: TensorOps, buffers: Tensors
) -> list[BoundTransfer]:
    return [
        _bind_in_place(call, transfer, spec.dtype, ops, [buffer])
        for transfer, spec, buffer in zip(transfers, call.sources, buffers, strict=True)
    ]


def reduce_scatter(call: CallSpec) -> Plan:
    """Gloo makes one all-reduce for each member's share."""
    if len(call.targets) != 1:
        raise RuntimeError("reduce_scatter only supports 1 output")
    if len(call.list_lengths) != 1:
        raise RuntimeError("requires input/output tensor lists to have the same length")
    if len(call.sources) != call.size:
        raise RuntimeError("invalid input tensor list size, must be world size")
    output, own = call.targets[0], call.sources[call.position]
    dtypes = cpp_type(output.dtype), cpp_type(own.dtype)
    check_equal("outputs[0].dtype() == inputs[0][i].dtype()", *dtypes)
    check_equal("outputs[0].sizes().vec() == inputs[0][i].sizes().vec()", output.shape, own.shape)
    specs = [tensor.cloned() for tensor in call.sources]
    specs[call.position] = output
    transfers = [_in_place(call.kind, spec, call.reduce_op) for spec in specs]

    def bind(call: CallSpec, tensors: CallTensors) -> BoundPlan:
        ops, inputs, outputs = tensors
        buffers = [ops.clone(tensor) for tensor in inputs]
        ops.write(outputs, ops.read([inputs[call.position]]))
        buffers[call.position] = outputs[0]
        return BoundPlan(_bind_each(call, transfers, ops, buffers), writes=outputs)

    return Plan("UNKNOWN", transfers, bind, strided_misuse(call.targets), has_future=False)


def reduce_scatter_whole(call: CallSpec) -> Plan:
    """Gloo all-reduces each whole input, and copies the rank's share out in wait()."""
    if len(call.targets) != len(call.sources):
        raise RuntimeError("requires input/output tensor lists to have the same length")
    for output, whole in zip(call.targets, call.sources, strict=True):
        _check_share_of(whole, output, call.size)
    transfers = [_in_place(call.kind, whole.cloned(), call.reduce_op) for whole in call.sources]

    def bind(call: CallSpec, tensors: CallTensors) -> BoundPlan:
        ops, inputs, outputs = tensors
        buffers = [ops.clone(tensor) for tensor in inputs]

        def take_shares() -> None:
            for output, buffer in zip(outputs, buffers, strict=True):
                ops.copy(ops.chunk(buffer, call.size)[call.position], output)

        bound = _bind_each(call, transfers, ops, buffers)
        return BoundPlan(bound, writes=outputs, on_wait=take_shares)

    return Plan("UNKNOWN", transfers, bind, has_future=False)


def _check_share_of(whole: TensorSpec, output: TensorSpec, size: int) -> None:
    dtypes = cpp_type(output.dtype), cpp_type(whole.dtype)
    check_equal("outputTensors[i].dtype() == inputTensors[i].dtype()", *dtypes)
    if not 0 < len(output.shape) <= len(whole.shape):
        # Real Gloo reads past the end of the shape here, and usually crashes.
        raise RuntimeError(
            f"Gloo cannot reduce-scatter shape {list(whole.shape)} into {list(output.shape)}"
        )
    check_equal("outputShape[0] * worldSize == inputShape[0]", output.rows * size, whole.rows)
    for own, given in zip(output.shape[1:], whole.shape[1:], strict=False):
        check_equal("outputShape[i] == inputShape[i]", own, given)
