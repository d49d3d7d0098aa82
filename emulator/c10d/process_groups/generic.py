"""Stand-ins that serve any backend from its policy alone.

A backend needs a class of its own only where torch has one, with further methods and options.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from emulator.backends.call_policy import CallPolicy, StreamCallPolicy
from emulator.backends.registry import traits_of
from emulator.c10d.process_groups.base import BackendStandIn
from emulator.c10d.profiler import record_events
from emulator.c10d.tensors.watcher import HostWatcher, StreamWatcher, copy_to_host
from emulator.c10d.works.stream_work import StreamWork
from emulator.c10d.works.work import Work
from emulator.client.cpu_groups import CpuGroup
from emulator.client.invocation import Invocation
from emulator.client.stream_groups import StreamGroup
from emulator.client.stream_ops import StreamHandle
from emulator.cuda.devices import Gpus
from emulator.cuda.streams import QUEUE_DEPTH, Stream, wait_for_values
from emulator.model.calls import CallSpec
from emulator.runtime.patches import Patches

# What `dist.Backend.register_backend` changes.
_TORCHS_TABLES = (
    "_plugins",
    "backend_capability",
    "backend_list",
    "backend_type_map",
    "default_device_backend_map",
)


class CpuBackend(BackendStandIn):
    """A backend like Gloo, which connects when it is made."""

    group: CpuGroup

    def __init__(
        self,
        policy: CallPolicy,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        worker_threads: int | None = None,
    ) -> None:
        super().__init__(store)
        self.options = types.SimpleNamespace(backend=policy.name, _timeout=timeout, _threads=2)
        options = self._group_options(rank, size, timeout)._replace(worker_threads=worker_threads)
        self._join(CpuGroup(self.owner, policy, options), options)

    def issue(self, call: Invocation, gpu: int | None) -> Work | None:
        if gpu is not None and (gpus := self.owner.part(Gpus)).has_queues:
            self.group.policy.plan(call.spec)  # a call that is rejected copies nothing
            copy_to_host(gpus, call, gpu)
        handle = self.owner.run(self.group.issue(call, gpu, HostWatcher(self.owner)))
        if handle is None:
            return None
        record_events(self.group.policy, handle)
        work = Work(self.owner, handle, self._get_sequence_number_for_group())
        work.hand_to_the_caller()
        return work


class StreamBackend(BackendStandIn):
    """A backend like NCCL, which connects on first use and queues each call behind its stream."""

    work_class: ClassVar[type[StreamWork]] = StreamWork
    group: StreamGroup

    def __init__(
        self,
        policy: StreamCallPolicy,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        uid: int = 0,
    ) -> None:
        super().__init__(store)
        job, traits = self.owner.job, policy.traits
        self.options = types.SimpleNamespace(backend=policy.name, _timeout=timeout)
        self.supports_coalescing = policy.supports_coalescing
        # A script that was written for the CPU may be tried on a backend that needs GPUs.
        self.takes_cpu = traits.needs_gpus and traits_of(job.backend) is traits and job.is_script
        self._is_on_a_gpu = True  # the tensors of the latest call
        self._originals: dict[int, torch.Tensor] = {}  # of the calls that are not posted yet
        options = self._group_options(rank, size, timeout, uid)
        self._join(StreamGroup(self.owner, policy, options, self.owner.part(Gpus)), options)

    def issue(self, call: Invocation, gpu: int | None) -> StreamWork:
        self._is_on_a_gpu = gpu is not None
        if gpu is None and self.takes_cpu and call.spec.share:
            gpu = self.group.usual_gpu()
            call = dataclasses.replace(call, spec=_on_gpu(call.spec, gpu))
        gpus = self.owner.part(Gpus)
        if is_among_kernels := self._is_on_a_gpu and gpus.has_queues:
            gpus.queue_operators()
            gpus.current_stream(gpu).prepare_launch()
            if not call.spec.is_message:
                self._wait_for_room(call.spec, gpu)
        watcher = StreamWatcher(self.owner, call, is_among_kernels)
        if is_among_kernels:
            self._before_a_launch(watcher.call, gpus.current_stream(gpu))
        handle = self.owner.run(self.group.issue(watcher.call, gpu, watcher))
        self._originals |= watcher.originals
        record_events(self.group.policy, handle)
        return self._work_of(handle)

    def _wait_for_room(self, call: CallSpec, gpu: int | None) -> None:
        """Collectives that nobody waits for fill the backend's stream, as kernels do any other."""
        if (stream := self.group.stream_in_use(call, gpu)) is not None:
            while stream.queue.kernels_in_backlog >= QUEUE_DEPTH:
                wait_for_values(stream.queue.obstacle)

    def _result_of(self, handle: StreamHandle) -> list[Any]:
        """Returns what the call's Work and its future hold."""
        assert handle.bound is not None
        return [self._originals.get(id(tensor), tensor) for tensor in handle.bound.result]

    def _work_of(self, handle: StreamHandle) -> StreamWork:
        assert handle.bound is not None
        handle.bound = handle.bound._replace(result=self._result_of(handle))
        work = self.work_class(self.owner, handle, self._is_on_a_gpu, self._before_a_wait)
        if handle.is_posted:
            self._originals.clear()
            work.hand_to_the_caller()
        else:
            handle.bound = None  # which would keep the memory
        return work

    def _before_a_launch(self, call: Invocation, stream: Stream) -> None:
        """Only NCCL does anything here."""

    def shutdown(self) -> None:
        super().shutdown()
        if self.group.stream_policy.supports_abort:  # it has waited for its operations
            self._note_that_all_has_ended()

    def _note_that_all_has_ended(self) -> None:
        for stream in self.group.own_streams():
            self.owner.part(Gpus).host.learn(stream.mark())

    def _before_a_wait(self) -> None:
        """Only NCCL does anything here."""

    def _start_coalescing(self) -> None:
        if not self.supports_coalescing:
            super()._start_coalescing()
        self.group.start_batch()

    def _end_coalescing(self) -> StreamWork | None:
        if not self.supports_coalescing:
            super()._end_coalescing()
        handle = self.owner.run(self.group.end_batch())
        self.owner.in_hand = work = None if handle is None else self._work_of(handle)
        return work


@functools.lru_cache(maxsize=1024)
def _on_gpu(call: CallSpec, gpu: int) -> CallSpec:
    sources = tuple(tensor._replace(gpu=gpu) for tensor in call.sources)
    targets = tuple(tensor._replace(gpu=gpu) for tensor in call.targets)
    return dataclasses.replace(call, sources=sources, targets=targets)


def register_with_torch(patches: Patches, policy: CallPolicy) -> None:
    """Makes a backend that torch has no class for known to it, as a third party's would be."""
    name, traits = policy.name, policy.traits
    for table in _TORCHS_TABLES:
        patches.set(dist.Backend, table, copy.copy(getattr(dist.Backend, table)))
    patches.set(dist.Backend, name.upper(), name)
    create: Callable[..., BackendStandIn] = functools.partial(CpuBackend, policy)
    if isinstance(policy, StreamCallPolicy):
        create = functools.partial(StreamBackend, policy)
    devices = ["cuda"] if traits.needs_gpus else ["cpu", "cuda"]
    dist.Backend.register_backend(name, create, devices=devices)
