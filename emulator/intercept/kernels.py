"""The seam for collectives: emulated kernels under torch's `c10d::` operators.

Every call passes through them, from Python or from C++, and torch's own ProcessGroup stays on top.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from emulator.intercept import gloo_reductions, gloo_transfers
from emulator.intercept.groups import backend_of
from emulator.intercept.patches import Patches
from emulator.intercept.plans import Plan
from emulator.intercept.posting import monitored_barrier, post
from emulator.intercept.rank import own_rank

PLANNERS: dict[str, Callable[..., Plan]] = {
    "_allgather_base_": gloo_transfers.all_gather_tensor,
    "_reduce_scatter_base_": gloo_reductions.reduce_scatter_tensor,
    "allgather_": gloo_transfers.all_gather,
    "allgather_coalesced_": gloo_transfers.all_gather_coalesced,
    "allgather_into_tensor_coalesced_": gloo_transfers.all_gather_tensors,
    "allreduce_": gloo_reductions.all_reduce,
    "allreduce_coalesced_": gloo_reductions.all_reduce_coalesced,
    "alltoall_": gloo_transfers.all_to_all,
    "alltoall_base_": gloo_transfers.all_to_all_tensor,
    "barrier": gloo_transfers.barrier,
    "broadcast_": gloo_transfers.broadcast,
    "gather_": gloo_transfers.gather,
    "gather_into_tensor_": gloo_transfers.gather_tensor,
    "recv_": gloo_transfers.recv,
    "recv_any_source_": gloo_transfers.recv_any_source,
    "reduce_": gloo_reductions.reduce,
    "reduce_scatter_": gloo_reductions.reduce_scatter,
    "reduce_scatter_tensor_coalesced_": gloo_reductions.reduce_scatter_tensors,
    "scatter_": gloo_transfers.scatter,
    "send": gloo_transfers.send,
}
MONITORED_BARRIER = "monitored_barrier_"
_GROUP_TYPE = "__torch__.torch.classes.c10d.ProcessGroup"


@functools.cache
def operators() -> dict[str, int]:
    """The installed torch's operators that take a process group, with that argument's place."""
    found = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d":
            types = [str(arg.type) for arg in _overload(name)._schema.arguments]
            if _GROUP_TYPE in types:
                found[name] = types.index(_GROUP_TYPE)
    return found


def _overload(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.c10d, packet), overload or "default")


def _kernel(name: str, place: int, key: str) -> Callable[..., object]:
    operator = _overload(name)
    original = torch.library.get_kernel(operator, key)
    returns_tensors = len(operator._schema.returns) == 2
    planner = PLANNERS.get(name)

    def kernel(keys: Any, *args: Any) -> object:
        backend = backend_of(dist.ProcessGroup.unbox(args[place]))
        if backend is None:
            return original.call_boxed(keys, *args)
        rank = own_rank("a collective")
        rest = args[:place] + args[place + 1 :]
        if backend.owner is not rank:
            rank.refuse("a collective on another rank's group, kept in a global that threads share")
        if key == "CUDA":
            rank.refuse("a collective on a real GPU's tensors")
        if name == MONITORED_BARRIER:
            monitored_barrier(rank, backend.group, *rest[2:])
            return None
        if planner is None:
            rank.refuse(f"the operator c10d::{name}")
        with torch._C.DisableTorchFunction():
            work = post(rank, backend.group, planner(backend.group.seat, *rest))
        return (args[0], work.boxed()) if returns_tensors else work.boxed()

    return kernel


@functools.cache
def _kernels() -> list[tuple[str, str, Callable[..., object]]]:
    keys = ["CPU", "SparseCPU", *(["CUDA"] if torch.backends.cuda.is_built() else [])]
    return [
        (name, key, _kernel(name, place, key))
        for name, place in operators().items()
        for key in keys
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", key)
    ]


def install(patches: Patches) -> None:
    library = torch.library.Library("c10d", "IMPL")
    patches.callback(library._destroy)
    registry: Any = library.m  # Library.impl adds only checks, and doubles the time
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for name, key, kernel in _kernels():
            registry.impl(name, key, kernel, True)  # with the key set
