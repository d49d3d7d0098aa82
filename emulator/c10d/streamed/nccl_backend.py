"""`ProcessGroupNCCL`, which torch calls `nccl-legacy` where it has a second NCCL backend."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from emulator.backends import versions
from emulator.backends.nccl import rules as nccl
from emulator.c10d.backends import Creation, creating
from emulator.c10d.invocations import Invocation
from emulator.c10d.streamed import checks, nccl_checks, nccl_options, param_comms, plans
from emulator.c10d.streamed.backend import WHOLE_GROUP, Queued, StreamedBackend
from emulator.c10d.streamed.factors import Factor
from emulator.c10d.streamed.pending_ops import PendingStreamOp, StreamWork
from emulator.comm.protocol import CloseGroup, Communicator, StreamLaunch
from emulator.cuda.devices import Gpus
from emulator.cuda.tensors.placement import device_of
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank import Rank, own_rank

_c10d: Any = torch._C._distributed_c10d
_SHRINK_ABORT = 1


class _Made:
    def __init__(self, rank: Rank) -> None:
        self.count = 0


class ProcessGroupNCCL(StreamedBackend):
    real = getattr(_c10d, "ProcessGroupNCCL", None)
    if real is getattr(_c10d, "ProcessGroupNCCL2", None):  # torch has dropped this one
        real = None
    NAME = "nccl"
    Options, NCCLConfig = nccl_options.Options, nccl_options.NCCLConfig
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    supports_coalescing = supports_splitting = supports_shrinking = True
    error_type = dist.DistBackendError

    def __init__(
        self, store: dist.Store, rank: int, size: int, options: Any = None, timeout: Any = None
    ) -> None:
        owner, options = own_rank("creating a process group"), options or timeout
        if not owner.job.gpus or not owner.part(Gpus).count:
            raise ValueError(nccl.NO_GPUS)
        if options is None or isinstance(options, timedelta):
            options = nccl_options.Options(_timeout=options or nccl_options.DEFAULT_TIMEOUT)
        if (parent := options.split_from) is not None:  # it is split when this one connects
            owner.part(Creation).split = parent.group.id, parent.comm_split_count() + 1
        made = owner.part(_Made)
        self.uid, made.count = made.count, made.count + 1
        self._watch = self._read_the_watch(owner, rank)
        super().__init__(store, rank, size, options._timeout, self._watch)
        self.options = options
        self.raises_in_blocking_calls = self._watch.blocking_wait
        # A script that was written for the CPU, and is being tried on NCCL.
        self.takes_cpu = owner.job.backend in versions.NCCL_NAMES and owner.job.is_script
        self.bound_device_id: torch.device | None = None
        self._last_gpu: int | None = None
        self._batch: list[Queued] | None = None
        self._is_tagged = True
        self._collectives = self._messages = self._splits = 0  # as torch counts them
        self._is_aborted = False

    def _read_the_watch(self, owner: Rank, position: int) -> nccl.WatchdogSettings:
        named = owner.part(Creation)
        prefix = nccl.log_prefix(self.uid, named.name, named.description, position)
        return nccl.WatchdogSettings.read(prefix, os.environ)

    def issue(self, call: Invocation, gpu: int | None) -> StreamWork:
        self._is_tagged = gpu is not None
        devices = [device_of(tensor) for tensor in (*call.inputs, *call.outputs)]
        if call.kind is Kind.BARRIER:
            gpu = [*call.get("device_ids"), self._usual_gpu()][0]
        elif gpu is None and self.takes_cpu:
            devices = [gpu := self._usual_gpu()]
        nccl_checks.check_tensors(call, devices)
        self._check_the_communicator(gpu)
        param_comms.record_call(self, call)
        if self._batch is None:
            self._count([call])
            self._connect_for(call, gpu)
        nccl_checks.check_types(call)
        self.follow(call, gpu, self._private_peer(call))
        queued = self.prepare(call, plans.plan(call, self.NAME, *self._scales(call)), gpu)
        if self._batch is not None:
            self._batch.append(queued)
            return StreamWork(self, queued.plan, [queued.flight], call.site, gpu, may_go_on=False)
        self._launch([queued], queued.plan.op_type, self._private_peer(call))
        work = self.work_for([queued], self._is_tagged)
        if not queued.plan.is_async and not self.owner.job.faults:
            work.wait()  # it is on the caller's stream, whether or not the caller waits
        return work

    def _usual_gpu(self) -> int:
        """torch's guess, for a call that names no device."""
        if self.bound_device_id is not None:
            return int(self.bound_device_id.index)
        guess = self.owner.index % self.owner.part(Gpus).count
        return guess if self._last_gpu is None else self._last_gpu

    def _check_the_communicator(self, gpu: int | None) -> None:
        if self.bound_device_id is not None and gpu != self.bound_device_id.index:
            raise dist.DistBackendError(
                "Attempt to perform collective on tensor not on device passed to init_process_group"
            )
        if self._is_aborted or self.group.was_aborted:
            raise dist.DistBackendError(nccl.aborted(self.rank()))
        self._last_gpu = gpu

    def _count(self, calls: Sequence[Invocation]) -> None:
        are_messages = all(call.kind in POINT_TO_POINT for call in calls)
        self._messages += are_messages
        self._collectives += not are_messages

    def _private_peer(self, call: Invocation) -> int | None:
        """Without a bound device, a message on its own has a communicator of its two ranks."""
        is_private = self._batch is None and self.bound_device_id is None
        return call.get("dst", call.get("src")) if is_private else None

    def _connect_for(self, call: Invocation, gpu: int | None) -> None:
        self.connect(self._lanes(call), gpu, call.site)

    def _lanes(self, call: Invocation) -> list[Communicator]:
        peer, is_private = call.get("dst", call.get("src")), self._private_peer(call) is not None
        if peer is None or peer == self.rank() or not 0 <= peer < self.size():
            return [] if is_private else [WHOLE_GROUP]
        low, high = sorted((self.rank(), peer))
        if is_private:
            return [Communicator(f"{low}:{high}", (low, high))]
        return [Communicator(f"0/{low}:{high}", (low, high), uses_the_store=False)]

    def _scales(self, call: Invocation) -> tuple[plans.Scale | None, plans.Scale | None]:
        op, size = checks.reduce_op(call), self.size()
        if op == "PREMUL_SUM":
            factor = self.owner.part(Factor).read()
            return (lambda values: values * torch.as_tensor(factor, dtype=values.dtype)), None
        if op == "AVG" and checks.real_dtype(call).is_floating_point:
            return (lambda values: values * torch.tensor(1 / size, dtype=values.dtype)), None
        return None, (lambda total: total.div(size, rounding_mode="trunc")) if op == "AVG" else None

    def _launch(self, batch: Sequence[Queued], op_type: str, private_peer: int | None) -> None:
        call = batch[0].call
        is_barrier = call.kind is Kind.BARRIER
        sides = call.inputs or call.outputs, call.outputs or call.inputs
        numels = [1 if is_barrier else sum(tensor.numel() for tensor in side) for side in sides]
        number = self._messages if call.kind in POINT_TO_POINT else self._collectives
        name = "ALLREDUCE" if is_barrier else op_type
        label = nccl.work_label(number, name, numels[0], numels[1], self.group.timeout)
        self.launch(batch, private_peer, StreamLaunch((), number, label, private_peer is not None))

    def limit_of(self, flight: PendingStreamOp, timeout: int) -> int:
        return timeout or flight.timeout * self._watch.blocking_wait

    def blocks_the_host(
        self, flights: Sequence[PendingStreamOp], gpu: int | None, limit: int
    ) -> bool:
        return limit > 0

    def _start_coalescing(self) -> None:
        self._batch = []

    def _end_coalescing(self) -> StreamWork | None:
        batch = self._batch or []
        lanes = [lane for queued in batch for lane in self._lanes(queued.call)]
        self._batch = None
        if not batch:
            return None
        (call, plan, flight, gpu), site = batch[0], batch[0].call.site
        self._count([queued.call for queued in batch])
        for some in ([WHOLE_GROUP], lanes):
            self.connect(some, gpu, site)
        self._launch(batch, "COALESCED", private_peer=None)
        first = Queued(call, plan._replace(is_async=True), flight, gpu)
        return self.work_for([first, *batch[1:]], self._is_tagged)

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.bound_device_id = device
        if (parent := self.options.split_from) is not None:
            parent.perform_nocolor_split(device)
        self.connect([WHOLE_GROUP], device.index, capture_site(), is_split=parent is not None)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Every member of the parent takes part in a split, in the new group or not."""
        self._splits += 1
        lane = Communicator(f"0/split {self._splits}", uses_the_store=False)
        self.connect([lane], device.index, capture_site())

    def comm_split_count(self) -> int:
        return self._splits

    def device_to_split_on(self) -> torch.device | None:
        return self.bound_device_id

    def child_of_the_split(
        self, store: dist.Store, positions: Sequence[int], options: Any
    ) -> ProcessGroupNCCL:
        """Of the split that this group has just made."""
        self.owner.part(Creation).split = self.group.id, self._splits
        return self._child(store, positions, options)

    def _child(self, store: dist.Store, positions: Sequence[int], options: Any) -> ProcessGroupNCCL:
        """A group of some of the members, which is connected when this returns."""
        options = copy.deepcopy(options or self.options)
        options.split_from = None
        child = self._childs_type()(store, positions.index(self.rank()), len(positions), options)
        child.bound_device_id = self.bound_device_id
        child.connect([WHOLE_GROUP], self._usual_gpu(), capture_site(), is_split=True)
        return child

    def _childs_type(self) -> type[ProcessGroupNCCL]:
        return ProcessGroupNCCL

    def shrink(
        self, ranks_to_exclude: Sequence[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> ProcessGroupNCCL:
        """Only the members that stay call this."""
        excluded, size = sorted(set(ranks_to_exclude)), self.size()
        if not excluded:
            raise ValueError("ranks_to_exclude cannot be empty")
        if len(excluded) >= size:
            raise ValueError(f"Cannot exclude all ranks ({len(excluded)} >= {size})")
        if strangers := [rank for rank in excluded if not 0 <= rank < size]:
            raise ValueError(f"Invalid rank {strangers[0]} for group size {size}")
        if not self._is_initialized():
            raise dist.DistBackendError("The parent communicator must exist before it is shrunk")
        self.abort() if shrink_flags & _SHRINK_ABORT else self._finish()
        staying = [position for position in range(size) if position not in excluded]
        with creating(self.owner, name := f"without {excluded}", self.members_at(staying)):
            return self._child(dist.PrefixStore(f"{name}/", self.store), staying, opts_override)

    def _is_initialized(self) -> bool:
        return WHOLE_GROUP in self.connected

    def abort(self) -> None:
        """What is in flight ends with garbage, which the program has asked for."""
        self._is_aborted, flights = True, self.in_flight()
        self.owner.tell(CloseGroup(self.group.id))
        for flight in flights:
            if flight.posted is not None:
                flight.wait(capture_site())
                flight.heed()

    def _finish(self) -> None:
        for flight in self.in_flight():
            flight.is_awaited_at_exit = True
            flight.wait(capture_site())

    def shutdown(self) -> None:
        self._finish()
        self.abort()

    def get_error(self) -> Any:
        has_failed = self.group.has_timed_out
        return _c10d.ErrorType.TIMEOUT if has_failed else _c10d.ErrorType.SUCCESS

    def _group_start(self) -> None:
        """It only keeps the aborts of several groups from waiting for each other."""

    _group_end = _group_start

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        self.owner.refuse("an ephemeral timeout; _set_pg_timeout changes it for good")

    def register_mem_pool(self, *pool: object, **settings: object) -> None:
        """It only makes transfers faster."""

    deregister_mem_pool = register_mem_pool

    @staticmethod
    def get_build_nccl_version() -> tuple[int, int, int]:
        return nccl.VERSION

    get_runtime_nccl_version = get_build_nccl_version
