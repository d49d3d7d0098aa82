"""A blocking all-reduce of a small, ordinary tensor, with no dispatcher, plan or Work.

It is by far the most frequent call, and those are two thirds of what it costs a rank.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from emulator.c10d.backends import backend_of
from emulator.c10d.gloo.checks import bad_reduction
from emulator.c10d.gloo.reductions import OP_NAMES
from emulator.c10d.pending_ops import GroupState, PendingOp
from emulator.c10d.plans import dense_signature
from emulator.c10d.races import Races
from emulator.comm.protocol import Completion, Post
from emulator.model.borrowed_buffers import BLOCK
from emulator.model.operations import Kind, Signature
from emulator.runtime import memory
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank, driving

_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active
_is_profiled = torch.autograd._profiler_enabled


class _InPlace(PendingOp):
    """One that nobody holds, so that nothing is hung on its landing."""

    kind = Kind.ALL_REDUCE

    def __init__(self, rank: Rank, group: GroupState, tensor: torch.Tensor) -> None:
        self._rank, self.group, self._tensor = rank, group, tensor
        self.seq = group.collectives = group.collectives + 1
        self.op = rank.new_op(self)

    def land(self, completion: Completion) -> None:
        if completion.error is None:
            memory.write_raw(self._tensor, completion.payload[0])
            if not self.group.abandoned:
                self.done = True
                return
        self.before_landing, self.after_landing = [], []
        super().land(completion)


@functools.lru_cache(maxsize=1024)
def _signature(dtype: torch.dtype, shape: torch.Size, number: int) -> Signature | None:
    """None where there is more to it than sending the bytes, and writing those that come."""
    op = OP_NAMES[number]
    signature = dense_signature(Kind.ALL_REDUCE, dtype, shape, (), reduce_op=op)
    is_special = op == "AVG" or dtype.is_complex or bad_reduction(dtype, op, Kind.ALL_REDUCE)
    return signature if 0 < signature.nbytes < BLOCK and not is_special else None


def _if_nobody_would_notice(rank: Rank, tensor: torch.Tensor, options: Any) -> Signature | None:
    if (
        type(tensor) is torch.Tensor
        and not (options.asyncOp or tensor.requires_grad or rank.marks or rank.part(Races).watches)
        and not (_dispatch_modes() or _is_transformed() or _is_profiled())
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
    ):
        return _signature(tensor.dtype, tensor.shape, options.reduceOp.op.value)
    return None


def _allreduce(real: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    rank, backend = driving(), backend_of(group)
    if backend is None or backend.owner is not rank or not backend.allows_the_shortcut:
        return real(group, *args, **kwargs)
    # That function passes one tensor and its options, and takes None for a Work that is over.
    site = capture_site()
    if site.api != "all_reduce":
        return real(group, *args, **kwargs)
    (tensor,), options = args
    if (signature := _if_nobody_would_notice(rank, tensor, options)) is None:
        return real(group, *args)
    state, payload = backend.group, (memory.read_raw(tensor),)
    flight = _InPlace(rank, state, tensor)
    rank.tell(Post(flight.op, state.id, flight.seq, signature, site, state.timeout, payload))
    flight.wait(site)
    flight.raise_if_failed()
    return None


def install(patches: Patches) -> None:
    patches.wrap(dist.ProcessGroup, "allreduce", _allreduce)
