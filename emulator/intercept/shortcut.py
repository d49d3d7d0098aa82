"""A blocking all-reduce of an ordinary tensor, without the trip through the dispatcher.

It is by far the most frequent call, and the trip and its Work are half of its cost.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from emulator.intercept.backends import backend_of
from emulator.intercept.gloo_backend import ProcessGroupGloo
from emulator.intercept.gloo_reductions import OP_NAMES, reduce_in_place
from emulator.intercept.patches import Patches
from emulator.intercept.posting import launch
from emulator.intercept.races import Races
from emulator.intercept.rank import driving
from emulator.intercept.sites import capture_site
from emulator.trace.operations import Kind


def _nobody_would_notice(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.requires_grad
        and tensor.is_contiguous()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch.autograd._profiler_enabled()
    )


def _all_reduce(real: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    rank, backend, site = driving(), backend_of(group), capture_site()
    # That function passes one tensor and its options, and takes None for a Work that is over.
    if rank is None or backend is None or backend.owner is not rank or site.api != "all_reduce":
        return real(group, *args, **kwargs)
    tensors, options = args
    is_plain = type(backend) is ProcessGroupGloo and not (rank.job.counts_calls or rank.job.gpus)
    if (
        options.asyncOp
        or not is_plain
        or rank.part(Races).watches
        or not _nobody_would_notice(tensors[0])
    ):
        return real(group, tensors, options)
    state, op = backend.group, OP_NAMES[options.reduceOp.op.value]
    with torch._C.DisableTorchFunction():
        transfer = reduce_in_place(state.seat, Kind.ALL_REDUCE, tensors, op, blocks=True)
    flight = launch(rank, state, transfer, site, state.timeout)
    flight.wait(site)
    flight.raise_if_failed()
    return None


def install(patches: Patches) -> None:
    patches.wrap(dist.ProcessGroup, "allreduce", _all_reduce)
