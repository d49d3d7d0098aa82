"""What NCCL's backends do round each call: checks, timing, hooks and the Flight Recorder."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from emulator.backends.call_policy import StreamCallPolicy
from emulator.backends.nccl import rules, variables
from emulator.backends.nccl.entry_forms import forms_of
from emulator.c10d import param_comms
from emulator.c10d.flight_recorder import NcclRecorder
from emulator.c10d.process_groups.base import NextGroup
from emulator.c10d.process_groups.generic import StreamBackend
from emulator.c10d.timeouts import nanoseconds
from emulator.c10d.works.completion_hook import CompletionHook, WorkInfo
from emulator.c10d.works.nccl_work import LegacyNcclWork, stacked_output
from emulator.c10d.works.stream_work import StreamWork
from emulator.client.invocation import Invocation
from emulator.client.recorder import GroupRecorder
from emulator.client.stream_ops import StreamHandle
from emulator.cuda import marks
from emulator.cuda.devices import Gpus
from emulator.cuda.kernels.deferring import as_a_kernel
from emulator.cuda.streams import Stream
from emulator.model.units import MICROSECOND
from emulator.runtime.rank import Rank


class _NcclGroupCalls:
    """How deep a thread is within `ncclGroupStart`, which holds for all its communicators."""

    def __init__(self, rank: Rank) -> None:
        self.depth = 0


class NcclCalls(StreamBackend):
    """`ProcessGroupNCCL` adds the ways to make and end a group."""

    work_class: ClassVar[type[StreamWork]] = LegacyNcclWork
    # What a profile calls these operators. The others are named after the operator.
    profiled_names: ClassVar[dict[str, str]] = {
        "allgather_": "all_gather",
        "alltoall_": "all_to_all",
        "alltoall_base_": "all_to_allv",
    }
    supports_time_estimate = _supports_time_estimate = True

    def __init__(
        self,
        policy: StreamCallPolicy,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        uid: int,
    ) -> None:
        super().__init__(policy, store, rank, size, timeout, uid)
        self._checks_for_nan = variables.flag(os.environ, "TORCH_NCCL_NAN_CHECK")
        self._hook: CompletionHook | None = None
        self.group.is_timed = rules.times_collectives(os.environ)
        if (recorder := self.owner.part(NcclRecorder)).options.size > 0:
            names = self.group.spec.name, self.owner.part(NextGroup).description
            self.group.recorder = GroupRecorder(recorder.record_ids, uid, names, forms_of)

    def issue(self, call: Invocation, gpu: int | None) -> StreamWork:
        if self.owner.thread.part(_NcclGroupCalls).depth:
            self.refuse("a call between _group_start and _group_end; _coalescing_manager works")
        work = super().issue(call, gpu)
        if not call.spec.is_async and not self.owner.job.faults:
            work.wait()  # a blocking call is on the caller's stream, even if nobody waits for it
            if call.site.api is not None and work.handle.is_posted:
                work.release_tensors()  # torch's Python drops the Work, which must not keep them
        return work

    def _result_of(self, handle: StreamHandle) -> list[Any]:
        result = super()._result_of(handle)
        is_a_list = handle.op_type == "ALLGATHER" and handle.is_async and handle.is_posted
        if is_a_list and len({share.shape for share in result}) == 1:
            gpu = handle.gpu if self._is_on_a_gpu else None
            return [stacked_output(self.owner.part(Gpus), handle, gpu)]
        return result

    def _work_of(self, handle: StreamHandle) -> StreamWork:
        if self._hook and handle.is_posted and not self.group.settings.watchdog.blocking_wait:
            self._hook.watch(handle)  # only the watchdog hands a Work to the hook
        return super()._work_of(handle)

    def describe_to_the_profiler(self, call: Invocation, group: dist.ProcessGroup) -> None:
        name = self.profiled_names.get(call.spec.name, call.spec.name.rstrip("_"))
        param_comms.record_call(self.owner, self.group, group, call.spec, name)

    def _before_a_wait(self) -> None:
        if torch.autograd._profiler_enabled():
            param_comms.record_wait(self.owner, self.group)

    def _before_a_launch(self, call: Invocation, stream: Stream) -> None:
        if self._checks_for_nan and call.tensors is not None:
            inputs = call.spec.inputs_among(call.tensors)
            stream.launch(
                0, call.site, functools.partial(self._check_for_nan, call, inputs, stream)
            )

    def _check_for_nan(
        self, call: Invocation, inputs: Sequence[torch.Tensor], stream: Stream
    ) -> None:
        with as_a_kernel():
            real = [it for it in inputs if it.is_floating_point() and marks.is_real(it)]
            has_nan = any(it.isnan().any() for it in real)
        if has_nan:
            why = "TORCH_NCCL_NAN_CHECK found NaN in its input"
            self.owner.part(Gpus).fail_an_assert(
                stream.device_index, call.spec.kind.value, call.site, why
            )

    # The rest is torch's interface.

    def _set_enable_nan_check(self, enable_nan_check: bool) -> None:
        self._checks_for_nan = enable_nan_check

    def _get_sequence_number_for_group(self) -> int:
        return self.group.launched_collectives

    def _group_start(self) -> None:
        """torch uses this only to keep the aborts of several groups from waiting for each other."""
        self.owner.thread.part(_NcclGroupCalls).depth += 1

    def _group_end(self) -> None:
        calls = self.owner.thread.part(_NcclGroupCalls)
        calls.depth = max(0, calls.depth - 1)

    def _add_ephemeral_timeout(self, timeout: timedelta | float) -> None:
        self.group.extend_timeout(nanoseconds(timeout))

    def _verify_work_timeout(self, work: StreamWork, timeout: timedelta | float) -> bool:
        return work.handle.ops[0].timeout == nanoseconds(timeout)

    def _enable_collectives_timing(self) -> None:
        self.group.is_timed = True

    def _register_on_completion_hook(self, hook: Callable[[WorkInfo], object]) -> None:
        if self._hook is not None:
            raise dist.DistBackendError("ProcessGroupNCCL OnCompletion hook already registered")
        if not self.group.is_timed:
            raise ValueError(
                "ProcessGroupNCCL OnCompletion hook requires recording start and end events which "
                "require setting TORCH_NCCL_ENABLE_TIMING environment variable."
            )
        self._hook = CompletionHook(self.group, hook)

    def _has_hooks(self) -> bool:
        return self._hook is not None

    def _wait_for_pending_works(self) -> None:
        if not self.group.settings.watchdog.blocking_wait:  # otherwise torch keeps no list of them
            self.owner.run(self.group.drain())
            self._note_that_all_has_ended()
            self.owner.deliver()

    def _start_time_estimate(self) -> None:
        self.group.start_estimate()

    def _end_time_estimate(self) -> float:
        self._originals.clear()
        return self.owner.run(self.group.end_estimate()) / MICROSECOND
