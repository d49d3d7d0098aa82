"""The seam for collectives: kernels that hand each call to the emulated backend for its device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from emulator.c10d import torch_groups
from emulator.c10d.dispatch import Kernel, KernelSlot, replace_kernels
from emulator.c10d.operators import read_call
from emulator.c10d.process_groups.base import BackendStandIn
from emulator.c10d.python_backends import backends_of
from emulator.c10d.tensors.keys import KeyFinder
from emulator.c10d.tensors.spans import tensors_in
from emulator.c10d.training.context import Training
from emulator.c10d.works.stand_in import StandInWork
from emulator.c10d.works.work import BaseWork
from emulator.client.blocking import Blocking, as_generator
from emulator.client.faults.injector import TIME_TO_GET_GOING, DeferredCall, needs_values
from emulator.client.handles import WhenOver
from emulator.client.invocation import Invocation
from emulator.cuda.devices import Gpus
from emulator.cuda.placement import device_of
from emulator.model.calls import OPERATORS
from emulator.model.operations import OpKind
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import own_rank
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank
from emulator.runtime.thread_order import Ordering


def _kernel(slot: KernelSlot) -> Kernel:
    def kernel(keys: Any, *args: Any) -> object:
        group = dist.ProcessGroup.unbox(args[slot.group_position])
        if not (backends := backends_of(group)):
            return slot.original(keys, *args)
        rank = own_rank("a collective")
        if slot.key == "CUDA":
            rank.refuse("a collective on a real GPU's tensors")
        if slot.name not in OPERATORS:
            rank.refuse(f"the operator c10d::{slot.name}")
        job = rank.job
        with rank.processor_time.paused():
            call = read_call(slot.name, args, group, capture_site(), job.gpus > 0)
            call.training = rank.part(Training).context_of(call)
            gpu = _gpu_of(args) if job.gpus else None
            backend = _backend_for(rank, backends, call, gpu)
            if gpu is not None:
                rank.part(Gpus).claim(gpu)
            if rank.has_had_threads and not call.spec.is_message and group.size() > 1:
                kind = call.site.api or call.spec.kind.value
                rank.thread.part(Ordering).note_a_collective(backend.group, kind, call.site)
            if job.rank_hash_seeds:
                rank.part(KeyFinder).report(call)
            if (faults := rank.faults) is None:
                work = _issue(backend, group, call, gpu)
            else:
                due = rank.run(faults.count_call(call, *torch_groups.members_and_name(group)))
                if gpu is not None and needs_values(due):
                    rank.part(Gpus).current_stream(gpu).wait_for_values()
                work = rank.run(faults.issue(call, _EmulatedIssuer(backend, group, gpu), due))
            rank.in_hand = work
        return slot.pack(args, work)

    return kernel


def _gpu_of(args: Sequence[Any]) -> int | None:
    return next((gpu for gpu in map(device_of, tensors_in(args)) if gpu is not None), None)


def _backend_for(
    rank: Rank, backends: dict[str, BackendStandIn], call: Invocation, gpu: int | None
) -> BackendStandIn:
    device_type = "cpu" if gpu is None else "cuda"
    if device_type not in backends:
        if call.spec.kind is not OpKind.BARRIER:
            raise RuntimeError(f"No backend type associated with device type {device_type}")
        (device_type,) = backends
    if backends[device_type].owner is not rank:
        rank.refuse("a collective on another rank's group, kept in a global that threads share")
    return backends[device_type]


def _issue(
    backend: BackendStandIn, group: dist.ProcessGroup, call: Invocation, gpu: int | None
) -> BaseWork | None:
    if gpu is not None:
        backend.owner.part(Gpus).check(gpu)
    with torch._C.DisableTorchFunction():
        if torch.autograd._profiler_enabled():
            backend.describe_to_the_profiler(call, group)
        return backend.issue(call, gpu)


class _EmulatedIssuer:
    """How the fault injector reaches an emulated backend."""

    def __init__(self, backend: BackendStandIn, group: dist.ProcessGroup, gpu: int | None) -> None:
        self._backend, self._group, self._gpu = backend, group, gpu
        self.group_key = id(group)

    @as_generator
    def issue(self, call: Invocation) -> BaseWork | None:
        return _issue(self._backend, self._group, call, self._gpu)

    @as_generator
    def wait(self, work: dist.Work) -> None:
        work.wait()

    def let_it_start(self) -> Blocking[None]:
        return self._backend.owner.pause(TIME_TO_GET_GOING)

    def when_over(self, work: BaseWork | None, action: WhenOver) -> Blocking[None]:
        if work is None:
            yield from action(True)
        else:
            work.handle.when_over(action)

    def stand_in_for(self, call: Invocation, deferred: DeferredCall) -> StandInWork:
        return StandInWork(call, deferred)


def install(patches: Patches) -> None:
    replace_kernels(patches, _kernel)
