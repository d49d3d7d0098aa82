"""`ProcessGroupGloo`."""

from __future__ import annotations

import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from emulator.c10d.backends import Backend
from emulator.c10d.gloo import reductions, transfers
from emulator.c10d.invocations import MONITORED_BARRIER, Invocation, operators
from emulator.c10d.plans import Plan
from emulator.c10d.posting import monitored_barrier, post
from emulator.c10d.work import Work
from emulator.comm.protocol import JoinGroup
from emulator.model.units import from_seconds
from emulator.runtime.call_sites import capture_site

PLANNERS: dict[str, Callable[..., Plan]] = {
    "_allgather_base_": transfers.all_gather_tensor,
    "_reduce_scatter_base_": reductions.reduce_scatter_tensor,
    "allgather_": transfers.all_gather,
    "allgather_coalesced_": transfers.all_gather_coalesced,
    "allgather_into_tensor_coalesced_": transfers.all_gather_tensors,
    "allreduce_": reductions.all_reduce,
    "allreduce_coalesced_": reductions.all_reduce_coalesced,
    "alltoall_": transfers.all_to_all,
    "alltoall_base_": transfers.all_to_all_tensor,
    "barrier": transfers.barrier,
    "broadcast_": transfers.broadcast,
    "gather_": transfers.gather,
    "gather_into_tensor_": transfers.gather_tensor,
    "recv_": transfers.recv,
    "recv_any_source_": transfers.recv_any_source,
    "reduce_": reductions.reduce,
    "reduce_scatter_": reductions.reduce_scatter,
    "reduce_scatter_tensor_coalesced_": reductions.reduce_scatter_tensors,
    "scatter_": transfers.scatter,
    "send": transfers.send,
}


class ProcessGroupGloo(Backend):
    """Connects when it is made."""

    real: ClassVar[Any] = torch._C._distributed_c10d.ProcessGroupGloo
    NAME = "gloo"
    _Options = real._Options
    supports_splitting = True

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: Any = dist.default_pg_timeout,
        options: Any = None,
        enable_reconfigure: bool = False,
        **newer_options: object,
    ) -> None:
        super().__init__(store, rank, size)
        if enable_reconfigure:
            self.owner.refuse("a group with enable_reconfigure")
        if not isinstance(options or timeout, timedelta):
            options = options or timeout
            timeout = options._timeout
        if not 0 <= rank < size:
            raise RuntimeError(f"rank < size. {rank} vs {size}")
        threads = getattr(options, "_threads", 2)
        self.options = types.SimpleNamespace(backend="gloo", _timeout=timeout, _threads=threads)
        job = self.owner.job
        self.allows_the_shortcut = type(self) is ProcessGroupGloo and not (
            job.counts_calls or job.gpus or job.rank_hash_seeds
        )
        request = JoinGroup(self.enrolment, capture_site(), from_seconds(timeout.total_seconds()))
        self._joined(self.owner.ask(request), timeout)

    @staticmethod
    def create_device(*args: object, **kwargs: object) -> Any:
        """For options, which take nothing but a real one. No connection is made through it."""
        return ProcessGroupGloo.real.create_device(hostname="127.0.0.1")

    create_default_device = create_device

    def issue(self, call: Invocation, gpu: int | None) -> Work | None:
        place = operators()[call.name]
        rest = call.args[:place] + call.args[place + 1 :]
        if call.name == MONITORED_BARRIER:
            monitored_barrier(self.owner, self.group, call.site, *rest[2:])
            return None
        return post(self.owner, self.group, PLANNERS[call.name](self.group.seat, *rest), call)
