"""Kernels that record each call, fire its faults, and hand it on to the real backend."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from emulator.c10d import torch_groups
from emulator.c10d.dispatch import Kernel, Slot, precede_kernels
from emulator.c10d.faults.operations import OperationFaults
from emulator.c10d.invocations import LAYOUTS, Invocation, tensors_in
from emulator.c10d.pending_ops import GroupState
from emulator.c10d.plans import Plan, Transfer, strided
from emulator.c10d.races import Races
from emulator.c10d.signatures import RAW, signatures
from emulator.comm.protocol import Notice
from emulator.model.operations import POINT_TO_POINT, Kind, Signature
from emulator.model.trace.records import Hazard
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from emulator.runtime.rank import driving
from hwmode.rank.pending_ops import Flight, Flights
from hwmode.rank.real_rank import RealRank
from hwmode.record import entries
from hwmode.record.errors import has_reached_the_peers

_UNRECORDED = Notice("Calls on a group from neither init_process_group nor new_group are left out.")
_numbers = itertools.count()
_batches: dict[GroupState, list[Flight]] = {}  # between the start and the end of coalescing


class _Issuer:
    def __init__(self, rank: RealRank, slot: Slot, keys: Any, group: GroupState) -> None:
        self._rank, self._slot, self._keys, self._group = rank, slot, keys, group
        self._flight: Flight | None = None
        self._gpu: int | None = None  # on whose streams the call is
        self.no_work: Any = None  # as NCCL boxes it, for a blocking call

    def issue(self, call: Invocation) -> dist.Work | None:
        rank, slot = self._rank, self._slot
        rank.part(Flights).sweep()
        with torch._C.DisableTorchFunction():
            device = next(tensors_in(call.args)).device
            backend = torch_groups.backend_name(call.group, device)
            parts = signatures(call, backend)
            flight = self._flight = self._post(call, parts)
            if backend == "gloo" and device.type == "cpu" and driving():
                self._look_for_hazards(call, parts[0], flight)
        if (ms := call.get("timeout", -1)) > 0:
            call = call.but(timeout=max(round(ms * rank.time_scale), 1))
        try:
            returned: Any = slot.original(self._keys, *call.args)
        except Exception as error:
            self._take_back(flight, str(error))
            raise
        self.no_work = returned[1] if slot.returns == 2 else returned
        work = None if slot.returns == 0 else dist.Work.unbox(self.no_work)
        self._gpu = device.index if device.type == "cuda" and backend != "gloo" else None
        if self._group in _batches and self._gpu is not None:
            _batches[self._group].append(flight)
            return work
        shown: dist.Work | None = rank.part(Flights).follow([flight], work, self._gpu)
        return shown

    def _post(self, call: Invocation, parts: list[Signature]) -> Flight:
        rank, group = self._rank, self._group
        flight = Flight(rank, group, call.kind, call.site)
        rank.activity += 1
        for index, signature in enumerate(parts):
            flight.ops.append(op := next(_numbers))
            flight.seq = group.next_seq(call.kind in POINT_TO_POINT)
            about = signature, call.site, index > 0, rank.mark(signature, index > 0)
            rank.pipe.tell(entries.OpPosted(op, group.id, flight.seq, *about))
        return flight

    def _take_back(self, flight: Flight, error: str) -> None:
        if flight.watch is not None:  # a call that raised has left no Work to wait for
            self._rank.part(Races).release(flight.watch)
        if has_reached_the_peers(error) or flight.kind is Kind.MONITORED_BARRIER:
            flight.land(error)
            return
        flight.has_landed = True
        self._rank.part(Flights).heed(flight)
        for op in flight.ops:
            self._rank.pipe.tell(entries.OpRetracted(op))
            self._group.take_back(flight.kind in POINT_TO_POINT)

    def _look_for_hazards(self, call: Invocation, first: Signature, flight: Flight) -> None:
        rank, races = self._rank, self._rank.part(Races)
        if first.kind is Kind.SPARSE_ALL_REDUCE:
            return
        if call.name in RAW and (garbage := strided(call.inputs + call.outputs)):
            rank.tell(Hazard(garbage[0], f"{call.kind.value} {garbage[1]}", call.site))
        plan = Plan("", [Transfer(first)], inputs=call.inputs, outputs=call.outputs)
        races.check_operation(plan, call.site)
        # Gloo does not tell when a message has gone, so a use after that would pass for a race.
        is_known = call.kind not in POINT_TO_POINT and not call.is_forged
        if is_known and not call.is_blocking and call.site.via is None:
            flight.watch = races.watch(plan, [flight], call.site)

    def get_under_way(self) -> None:
        """The backend's own threads have it by now."""

    def when_over(self, work: dist.Work | None, action: Callable[[bool], None]) -> None:
        assert self._flight is not None
        flight = self._flight
        flight.when_over(action)
        # torch's own callers wait in C++, and would be gone before a poll saw the end.
        is_for_torch = flight.site.via or flight.site.api is None
        if work is None or (is_for_torch and flight.kind not in POINT_TO_POINT):
            self._rank.part(Flights).see_through(flight)


def _kernel(rank: RealRank, slot: Slot) -> Kernel:
    def kernel(keys: Any, *args: Any) -> object:
        group = dist.ProcessGroup.unbox(args[slot.place])
        state = torch_groups.state_of(group)
        if any(tensor.is_meta for tensor in tensors_in(args)):
            return slot.original(keys, *args)
        if state is None or slot.name not in LAYOUTS or rank.is_in_a_fork:
            rank.tell(_UNRECORDED)
            return slot.original(keys, *args)
        call, issuer = (
            Invocation(slot.name, args, group, capture_site()),
            _Issuer(rank, slot, keys, state),
        )
        if not (rank.job.faults and driving()):
            work = issuer.issue(call)
        else:
            rank.raise_what_is_overdue()
            work = rank.part(OperationFaults).carry_out(call, issuer)
            rank.raise_what_is_overdue()
        rank.in_hand = work  # or the program would get another object for it
        if work is None and slot.returns:
            return (args[0], issuer.no_work) if slot.returns == 2 else issuer.no_work
        return slot.pack(args, work)

    return kernel


def _start_batch(start: Callable[..., None], group: Any, *args: Any) -> None:
    start(group, *args)
    if state := torch_groups.state_of(group):
        _batches[state] = []


def _end_batch(rank: RealRank, end: Callable[..., Any], group: Any, *args: Any) -> Any:
    state = torch_groups.state_of(group)
    flights = _batches.pop(state, []) if state else []
    work = end(group, *args)
    return (
        rank.part(Flights).follow(flights, work, torch.cuda.current_device()) if flights else work
    )


def install(patches: Patches, rank: RealRank) -> None:
    flights = rank.part(Flights)
    rank.before_a_fault = flights.sweep  # or a kill could lose the end of an operation
    precede_kernels(patches, functools.partial(_kernel, rank))
    patches.wrap(dist.Work, "wait", flights.wait)
    for method in ("is_completed", "get_future"):
        patches.wrap(dist.Work, method, flights.look)
    patches.wrap(dist.ProcessGroup, "_start_coalescing", _start_batch)
    patches.wrap(dist.ProcessGroup, "_end_coalescing", functools.partial(_end_batch, rank))
