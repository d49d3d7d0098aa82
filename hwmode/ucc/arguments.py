"""The arguments that torch's `ProcessGroupUCC` gives the library, for each operator on the CPU."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from emulator.backends.ucc.checks import reduce_op_of
from emulator.model.calls import CallSpec
from emulator.runtime.memory import dtype_name
from hwmode.ucc import abi
from hwmode.ucc.abi import Collective, Flag

Tensors = Sequence[torch.Tensor]

_BYTE = abi.DATATYPES["uint8"]


class Request(NamedTuple):
    args: abi.CollectiveArgs
    scratch: torch.Tensor | None = None  # a copy that the library reads


def _elements(tensor: torch.Tensor) -> abi.Buffer:
    datatype = abi.DATATYPES[dtype_name(tensor.dtype)]
    return abi.Buffer(abi.WholeBuffer(tensor.data_ptr(), tensor.numel(), datatype))


def _bytes(tensor: torch.Tensor) -> abi.Buffer:
    return abi.Buffer(abi.WholeBuffer(tensor.data_ptr(), tensor.nbytes, _BYTE))


def _array(numbers: Sequence[int]) -> Any:
    return (ctypes.c_uint64 * len(numbers))(*numbers)


def _list(tensors: Tensors, nbytes: int | None = None) -> abi.Buffer:
    """Separate tensors are displacements from the address 0."""
    counts = [tensor.nbytes if nbytes is None else nbytes for tensor in tensors]
    addresses = [tensor.data_ptr() for tensor in tensors]
    return abi.Buffer(info_v=abi.SplitBuffer(None, _array(counts), _array(addresses), _BYTE))


def _rows(tensor: torch.Tensor, splits: Sequence[int], size: int) -> abi.Buffer:
    row = tensor.numel() // len(tensor) if len(tensor) else 1
    counts = [rows * row for rows in splits or [len(tensor) // size] * size]
    starts = list(itertools.accumulate(counts[:-1], initial=0))
    datatype = abi.DATATYPES[dtype_name(tensor.dtype)]
    split = abi.SplitBuffer(tensor.data_ptr(), _array(counts), _array(starts), datatype)
    return abi.Buffer(info_v=split)


def _request(kind: Collective, call: CallSpec, flags: int = 0, **fields: Any) -> Request:
    if call.reduce_op is not None:
        fields["op"] = abi.REDUCE_OPS[reduce_op_of(call)]
    fields.setdefault("root", call.root or 0)
    return Request(abi.CollectiveArgs(coll_type=kind, flags=flags, **fields))


def _all_reduce(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    src, dst = _elements(targets[0]), _elements(targets[0])
    src.info.buffer = None
    return _request(Collective.ALLREDUCE, call, Flag.IN_PLACE, src=src, dst=dst)


def _reduce(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    both = _elements(targets[0])
    return _request(Collective.REDUCE, call, Flag.IN_PLACE, src=both, dst=both)


def _reduce_scatter(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    flat = torch.cat([share.detach().reshape(-1) for share in sources])
    return _reduce_scatter_base(call, [flat], targets)._replace(scratch=flat)


def _reduce_scatter_base(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    src, dst = _elements(sources[0]), _elements(targets[0])
    return _request(Collective.REDUCE_SCATTER, call, src=src, dst=dst)


def _broadcast(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    return _request(Collective.BCAST, call, src=_elements(targets[0]))


def _all_gather(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    src, dst = _bytes(sources[0]), _list(targets, sources[0].nbytes)
    return _request(Collective.ALLGATHERV, call, Flag.COUNTS_OF_64_BITS, src=src, dst=dst)


def _all_gather_base(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    src, dst = _elements(sources[0]), _elements(targets[0])
    return _request(Collective.ALLGATHER, call, src=src, dst=dst)


def _gather(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    src, dst = _bytes(sources[0]), _list(targets)
    return _request(Collective.GATHERV, call, Flag.COUNTS_OF_64_BITS, src=src, dst=dst)


def _scatter(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    src, dst = _list(sources, targets[0].nbytes), _bytes(targets[0])
    return _request(Collective.SCATTERV, call, Flag.COUNTS_OF_64_BITS, src=src, dst=dst)


def _all_to_all(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    src, dst = _list(sources), _list(targets)
    return _request(Collective.ALLTOALLV, call, Flag.COUNTS_OF_64_BITS, src=src, dst=dst)


def _all_to_all_base(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    if not (call.input_splits or call.output_splits):
        return _request(Collective.ALLTOALL, call, src=_bytes(sources[0]), dst=_bytes(targets[0]))
    src = _rows(sources[0], call.input_splits, call.size)
    dst = _rows(targets[0], call.output_splits, call.size)
    flags = Flag.COUNTS_OF_64_BITS | Flag.CONTIGUOUS
    return _request(Collective.ALLTOALLV, call, flags, src=src, dst=dst)


def _barrier(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    return _request(Collective.BARRIER, call)


def _message(call: CallSpec, sources: Tensors, targets: Tensors) -> Request:
    """A message is a broadcast within an active set of two."""
    ends = call.position, call.peer or 0
    sender, receiver = ends if sources else ends[::-1]
    return _request(
        Collective.BCAST,
        call,
        mask=abi.ARGS_TAG | abi.ARGS_ACTIVE_SET,
        src=_elements((sources or targets)[0]),
        root=sender,
        tag=call.tag,
        active_set=abi.ActiveSet(sender, receiver - sender, 2),
    )


_BY_OPERATOR: dict[str, Callable[[CallSpec, Tensors, Tensors], Request]] = {
    "allreduce_": _all_reduce,
    "reduce_": _reduce,
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": _reduce_scatter_base,
    "broadcast_": _broadcast,
    "allgather_": _all_gather,
    "_allgather_base_": _all_gather_base,
    "gather_": _gather,
    "scatter_": _scatter,
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all_base,
    "barrier": _barrier,
    "send": _message,
    "recv_": _message,
}


def request_for(call: CallSpec, sources: Tensors, targets: Tensors, timeout: float) -> Request:
    """The call must have passed torch's checks."""
    request = _BY_OPERATOR[call.name](call, sources, targets)
    request.args.mask |= abi.ARGS_FLAGS
    request.args.flags |= Flag.TIMEOUT
    request.args.timeout = timeout
    return request
