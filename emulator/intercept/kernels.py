"""The seam for collectives: the emulated kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from emulator.backends import gloo
from emulator.intercept import gloo_reductions, gloo_transfers
from emulator.intercept.dispatch import Kernel, Slot, replace_kernels
from emulator.intercept.flights import GroupState
from emulator.intercept.groups import backend_of
from emulator.intercept.invocations import LAYOUTS, MONITORED_BARRIER, Invocation
from emulator.intercept.operation_faults import OperationFaults
from emulator.intercept.patches import Patches
from emulator.intercept.plans import Plan
from emulator.intercept.posting import monitored_barrier, post
from emulator.intercept.rank import Rank, own_rank
from emulator.intercept.sites import capture_site
from emulator.intercept.work import Work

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


class _Issuer(NamedTuple):
    rank: Rank
    group: GroupState
    place: int

    def issue(self, call: Invocation) -> Work | None:
        rest = call.args[: self.place] + call.args[self.place + 1 :]
        if call.name == MONITORED_BARRIER:
            monitored_barrier(self.rank, self.group, call.site, *rest[2:])
            return None
        with torch._C.DisableTorchFunction():
            plan = PLANNERS[call.name](self.group.seat, *rest)
            return post(self.rank, self.group, plan, call.site, call.is_forged)

    def get_under_way(self) -> None:
        self.rank.sleep(gloo.LATENCY // 2)

    def when_over(self, work: dist.Work | None, action: Callable[[bool], None]) -> None:
        work.when_over(action) if isinstance(work, Work) else action(True)


def _kernel(slot: Slot) -> Kernel:
    def kernel(keys: Any, *args: Any) -> object:
        group = dist.ProcessGroup.unbox(args[slot.place])
        if (backend := backend_of(group)) is None:
            return slot.original(keys, *args)
        rank = own_rank("a collective")
        if backend.owner is not rank:
            rank.refuse("a collective on another rank's group, kept in a global that threads share")
        if slot.key == "CUDA":
            rank.refuse("a collective on a real GPU's tensors")
        if slot.name not in LAYOUTS:
            rank.refuse(f"the operator c10d::{slot.name}")
        call = Invocation(slot.name, args, group, capture_site())
        issuer = _Issuer(rank, backend.group, slot.place)
        if not rank.job.faults:
            return slot.pack(args, issuer.issue(call))
        rank.in_hand = rank.part(OperationFaults).carry_out(call, issuer)
        return slot.pack(args, rank.in_hand)

    return kernel


def install(patches: Patches) -> None:
    replace_kernels(patches, _kernel)
