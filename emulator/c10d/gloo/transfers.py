"""Plans for the operators that only move data. Parameters follow each operator's schema."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from emulator.c10d.gloo.checks import (
    Checks,
    bad_dtype,
    bad_splits,
    check_equal,
    check_message,
    enforce_failed,
    has_list_all_to_all,
)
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
from emulator.model.operations import Kind, Signature
from emulator.runtime import memory

_COUNTS_ROWS = torch.__version__ >= "2.14"  # earlier ones cut an all-to-all by bytes


def _copy_into(lists: Sequence[Tensors]) -> Callable[[Payload], None]:
    """Each member's part goes into its own list of tensors, by `copy_` as far as autograd knows."""
    tracked = [t for tensors in lists for t in tensors if t.requires_grad]
    if not torch.is_grad_enabled():
        tracked.clear()

    def receive(payload: Payload) -> None:
        for tensor in tracked:
            with torch.enable_grad():
                tensor.copy_(tensor.detach().clone())
        for tensors, part in zip(lists, itertools.cycle(payload), strict=False):
            memory.write(tensors, part)

    return receive


def _write_raw_into(tensors: Tensors) -> Callable[[Payload], None]:
    def receive(payload: Payload) -> None:
        for tensor, part in itertools.product(tensors, payload):
            memory.write_raw(tensor, part)

    return receive


def broadcast(
    seat: GroupRank, tensors: Tensors, root: int, index: int, is_async: bool = True, ms: int = -1
) -> Plan:
    checks = Checks("broadcast")
    checks.root(root, seat.size)
    checks.root_tensor(index, tensors)
    checks.alike(tensors[1:], tensors[0])
    source, is_root = as_real(tensors[index]), seat.position == root
    payload = (memory.read_raw(source),) if is_root else ()
    filled = [t for i, t in enumerate(tensors) if not (is_root and i == index)]
    write = _write_raw_into(filled)
    transfer = Transfer(
        raw_signature(Kind.BROADCAST, source, root=root),
        payload,
        lambda arrived: write(arrived or payload),
        bad_dtype(source.dtype),
        tensors,
    )
    inputs, garbage = [source] if is_root else [], strided(tensors)
    return Plan("BROADCAST", [transfer], ms, is_async, tensors, None, inputs, filled, garbage)


def _gathering(kind: Kind, inputs: Tensors, lists: Sequence[Tensors], **fields: Any) -> Transfer:
    signature = signature_of(kind, inputs, **fields)
    rejected = bad_dtype(inputs[0].dtype)
    return Transfer(signature, (memory.read(inputs),), _copy_into(lists), rejected, inputs)


def all_gather(
    seat: GroupRank, outputs: list[Tensors], inputs: Tensors, is_async: bool = True, ms: int = -1
) -> Plan:
    Checks("allgather").gather_lists(outputs, inputs, seat.size)
    flat, each = [tensor for output in outputs for tensor in output], len(inputs)
    lists = [flat[start : start + each] for start in range(0, len(flat), each)]
    transfer = _gathering(Kind.ALL_GATHER, inputs, lists)
    result = outputs[0] if len(outputs) == 1 else outputs
    return Plan("ALLGATHER", [transfer], ms, is_async, result, inputs=inputs, outputs=flat)


def all_gather_tensor(seat: GroupRank, output: torch.Tensor, own: torch.Tensor, *rest: Any) -> Plan:
    return all_gather(seat, [list(output.chunk(seat.size))], [own], *rest)


def all_gather_coalesced(
    seat: GroupRank, outputs: list[Tensors], inputs: Tensors, is_async: bool = True, ms: int = -1
) -> Plan:
    Checks("allgather_coalesced").coalesced_lists(outputs, inputs, seat.size)
    if len({tensor.dtype for tensor in inputs}) > 1:
        transfer = _gathering_mixed(inputs, outputs)
    else:
        transfer = _gathering(Kind.ALL_GATHER, inputs, outputs)
    flat = [tensor for output in outputs for tensor in output]
    result = outputs[0] if len(outputs) == 1 else outputs
    return Plan("ALLGATHER_COALESCED", [transfer], ms, is_async, result, None, inputs, flat)


def _gathering_mixed(inputs: Tensors, outputs: Sequence[Tensors]) -> Transfer:
    """Gloo concatenates the inputs, which promotes them, and then wants the first one's dtype."""
    transfer = _gathering(Kind.ALL_GATHER, inputs, outputs)
    promoted = torch.cat([tensor.detach().reshape(-1)[:0] for tensor in inputs]).dtype
    if promoted == inputs[0].dtype:
        return transfer
    return transfer._replace(
        rejected=f"expected scalar type {inputs[0].dtype} but found {promoted}"
    )


def all_gather_tensors(seat: GroupRank, outputs: Tensors, inputs: Tensors, *rest: Any) -> Plan:
    check_equal("outputs.size() == inputs.size()", len(outputs), len(inputs))
    chunks = [output.chunk(seat.size) for output in outputs]
    return all_gather_coalesced(seat, list(zip(*chunks, strict=False)), inputs, *rest)


def gather(
    seat: GroupRank,
    outputs: list[Tensors],
    inputs: Tensors,
    root: int,
    is_async: bool = True,
    ms: int = -1,
) -> Plan:
    checks = Checks("gather")
    checks.root(root, seat.size)
    checks.single(inputs, "input ")
    checks.roots_list(outputs, "output", seat.size, seat.position == root)
    flat = outputs[0] if outputs else []
    checks.alike(flat, inputs[0])
    transfer = _gathering(Kind.GATHER, inputs, [[tensor] for tensor in flat], root=root)
    return Plan("GATHER", [transfer], ms, is_async, flat, inputs=inputs, outputs=flat)


def gather_tensor(
    seat: GroupRank, output: torch.Tensor, own: torch.Tensor, root: int, *rest: Any
) -> Plan:
    if seat.position != root:
        return gather(seat, [], [own], root, *rest)
    return gather(seat, [list(output.view(seat.size, *own.shape))], [own], root, *rest)


def scatter(
    seat: GroupRank,
    outputs: Tensors,
    inputs: list[Tensors],
    root: int,
    is_async: bool = True,
    ms: int = -1,
) -> Plan:
    checks = Checks("scatter")
    checks.root(root, seat.size)
    checks.single(outputs, "output ")
    checks.roots_list(inputs, "input", seat.size, seat.position == root)
    shares, (output,) = inputs[0] if inputs else [], outputs
    checks.alike(shares, output)
    garbage = strided([*shares, output])
    if garbage is None and len({memory.dim_order(t) for t in (*shares, output)}) > 1:
        garbage = "strided-tensor", "inputs that lie in memory in another order than the output"
    signature = raw_signature(Kind.SCATTER, output, root=root)
    payload = tuple(map(memory.read_raw, shares))
    transfer = Transfer(
        signature, payload, _write_raw_into(outputs), bad_dtype(output.dtype), shares
    )
    return Plan("SCATTER", [transfer], ms, is_async, outputs, None, shares, outputs, garbage)


def all_to_all(
    seat: GroupRank, outputs: Tensors, inputs: Tensors, is_async: bool = True, ms: int = -1
) -> Plan:
    if not has_list_all_to_all():
        raise RuntimeError("Backend gloo does not support alltoall")
    Checks("alltoall").exchange_lists(outputs, inputs, seat.size)
    sizes = (inputs[0].nbytes,) * seat.size
    transfer = Transfer(
        signature_of(Kind.ALL_TO_ALL, inputs[:1], sends=sizes, receives=sizes),
        tuple(memory.read([tensor]) for tensor in inputs),
        _copy_into([[tensor] for tensor in outputs]),
        bad_dtype(inputs[0].dtype),
        inputs,
    )
    return Plan("ALLTOALL", [transfer], ms, is_async, outputs, inputs=inputs, outputs=outputs)


def all_to_all_tensor(
    seat: GroupRank,
    output: torch.Tensor,
    whole: torch.Tensor,
    output_splits: list[int],
    input_splits: list[int],
    is_async: bool = True,
    ms: int = -1,
) -> Plan:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    suggested = formats.get(whole.dim(), torch.contiguous_format)
    if not (whole.is_contiguous() or whole.is_contiguous(memory_format=suggested)):
        raise ValueError("Tensors must be contiguous")
    garbage = strided([output])
    if garbage is None and memory.dim_order(output) != memory.dim_order(whole):
        garbage = "strided-tensor", "an output that lies in memory in another order than the input"
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    if input_splits or output_splits:
        rejected = (
            bad_splits(input_splits, whole, seat.size)
            or bad_splits(output_splits, output, seat.size)
            or bad_dtype(output.dtype)
        )
        if rejected is None:
            sends = _split_bytes(input_splits, whole, seat.size)
            receives = _split_bytes(output_splits, output, seat.size)
            if sends[seat.position] != receives[seat.position]:
                own_share = "inLengthPerRank[myRank] == outLengthPerRank[myRank]"
                rejected = enforce_failed("alltoallv.cc:138", own_share)
    else:
        sends = receives = (whole.nbytes // seat.size,) * seat.size
        rejected = bad_dtype(output.dtype) or _bad_even_split(output, whole, seat.size)
        if rejected is None and whole.dim() and whole.size(0) % seat.size and whole.numel():
            garbage = "uneven-split", f"{whole.size(0)} rows to divide among {seat.size} ranks"

    def receive(payload: Payload) -> None:
        data = bytearray(memory.read_raw(output))
        for start, part in zip(itertools.accumulate(receives, initial=0), payload, strict=False):
            data[start : start + len(part)] = part
        memory.write_raw(output, bytes(data))

    sent = memory.read_raw(whole)
    bounds = itertools.pairwise(itertools.accumulate(sends, initial=0))
    signature = raw_signature(Kind.ALL_TO_ALL, whole, sends=sends, receives=receives)
    transfer = Transfer(signature, tuple(sent[a:b] for a, b in bounds), receive, rejected, [whole])
    return Plan("ALLTOALL", [transfer], ms, is_async, [output], None, [whole], [output], garbage)


def _bad_even_split(output: torch.Tensor, whole: torch.Tensor, size: int) -> str | None:
    if _COUNTS_ROWS and (uneven := bad_splits([], whole, size) or bad_splits([], output, size)):
        return uneven
    if whole.nbytes % size:
        return enforce_failed("alltoall.cc:29", "in->size % context->size == 0")
    if whole.nbytes != output.nbytes:
        return enforce_failed("alltoall.cc:30", "in->size == out->size")
    return None


def _split_bytes(splits: list[int], tensor: torch.Tensor, size: int) -> tuple[int, ...]:
    row = math.prod(tensor.shape[1:]) * tensor.element_size()
    return tuple(rows * row for rows in splits or [tensor.size(0) // size] * size)


def barrier(
    seat: GroupRank, _tensor: object, _devices: object, is_async: bool = True, ms: int = -1
) -> Plan:
    return Plan("BARRIER", [Transfer(Signature(Kind.BARRIER))], ms, is_async, result=[])


def _check_peer(seat: GroupRank, peer: int) -> None:
    if peer == seat.position or not 0 <= peer < seat.size:
        # Gloo looks up a connection that does not exist, and dies of it.
        raise RuntimeError(f"Gloo has no connection from rank {seat.position} to rank {peer}")


def send(seat: GroupRank, tensors: Tensors, peer: int, tag: int) -> Plan:
    tensor = check_message(tensors, tag)
    _check_peer(seat, peer)
    signature = signature_of(Kind.SEND, tensors, peer=peer, tag=tag)
    transfer = Transfer(signature, (memory.read_raw(tensor),), profiled=tensors)
    return Plan("SEND", [transfer], inputs=tensors)


def recv(seat: GroupRank, tensors: Tensors, peer: int | None, tag: int) -> Plan:
    check_message(tensors, tag)
    if peer is not None:
        _check_peer(seat, peer)
    signature = signature_of(Kind.RECV, tensors, peer=peer, tag=tag)
    transfer = Transfer(signature, (), _write_raw_into(tensors), profiled=tensors)
    return Plan("RECVANYSOURCE" if peer is None else "RECV", [transfer], outputs=tensors)


def recv_any_source(seat: GroupRank, tensors: Tensors, tag: int) -> Plan:
    return recv(seat, tensors, None, tag)
