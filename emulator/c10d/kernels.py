"""The seam for collectives: kernels that hand each call to the emulated backend for its device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from emulator.backends.gloo import rules as gloo
from emulator.c10d.backends import Backend, backends_of
from emulator.c10d.dispatch import Kernel, Slot, replace_kernels
from emulator.c10d.faults.operations import OperationFaults
from emulator.c10d.invocations import LAYOUTS, Invocation, tensors_in
from emulator.c10d.streamed.backlog import Backlog
from emulator.c10d.tensor_keys import KeyFinder
from emulator.c10d.work import Work
from emulator.cuda.tensors.placement import device_of
from emulator.model.operations import Kind
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank, own_rank


class _Issuer(NamedTuple):
    backend: Backend
    gpu: int | None

    def issue(self, call: Invocation) -> Work | None:
        with torch._C.DisableTorchFunction():
            return self.backend.issue(call, self.gpu)

    def get_under_way(self) -> None:
        self.backend.owner.sleep(gloo.LATENCY // 2)

    def when_over(self, work: dist.Work | None, action: Callable[[bool], None]) -> None:
        work.when_over(action) if isinstance(work, Work) else action(True)


def _choose(rank: Rank, backends: dict[str, Backend], call: Invocation) -> _Issuer:
    gpu = None
    if rank.job.gpus:
        gpu = next((it for it in map(device_of, tensors_in(call.args)) if it is not None), None)
    device_type = "cpu" if gpu is None else "cuda"
    if call.kind is Kind.BARRIER and device_type not in backends:
        (device_type,) = backends
    if device_type not in backends:
        raise RuntimeError(f"No backend type associated with device type {device_type}")
    if backends[device_type].owner is not rank:
        rank.refuse("a collective on another rank's group, kept in a global that threads share")
    if gpu is not None:
        backlog = rank.part(Backlog)
        # torch's own callers go on to read memory in ways that do not show.
        backlog.catch_up() if call.site.via else backlog.before_using(call.inputs)
    return _Issuer(backends[device_type], gpu)


def _kernel(slot: Slot) -> Kernel:
    def kernel(keys: Any, *args: Any) -> object:
        group = dist.ProcessGroup.unbox(args[slot.place])
        if not (backends := backends_of(group)):
            return slot.original(keys, *args)
        rank = own_rank("a collective")
        if slot.key == "CUDA":
            rank.refuse("a collective on a real GPU's tensors")
        if slot.name not in LAYOUTS:
            rank.refuse(f"the operator c10d::{slot.name}")
        with rank.processor_time.paused():
            call = Invocation(slot.name, args, group, capture_site())
            issuer = _choose(rank, backends, call)
            if rank.job.rank_hash_seeds:
                rank.part(KeyFinder).tell_of(call)
            faults = rank.part(OperationFaults) if rank.job.counts_calls else None
            rank.in_hand = faults.carry_out(call, issuer) if faults else issuer.issue(call)
        return slot.pack(args, rank.in_hand)

    return kernel


def install(patches: Patches) -> None:
    replace_kernels(patches, _kernel)
