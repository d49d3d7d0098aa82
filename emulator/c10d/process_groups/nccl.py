"""The stand-in for `ProcessGroupNCCL`, with its ways to split and shrink a group."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist

from emulator.backends.call_policy import StreamCallPolicy
from emulator.backends.nccl import caller, rules
from emulator.c10d.process_groups import nccl_options
from emulator.c10d.process_groups.base import NextGroup, creating
from emulator.c10d.process_groups.nccl_calls import NcclCalls
from emulator.c10d.python_backends import backends_of
from emulator.cuda.devices import Gpus
from emulator.cuda.graphs import wait_for_graphs
from emulator.runtime.current_rank import own_rank
from emulator.runtime.rank import Rank

_c10d: Any = torch._C._distributed_c10d
_SHRINK_ABORT = 1


class _GroupCounter:
    def __init__(self, rank: Rank) -> None:
        self.uids = itertools.count()


class ProcessGroupNCCL(NcclCalls):
    real = getattr(_c10d, "ProcessGroupNCCL", None)
    if real is getattr(_c10d, "ProcessGroupNCCL2", None):  # torch has dropped the first class
        real = None
    policy: ClassVar[StreamCallPolicy] = caller.POLICY
    Options, NCCLConfig = nccl_options.Options, nccl_options.NCCLConfig
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    supports_coalescing = supports_splitting = supports_shrinking = True

    def __init__(
        self, store: dist.Store, rank: int, size: int, options: Any = None, timeout: Any = None
    ) -> None:
        owner = own_rank("creating a process group")
        if not owner.job.gpus or not owner.part(Gpus).count:
            raise ValueError(rules.NO_GPUS)
        if options is None or isinstance(options, timedelta | float):
            given = timeout if options is None else options
            options = nccl_options.Options()
            options._timeout = nccl_options.DEFAULT_TIMEOUT if given is None else given
        if (parent := options.split_from) is not None:  # the parent splits when this one connects
            owner.part(NextGroup).split = parent.group.id, parent.comm_split_count() + 1
        self.uid = next(owner.part(_GroupCounter).uids)
        super().__init__(self.policy, store, rank, size, options._timeout, self.uid)
        self.options = options

    def shutdown(self) -> None:
        if self.size() > 1 and self.owner.job.gpus:  # one rank's collectives are only copies
            gpus = self.owner.part(Gpus)
            wait_for_graphs(gpus, lambda group: self in backends_of(group).values())
        super().shutdown()

    def device_to_split_on(self) -> torch.device | None:
        return self.bound_device_id

    def child_of_the_split(
        self, store: dist.Store, positions: Sequence[int], options: Any
    ) -> ProcessGroupNCCL:
        """Returns this rank's group from the split that has just been made."""
        self.owner.part(NextGroup).split = self.group.id, self.group.splits
        return self._child(store, positions, options)

    def _child(self, store: dist.Store, positions: Sequence[int], options: Any) -> ProcessGroupNCCL:
        """Returns a connected group of some of the members."""
        options = copy.deepcopy(options or self.options)
        options.split_from = None
        child = self._child_class()(store, positions.index(self.rank()), len(positions), options)
        child.group.bound_gpu = self.group.bound_gpu
        self.owner.run(child.group.connect_whole_group(self.group.usual_gpu(), is_split=True))
        return child

    def _child_class(self) -> type[ProcessGroupNCCL]:
        return ProcessGroupNCCL

    # The rest is torch's interface.

    @property
    def bound_device_id(self) -> torch.device | None:
        gpu = self.group.bound_gpu
        return None if gpu is None else torch.device("cuda", gpu)

    @bound_device_id.setter
    def bound_device_id(self, device: torch.device | None) -> None:
        self.group.bound_gpu = None if device is None else device.index

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.bound_device_id = device
        if (parent := self.options.split_from) is not None:
            parent.perform_nocolor_split(device)
        self.owner.run(self.group.connect_whole_group(device.index, is_split=parent is not None))

    def perform_nocolor_split(self, device: torch.device) -> None:
        self.owner.run(self.group.split(device.index))

    def comm_split_count(self) -> int:
        return self.group.splits

    def shrink(
        self, ranks_to_exclude: Sequence[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> ProcessGroupNCCL:
        """Only the members that stay call this."""
        excluded, size = sorted(set(ranks_to_exclude)), self.size()
        if not excluded:
            raise ValueError("ranks_to_exclude cannot be empty")
        if len(excluded) >= size:
            raise ValueError(f"Cannot exclude all ranks ({len(excluded)} >= {size})")
        if invalid := [rank for rank in excluded if not 0 <= rank < size]:
            raise ValueError(f"Invalid rank {invalid[0]} for group size {size}")
        if not self._is_initialized():
            raise dist.DistBackendError("The parent communicator must exist before it is shrunk")
        self.owner.run(self.group.abort() if shrink_flags & _SHRINK_ABORT else self.group.drain())
        staying = [position for position in range(size) if position not in excluded]
        with creating(self.owner, name := f"without {excluded}", self.members_at(staying)):
            return self._child(dist.PrefixStore(f"{name}/", self.store), staying, opts_override)

    def _is_initialized(self) -> bool:
        return self.group.connections.has_whole_group

    def get_error(self) -> Any:
        return _c10d.ErrorType.TIMEOUT if self.group.has_timed_out else _c10d.ErrorType.SUCCESS

    def _comm_ptr(self) -> int:
        if self.owner.part(Gpus).current_device in self.group.connections.gpus:
            self.refuse("the address of NCCL's communicator")
        return 0

    def register_mem_pool(self, pool: object, symm: bool = False) -> None:
        """This only makes transfers faster."""

    def deregister_mem_pool(self, pool: object) -> None:
        pass

    @property
    def mem_allocator(self) -> NoReturn:
        self.refuse("NCCL's memory allocator")

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> NoReturn:
        self.refuse("NCCL's memory allocator")

    @staticmethod
    def get_build_nccl_version() -> tuple[int, int, int]:
        return rules.VERSION

    get_runtime_nccl_version = get_build_nccl_version
