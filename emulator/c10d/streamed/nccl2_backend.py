"""`ProcessGroupNCCL2`, which is bound to one GPU, and its variant `ProcessGroupNCCLLazy`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from emulator.backends import versions
from emulator.backends.nccl import nccl2
from emulator.backends.nccl import rules as nccl
from emulator.c10d.backends import Creation
from emulator.c10d.invocations import Invocation
from emulator.c10d.streamed import nccl_checks
from emulator.c10d.streamed.backend import WHOLE_GROUP
from emulator.c10d.streamed.nccl_backend import ProcessGroupNCCL
from emulator.c10d.streamed.pending_ops import StreamWork
from emulator.cuda.devices import Gpus
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.units import MILLISECOND
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank import Rank

_c10d: Any = torch._C._distributed_c10d


class ProcessGroupNCCL2(ProcessGroupNCCL):
    """Connects when it is made with a device, and otherwise in its first call."""

    real = getattr(_c10d, "ProcessGroupNCCL2", None)

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        options: Any = None,
        device_id: torch.device | None = None,
    ) -> None:
        super().__init__(store, rank, size, options)
        if getattr(self.options, "enable_reconfigure", False):
            self.owner.refuse("a group with enable_reconfigure")
        self.bound_device_id = device_id
        self._gave_up_at: int | None = None  # when a wait() timed out
        if device_id is not None and not self._is_lazy():
            self.eager_connect_single_device(device_id)

    def name(self) -> str:
        return versions.NCCL2

    def _read_the_watch(self, owner: Rank, position: int) -> nccl.WatchdogSettings:
        return nccl2.read_watch(nccl2.log_prefix(owner.part(Creation).name, position), os.environ)

    def _is_lazy(self) -> bool:
        return bool(getattr(self.options, "lazy_init", False))

    @property
    def supports_splitting(self) -> bool:  # type: ignore[override]
        return self._is_initialized() or not self._is_lazy()

    def issue(self, call: Invocation, gpu: int | None) -> StreamWork:
        if call.name == "allgather_coalesced_":
            self.owner.refuse("all_gather_coalesced on nccl2")
        if call.kind in POINT_TO_POINT:
            nccl_checks.check_contiguous(call.share)
        if call.kind is Kind.BARRIER and self.bound_device_id is not None:
            call = call.but(device_ids=[])
        return super().issue(call, gpu)

    def timeout_of(self, call: Invocation) -> int:
        own: int = call.get("timeout", -1)
        return self.group.timeout if own < 0 else own * MILLISECOND

    def connecting_timeout(self) -> int:
        return self.group.timeout

    def _check_the_communicator(self, gpu: int | None) -> None:
        if self._is_aborted:
            raise RuntimeError(nccl2.GROUP_ABORTED)
        if self._has_timed_out():
            self._wait_to_be_aborted()
            raise RuntimeError(nccl2.GROUP_TIMED_OUT)
        if gpu is None:
            return
        if self.bound_device_id is None:
            self.bound_device_id = torch.device("cuda", gpu)
        elif gpu != self.bound_device_id.index:
            raise RuntimeError(nccl2.wrong_device(self.bound_device_id.index, gpu))

    def _private_peer(self, call: Invocation) -> int | None:
        return None

    def _connect_for(self, call: Invocation, gpu: int | None) -> None:
        if self._private_peer(call) is None:
            self.connect([WHOLE_GROUP], gpu, call.site)
        super()._connect_for(call, gpu)

    def eager_connect_single_device(self, device: torch.device) -> None:
        self._check_the_communicator(device.index)
        self.connect([WHOLE_GROUP], device.index, capture_site())

    def perform_nocolor_split(self, device: torch.device) -> None:
        self.eager_connect_single_device(device)
        super().perform_nocolor_split(device)

    def device_to_split_on(self) -> torch.device:
        return self.bound_device_id or torch.device("cuda", self.owner.part(Gpus).current_device)

    def split(
        self, store: dist.Store, ranks: Sequence[int], options: Any
    ) -> ProcessGroupNCCL | None:
        self.perform_nocolor_split(self.device_to_split_on())
        return self.child_of_the_split(store, ranks, options) if self.rank() in ranks else None

    def _childs_type(self) -> type[ProcessGroupNCCL]:
        return ProcessGroupNCCL2  # also of the lazy variant, which splits only its main part

    def _has_timed_out(self) -> bool:
        return self.group.has_timed_out or self._gave_up_at is not None

    def after_a_failed_wait(self) -> None:
        """Unlike the first backend, this one leaves the group to its watchdog."""
        if not (self._is_aborted or self._has_timed_out()):
            self._gave_up_at = self.owner.now

    def _wait_to_be_aborted(self) -> None:
        """The caller joins the watchdog's thread, which ends the process after its pause."""
        if pause := self._watch.time_to_abort:
            self.owner.sleep(pause)

    def abort(self) -> None:
        gave_up_at = self._gave_up_at
        is_seen = gave_up_at is not None and self.owner.now >= self._watch.next_look(gave_up_at)
        if (self.group.has_timed_out or is_seen) and not self._is_aborted:
            self._wait_to_be_aborted()
        super().abort()

    def shutdown(self) -> None:
        self.abort() if self._has_timed_out() else super().shutdown()

    def get_error(self) -> Any:
        if self._is_aborted:
            return _c10d.ErrorType.COMM_ERROR
        return _c10d.ErrorType.TIMEOUT if self._has_timed_out() else _c10d.ErrorType.SUCCESS


class ProcessGroupNCCLLazy(ProcessGroupNCCL2):
    """A message outside a batch gets a communicator of its two ranks, made at first use."""

    real = getattr(_c10d, "ProcessGroupNCCLLazy", None)

    def name(self) -> str:
        return versions.LAZY

    def _private_peer(self, call: Invocation) -> int | None:
        return call.get("dst", call.get("src")) if self._batch is None else None

    def _num_active_channels(self) -> int:
        return sum(lane.pair is not None and lane.uses_the_store for lane in self.connected)
