"""The stand-ins for `ProcessGroupNCCL2`, which is bound to one GPU, and its lazy variant."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from emulator.backends.nccl import caller
from emulator.c10d.process_groups.nccl import ProcessGroupNCCL
from emulator.c10d.python_backends import PythonBackend
from emulator.c10d.works.nccl_work import NcclWork
from emulator.c10d.works.stream_work import StreamWork
from emulator.client.invocation import Invocation
from emulator.cuda.devices import Gpus

_c10d: Any = torch._C._distributed_c10d


class ProcessGroupNCCL2(ProcessGroupNCCL):
    """It connects when it is made with a device, and otherwise in its first call."""

    real = getattr(_c10d, "ProcessGroupNCCL2", None)
    policy = caller.NCCL2
    work_class = NcclWork
    profiled_names: ClassVar[dict[str, str]] = {
        **ProcessGroupNCCL.profiled_names,
        "allreduce_": "all_reduce",
    }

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
        if device_id is not None and not self._is_lazy():
            self.eager_connect_single_device(device_id)

    def _is_lazy(self) -> bool:
        return bool(getattr(self.options, "lazy_init", False))

    def issue(self, call: Invocation, gpu: int | None) -> StreamWork:
        if call.spec.name == "allgather_coalesced_":
            self.owner.refuse("all_gather_coalesced on nccl2")
        return super().issue(call, gpu)

    def device_to_split_on(self) -> torch.device:
        return self.bound_device_id or torch.device("cuda", self.owner.part(Gpus).current_device)

    def _child_class(self) -> type[ProcessGroupNCCL]:
        return ProcessGroupNCCL2  # the lazy variant too, since it splits only its main communicator

    # The rest is torch's interface.

    # It leaves these to the base class, which raises.
    _register_on_completion_hook = PythonBackend._register_on_completion_hook
    _wait_for_pending_works = PythonBackend._wait_for_pending_works

    @property
    def comm_ptr(self) -> int:
        return self._comm_ptr()

    @property
    def supports_splitting(self) -> bool:  # type: ignore[override]
        return self._is_initialized() or not self._is_lazy()

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.owner.run(self.group.check_usable(device.index))
        self.owner.run(self.group.connect_whole_group(device.index))

    def split(self, store: dist.Store, ranks: Sequence[int], opts: Any) -> ProcessGroupNCCL | None:
        self.perform_nocolor_split(self.device_to_split_on())
        return self.child_of_the_split(store, ranks, opts) if self.rank() in ranks else None

    def get_error(self) -> Any:
        return _c10d.ErrorType.COMM_ERROR if self.group.is_aborted else super().get_error()


class ProcessGroupNCCLLazy(ProcessGroupNCCL2):
    real = getattr(_c10d, "ProcessGroupNCCLLazy", None)
    policy = caller.LAZY

    def _num_active_channels(self) -> int:
        made = self.group.connections.made
        return sum(each.pair is not None and not each.is_transport for each in made)
