"""Plans for the operators that reduce. Parameters follow each operator's schema."""

from __future__ import annotations

import functools
from typing import Any

import torch

from emulator.backends.gloo import ring
from emulator.c10d.borrowing import BorrowedTensor, lend
from emulator.c10d.gloo.checks import OP_NUMBERS, Checks, bad_dtype, bad_reduction, check_equal
from emulator.c10d.pending_ops import may_lend
from emulator.c10d.plans import (
    GroupRank,
    Payload,
    Plan,
    Tensors,
    Transfer,
    as_real,
    raw_signature,
    signature_of,
    strided,
)
from emulator.c10d.races import Races
from emulator.model.borrowed_buffers import BLOCK
from emulator.model.operations import Kind, Signature
from emulator.runtime import memory
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank import driving

OP_NAMES = {number: name for name, number in OP_NUMBERS.items()}


def _name(boxed_op: Any) -> str:
    return OP_NAMES[boxed_op.op()]


def _average(data: bytes, dtype: torch.dtype, size: int) -> bytes:
    """Raises for integers, as Gloo's own division does."""
    total = memory.from_bytes(data, dtype, [len(data) // dtype.itemsize])
    return memory.read_raw(total.div_(size))


def _loan_of(tensor: torch.Tensor) -> BorrowedTensor | None:
    """To look for a race on it would take its address, and so make it move."""
    rank = driving()
    return lend(tensor) if rank and may_lend(rank) and not rank.part(Races).watches else None


def reduce_in_place(
    seat: GroupRank, kind: Kind, tensors: Tensors, op: str, lends: bool = False, **fields: Any
) -> Transfer:
    first = as_real(tensors[0])
    signature = raw_signature(kind, first, reduce_op=op, **fields)
    if rejected := bad_reduction(tensors[0].dtype, op, kind):
        return Transfer(signature, rejected=rejected, profiled=tensors)

    def receive(payload: Payload) -> None:
        for tensor in tensors if payload else ():
            memory.write_raw(tensor, payload[0])
        if op == "AVG":
            data = payload[0] if payload else memory.read_raw(first)
            memory.write_raw(first, _average(data, tensors[0].dtype, seat.size))

    if lends and len(tensors) == 1 and (loan := _loan_of(first)):
        return Transfer(signature, (), receive, profiled=tensors, loan=loan)
    data = memory.read_raw(first)
    for other in tensors[1:]:
        data = ring.combine(signature, data, memory.read_raw(other))
    return Transfer(signature, (data,), receive, profiled=tensors)


def all_reduce(
    seat: GroupRank,
    tensors: Tensors,
    op: Any,
    _indices: object,
    is_async: bool = True,
    ms: int = -1,
) -> Plan:
    if len(tensors) > 1:
        Checks("allreduce").alike(tensors[1:], tensors[0])
    if tensors[0].is_sparse:
        return _sparse_all_reduce(tensors, _name(op), is_async, ms)
    lends = not is_async and tensors[0].nbytes >= BLOCK and capture_site().api == "all_reduce"
    transfer = reduce_in_place(seat, Kind.ALL_REDUCE, tensors, _name(op), lends)
    garbage = strided(tensors)
    return Plan("ALLREDUCE", [transfer], ms, is_async, tensors, outputs=tensors, garbage=garbage)


def _sparse_all_reduce(tensors: Tensors, op: str, is_async: bool, ms: int) -> Plan:
    if op != "SUM":
        Checks("allreduce").fail(
            "unsupported reduction operation "
            "(allreduce of sparse tensors only works with ReduceOp.SUM)"
        )
    own = functools.reduce(torch.add, (tensor.detach() for tensor in tensors)).coalesce()
    dims = own.sparse_dim()

    def receive(payload: Payload) -> None:
        if len(set(payload[::3])) > 1:
            raise RuntimeError("Sparse dimensions do not match")
        shares = []
        for indices, values in zip(payload[1::3], payload[2::3], strict=True):
            count = len(indices) // (8 * dims)
            shares.append(
                torch.sparse_coo_tensor(
                    memory.from_bytes(indices, torch.int64, [dims, count]),
                    memory.from_bytes(values, own.dtype, [count, *own.shape[dims:]]),
                    own.shape,
                    check_invariants=False,
                )
            )
        total = functools.reduce(torch.Tensor.add_, shares).coalesce()
        with torch.no_grad():
            for tensor in tensors:
                tensor.copy_(total)

    signature = Signature(Kind.SPARSE_ALL_REDUCE, memory.dtype_name(own.dtype), (tuple(own.shape),))
    payload = str(own.shape).encode(), memory.read([own.indices()]), memory.read([own.values()])
    transfer = Transfer(signature, payload, receive, bad_dtype(own.dtype), tensors)
    return Plan("_ALLREDUCE_SPARSE", [transfer], ms, is_async, tensors)


def all_reduce_coalesced(
    seat: GroupRank, tensors: Tensors, op: Any, is_async: bool = True, ms: int = -1
) -> Plan:
    if any(tensor.dtype != tensors[0].dtype for tensor in tensors):
        Checks("allreduce_coalesced").fail("tensors must all have the same type")
    name, dtype = _name(op), tensors[0].dtype

    def receive(payload: Payload) -> None:
        data = b"".join(payload)
        memory.write(tensors, _average(data, dtype, seat.size) if name == "AVG" else data)

    signature = signature_of(Kind.ALL_REDUCE, [*map(as_real, tensors)], reduce_op=name)
    rejected = bad_reduction(dtype, name, Kind.ALL_REDUCE)
    transfer = Transfer(signature, (memory.read(tensors),), receive, rejected, tensors)
    return Plan("ALLREDUCE", [transfer], ms, is_async, tensors, outputs=tensors)


def reduce(
    seat: GroupRank,
    tensors: Tensors,
    op: Any,
    root: int,
    root_tensor: int,
    is_async: bool = True,
    ms: int = -1,
) -> Plan:
    checks = Checks("reduce")
    checks.root(root, seat.size)
    checks.root_tensor(root_tensor, tensors)
    checks.single(tensors)
    transfer = reduce_in_place(seat, Kind.REDUCE, tensors, _name(op), root=root)
    garbage = strided(tensors)
    return Plan("REDUCE", [transfer], ms, is_async, tensors, outputs=tensors, garbage=garbage)


def reduce_scatter(
    seat: GroupRank,
    outputs: Tensors,
    input_lists: list[Tensors],
    op: Any,
    is_async: bool = True,
    ms: int = -1,
) -> Plan:
    """Gloo makes this of one all-reduce for each member."""
    if len(outputs) != 1:
        raise RuntimeError("reduce_scatter only supports 1 output")
    if len(input_lists) != 1:
        raise RuntimeError("requires input/output tensor lists to have the same length")
    (output,), (inputs,) = outputs, input_lists
    if len(inputs) != seat.size:
        raise RuntimeError("invalid input tensor list size, must be world size")
    own = inputs[seat.position]
    check_equal("outputs[0].dtype() == inputs[0][i].dtype()", output.dtype, own.dtype)
    check_equal("outputs[0].sizes().vec() == inputs[0][i].sizes().vec()", output.shape, own.shape)
    buffers = [tensor.detach().clone() for tensor in inputs]
    memory.write(outputs, memory.read([own]))
    buffers[seat.position] = output
    name = _name(op)
    transfers = [reduce_in_place(seat, Kind.REDUCE_SCATTER, [buffer], name) for buffer in buffers]
    return Plan("UNKNOWN", transfers, ms, is_async, outputs=outputs, garbage=strided(outputs))


def reduce_scatter_tensors(
    seat: GroupRank, outputs: Tensors, inputs: Tensors, op: Any, is_async: bool = True, ms: int = -1
) -> Plan:
    """Gloo all-reduces each whole input, and copies the member's share out in `wait()`."""
    if len(outputs) != len(inputs):
        raise RuntimeError("requires input/output tensor lists to have the same length")
    for output, whole in zip(outputs, inputs, strict=True):
        check_equal(
            "outputTensors[i].dtype() == inputTensors[i].dtype()", output.dtype, whole.dtype
        )
        if output.dim() == 0 or output.dim() > whole.dim():
            # Gloo reads past the end of the shape here, and usually dies of it.
            raise RuntimeError(
                f"Gloo cannot reduce-scatter shape {list(whole.shape)} into {list(output.shape)}"
            )
        rows = output.size(0) * seat.size
        check_equal("outputShape[0] * worldSize == inputShape[0]", rows, whole.size(0))
        for dim in range(1, output.dim()):
            check_equal("outputShape[i] == inputShape[i]", output.size(dim), whole.size(dim))
    buffers = [tensor.detach().clone() for tensor in inputs]

    def take_shares() -> None:
        for output, buffer in zip(outputs, buffers, strict=True):
            with torch.inference_mode():
                output.data.copy_(buffer.chunk(seat.size)[seat.position])

    name = _name(op)
    transfers = [reduce_in_place(seat, Kind.REDUCE_SCATTER, [buffer], name) for buffer in buffers]
    return Plan("UNKNOWN", transfers, ms, is_async, on_wait=take_shares, outputs=outputs)


def reduce_scatter_tensor(
    seat: GroupRank, output: torch.Tensor, whole: torch.Tensor, *rest: Any
) -> Plan:
    return reduce_scatter_tensors(seat, [output], [whole], *rest)
