"""Gloo's plans for the operators that only move data."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from emulator.backends import versions
from emulator.backends.call_plans import (
    BoundPlan,
    BoundTransfer,
    CallTensors,
    Misuse,
    Plan,
    Receiver,
    Tensor,
    TensorOps,
    Tensors,
    Transfer,
    raw_signature,
    signature_of,
    strided_misuse,
)
from emulator.backends.common_checks import all_splits_error
from emulator.backends.gloo import checks, rules
from emulator.backends.gloo.checks import checks_of, dtype_error
from emulator.backends.ordered_plans import call_signature
from emulator.model.calls import CallSpec
from emulator.model.chunks import Chunks, cut
from emulator.model.operations import Signature
from emulator.model.tensors import TensorSpec, promote_types


def _raw_writer(ops: TensorOps, tensors: Tensors) -> Receiver:
    def receive(chunks: Chunks) -> None:
        for tensor, chunk in itertools.product(tensors, chunks):
            ops.write_raw(tensor, chunk)

    return receive


def broadcast(call: CallSpec) -> Plan:
    arguments = checks_of("broadcast")
    arguments.root(call)
    arguments.root_tensor(call)
    arguments.dense(call.sources)
    arguments.alike(call.sources[1:], call.sources[0])
    source = call.sources[call.root_tensor].as_real()
    signature = raw_signature(call.kind, source, root=call.root)
    transfer = Transfer(signature, dtype_error(source.dtype))
    return Plan("BROADCAST", (transfer,), _bind_broadcast, strided_misuse(call.sources))


def _bind_broadcast(call: CallSpec, tensors: CallTensors) -> BoundPlan:
    ops, own, _ = tensors
    filled = list(own)
    sent = [filled.pop(call.root_tensor)] if call.is_root else []
    payload, write = tuple(map(ops.read_raw, sent)), _raw_writer(ops, filled)
    transfer = BoundTransfer(payload, lambda chunks: write(chunks or payload), own)
    return BoundPlan([transfer], sent, filled, own)


def _gathering(call: CallSpec) -> tuple[Transfer]:
    """Gloo concatenates the inputs, which promotes them, and then wants the first one's dtype."""
    first = call.sources[0].dtype
    promoted = functools.reduce(promote_types, (tensor.dtype for tensor in call.sources))
    rejected = dtype_error(first)
    if promoted != first:
        rejected = f"expected scalar type torch.{first} but found torch.{promoted}"
    return (Transfer(signature_of(call.kind, call.sources, root=call.root), rejected),)


def _bind_gathering(
    tensors: CallTensors, by_member: Sequence[Tensors], result: Sequence[Tensors]
) -> BoundPlan:
    ops, inputs, _ = tensors
    transfer = BoundTransfer((ops.read(inputs),), ops.copier(by_member), inputs)
    outputs = [tensor for tensors in by_member for tensor in tensors]
    return BoundPlan([transfer], inputs, outputs, result[0] if len(result) == 1 else result)


def all_gather(call: CallSpec) -> Plan:
    if call.operator.is_whole:
        _check_whole_output(call.targets[0], call.sources, call.size)
        return Plan("ALLGATHER", _gathering(call), _bind_all_gather_whole)
    checks.check_all_gather(call.lists_of(call.targets), call.sources, call.size)
    return Plan("ALLGATHER", _gathering(call), _bind_all_gather)


@functools.lru_cache(maxsize=1024)
def _check_whole_output(output: TensorSpec, inputs: tuple[TensorSpec, ...], size: int) -> None:
    """This takes a step for each member, and ranks on threads all ask the same."""
    checks.check_all_gather([output.chunks(size)], inputs, size)


def _bind_all_gather_whole(call: CallSpec, tensors: CallTensors) -> BoundPlan:
    ops, inputs, outputs = tensors
    transfer = BoundTransfer((ops.read(inputs),), ops.share_copier(outputs[0], call.size), inputs)
    return BoundPlan([transfer], inputs, outputs, _Shares(ops, outputs[0], call.size))


@dataclass
class _Shares:
    """Few programs ask for the result, which has a view for each member."""

    ops: TensorOps
    whole: Tensor
    count: int

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.ops.chunk(self.whole, self.count))


def _bind_all_gather(call: CallSpec, tensors: CallTensors) -> BoundPlan:
    lists = call.lists_of(tensors.targets)
    flat, each = [tensor for outputs in lists for tensor in outputs], len(tensors.sources)
    by_member = [flat[start : start + each] for start in range(0, len(flat), each)]
    return _bind_gathering(tensors, by_member, lists)


def all_gather_coalesced(call: CallSpec) -> Plan:
    by_member = call.lists_of(call.targets)
    if call.operator.is_whole:
        checks.check_equal("outputs.size() == inputs.size()", len(call.targets), len(call.sources))
        by_member = list(zip(*(output.chunks(call.size) for output in call.targets), strict=False))
    checks.check_all_gather_coalesced(by_member, call.sources, call.size)
    return Plan("ALLGATHER_COALESCED", _gathering(call), _bind_all_gather_coalesced)


def _bind_all_gather_coalesced(call: CallSpec, tensors: CallTensors) -> BoundPlan:
    by_member = call.lists_of(tensors.targets)
    if call.operator.is_whole:
        chunks = (tensors.ops.chunk(output, call.size) for output in tensors.targets)
        by_member = list(zip(*chunks, strict=False))
    return _bind_gathering(tensors, by_member, by_member)


def gather(call: CallSpec) -> Plan:
    if call.operator.is_whole and not versions.overrides("ProcessGroupGloo", "gather_single"):
        raise RuntimeError("Backend gloo does not support gather_single")
    arguments = checks_of("gather")
    arguments.root(call)
    arguments.single(call.sources, "input ")
    arguments.dense(call.sources)
    if not call.operator.is_whole:
        arguments.roots_list(call)
    elif call.is_root:
        own, output = call.sources[0], call.targets[0]
        if output.numel != call.size * own.numel:
            stacked = [call.size, *own.shape]
            raise RuntimeError(f"shape '{stacked}' is invalid for input of size {output.numel}")
        arguments.alike([output.reshaped(own.shape)], own)
    return Plan("GATHER", _gathering(call), _bind_gather)


def _bind_gather(call: CallSpec, tensors: CallTensors) -> BoundPlan:
    outputs = call.outputs_among(tensors)
    if outputs and call.operator.is_whole:
        outputs = tensors.ops.unstack(outputs[0], (call.size, *call.sources[0].shape))
    return _bind_gathering(tensors, [[output] for output in outputs], [outputs])


def scatter(call: CallSpec) -> Plan:
    arguments = checks_of("scatter")
    arguments.root(call)
    arguments.single(call.targets, "output ")
    arguments.dense(call.targets)
    arguments.roots_list(call)
    output, everything = call.targets[0], (*call.sources, *call.targets)
    misuse = strided_misuse(everything)
    if misuse is None and len({tensor.dim_order for tensor in everything}) > 1:
        what = "inputs that lie in memory in another order than the output"
        misuse = Misuse("strided-tensor", what)
    transfer = Transfer(raw_signature(call.kind, output, root=call.root), dtype_error(output.dtype))
    return Plan("SCATTER", (transfer,), _bind_raw, misuse)


def _bind_raw(call: CallSpec, tensors: CallTensors) -> BoundPlan:
    """Each input is sent as one chunk, and the chunk that arrives fills the output."""
    ops, inputs, outputs = tensors
    payload = tuple(map(ops.read_raw, inputs))
    profiled = call.share_among(tensors) if call.is_message else inputs
    transfer = BoundTransfer(payload, _raw_writer(ops, outputs), profiled)
    return BoundPlan([transfer], inputs, outputs, outputs)


def message(call: CallSpec) -> Plan:
    checks.check_message(call)
    signature = signature_of(call.kind, call.share, peer=call.peer, tag=call.tag)
    return Plan(call.op_type, (Transfer(signature),), _bind_raw, has_future=False)


def all_to_all(call: CallSpec) -> Plan:
    checks.check_all_to_all(call.targets, call.sources, call.size)
    transfer = Transfer(call_signature(call), dtype_error(call.sources[0].dtype))
    return Plan("ALLTOALL", (transfer,), _bind_all_to_all)


def _bind_all_to_all(call: CallSpec, tensors: CallTensors) -> BoundPlan:
    ops, inputs, outputs = tensors
    payload = tuple(ops.read([tensor]) for tensor in inputs)
    transfer = BoundTransfer(payload, ops.copier([[tensor] for tensor in outputs]), inputs)
    return BoundPlan([transfer], inputs, outputs, outputs)


def all_to_all_whole(call: CallSpec) -> Plan:
    whole, output = call.sources[0], call.targets[0]
    if whole.gpu != output.gpu:
        raise RuntimeError("output tensor and input tensor must be on the same type of device")
    for tensor in (output, whole):
        checks_of("alltoall_base").dense([tensor])
    if not (whole.is_contiguous or whole.is_channels_last):
        raise ValueError("Tensors must be contiguous")
    misuse = strided_misuse([output])
    if misuse is None and output.dim_order != whole.dim_order:
        what = "an output that lies in memory in another order than the input"
        misuse = Misuse("strided-tensor", what)
    if call.input_splits or call.output_splits:
        transfer = _with_splits(call, whole, output)
    else:
        even = (whole.nbytes // call.size,) * call.size
        rejected = dtype_error(output.dtype) or checks.even_split_error(output, whole, call.size)
        transfer = Transfer(raw_signature(call.kind, whole, sends=even, receives=even), rejected)
        if whole.shape and whole.numel and whole.rows % call.size:
            what = f"{whole.rows} rows to divide among {call.size} ranks"
            misuse = Misuse("uneven-split", what)
    bind = functools.partial(_bind_all_to_all_whole, transfer.signature)
    return Plan("ALLTOALL", (transfer,), bind, misuse)


def _with_splits(call: CallSpec, whole: TensorSpec, output: TensorSpec) -> Transfer:
    if rejected := all_splits_error(call) or dtype_error(output.dtype):
        return Transfer(raw_signature(call.kind, whole), rejected)
    signature = call_signature(call)
    if signature.sends[call.position] != signature.receives[call.position]:
        condition = "inLengthPerRank[myRank] == outLengthPerRank[myRank]"
        rejected = checks.enforce_failed("alltoallv.cc:138", condition)
    return Transfer(signature, rejected)


def _bind_all_to_all_whole(signature: Signature, call: CallSpec, tensors: CallTensors) -> BoundPlan:
    ops, inputs, outputs = tensors

    def receive(chunks: Chunks) -> None:
        data = bytearray(ops.read_raw(outputs[0]))
        starts = itertools.accumulate(signature.receives, initial=0)
        for start, chunk in zip(starts, chunks, strict=False):
            data[start : start + len(chunk)] = chunk
        ops.write_raw(outputs[0], memoryview(data))

    transfer = BoundTransfer(cut(ops.read_raw(inputs[0]), signature.sends), receive, inputs)
    return BoundPlan([transfer], inputs, outputs, outputs)


def barrier(call: CallSpec) -> Plan:
    return Plan("BARRIER", (Transfer(Signature(call.kind)),), _bind_raw)


def monitored_barrier(call: CallSpec) -> Plan:
    is_monitor = call.position == 0 and call.size > 1
    has_no_time = is_monitor and call.timeout_ms == 0 and not call.wait_all_ranks
    transfer = Transfer(Signature(call.kind), rules.NO_TIME_TO_MONITOR if has_no_time else None)
    return Plan("BARRIER", (transfer,), _bind_raw)
