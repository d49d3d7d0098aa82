"""Kernels that record each call, fire its faults, and hand it on to the real backend."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from emulator.backends.call_policy import CallPolicy, StreamCallPolicy
from emulator.backends.ordered_plans import call_signature
from emulator.backends.registry import BACKEND_NAMES, backend_named
from emulator.c10d import torch_groups
from emulator.c10d.dispatch import Kernel, KernelSlot, precede_kernels
from emulator.c10d.operators import read_call, write_call
from emulator.c10d.tensors.races import RaceWatcher, Watch
from emulator.c10d.tensors.spans import tensors_in
from emulator.c10d.training.context import Training
from emulator.c10d.works.stand_in import StandInWork
from emulator.client.blocking import as_generator
from emulator.client.faults.injector import DeferredCall
from emulator.client.handles import WhenOver
from emulator.client.invocation import Invocation, as_posted
from emulator.client.pending_ops import GroupState
from emulator.comm.protocol import Notice
from emulator.model.calls import OPERATORS
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.trace.rank_events import Hazard
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from hwmode.rank.pending_ops import RealOp
from hwmode.rank.real_rank import RealRank
from hwmode.record import entries
from hwmode.record.errors import has_reached_the_peers
from hwmode.ucc import process_group as ucc
from hwmode.ucc.works import UccWork

_UNRECORDED = Notice("Calls on a group from neither init_process_group nor new_group are left out.")
_op_ids = itertools.count()
_connected: set[int] = set()  # the ids of the lazy groups that have taken a call
_numbering = threading.RLock()
_issuing: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)  # by the group's id


def _policy_of(group: Any, device: torch.device) -> CallPolicy | None:
    try:
        name = group._get_backend(device).name()
    except RuntimeError:
        return None
    return backend_named(name).call_policy if name in BACKEND_NAMES else None


class _RealIssuer:
    """Makes one call of the program's, or whatever a fault makes of it, on the real backend."""

    def __init__(
        self,
        rank: RealRank,
        slot: KernelSlot,
        keys: Any,
        args: Sequence[Any],
        group: dist.ProcessGroup,
        state: GroupState,
    ) -> None:
        self._rank, self._slot, self._keys, self._args = rank, slot, keys, args
        self.group_key = state
        with torch._C.DisableTorchFunction():
            self._device = next(tensors_in(args)).device
            self._policy = _policy_of(group, self._device)
        self._is_on_the_host = self._policy is not None and (
            self._device.type == "cpu" or not self._policy.traits.uses_streams
        )
        self._latest: RealOp | None = None
        self.boxed_work: Any = None  # for a blocking call NCCL boxes a null Work

    def issue_now(self, call: Invocation) -> dist.Work | None:
        self._rank.ops.poll(threading.get_ident())
        with self._in_order(call):
            return self._record_and_issue(call)

    def _in_order(self, call: Invocation) -> contextlib.AbstractContextManager[object]:
        """Makes threads reach the backend in the order in which their collectives are numbered.

        A call that may wait for a peer before it returns must not hold up the other threads.
        """
        may_block = call.spec.is_message or call.spec.kind is OpKind.MONITORED_BARRIER
        if may_block or not self._is_on_the_host:
            return contextlib.nullcontext()
        with _numbering:
            return _issuing[self.group_key.id]

    def _record_and_issue(self, call: Invocation) -> dist.Work | None:
        rank, slot, device = self._rank, self._slot, self._device
        with _numbering:
            op = self._latest = self._record(call)
        if self._is_on_the_host and device.type == "cpu":
            with torch._C.DisableTorchFunction():
                self._check_hazards(call, op)
        if (timeout := call.spec.timeout_ms) > 0:
            timeout = max(round(timeout * rank.time_scale), 1)
        try:
            with self._connecting(call, op):
                returned: Any = slot.original(self._keys, *write_call(call, self._args, timeout))
        except Exception as error:
            self._on_call_error(op, str(error))
            raise
        self.boxed_work = returned[1] if slot.returns == 2 else returned
        work = None if slot.returns == 0 else dist.Work.unbox(self.boxed_work)
        gpu = device.index if device.type == "cuda" and not self._is_on_the_host else None
        if gpu is not None and (batch := rank.ops.batches.get(self.group_key)) is not None:
            batch.append(op)
            return work
        tracked: dist.Work | None = rank.ops.track([op], work, gpu)
        return tracked

    @contextlib.contextmanager
    def _connecting(self, call: Invocation, op: RealOp) -> Iterator[None]:
        """A lazy group's first call blocks the host until all members have made theirs."""
        policy, group = self._policy, self.group_key.id
        if (
            not isinstance(policy, StreamCallPolicy)
            or group in _connected
            or (call.spec.is_message and policy.connects_pairs)
        ):
            yield
            return
        with self._rank.blocked(entries.WaitToConnect(group, tuple(op.ids), call.site)):
            yield
        _connected.add(group)

    def _record(self, call: Invocation) -> RealOp:
        rank, group, spec = self._rank, self.group_key, call.spec
        op = RealOp(rank, rank.ops.deferred_errors, group, spec.kind, call.site)
        rank.activity += 1
        parts = self._policy.signatures(spec) if self._policy else [call_signature(spec)]
        for index, part in enumerate(parts):
            signature, continues = as_posted(part, call.site), index > 0
            op.ids.append(next(_op_ids))
            op.seq = group.next_seq(spec.is_message)
            marks = tuple(mark.add(signature, continues) for mark in rank.marks)
            about = signature, call.site, continues, marks, call.training
            rank.record_for_this_thread(entries.OpPosted(op.ids[-1], group.id, op.seq, *about))
        return op

    def _on_call_error(self, op: RealOp, error: str) -> None:
        """A call that raised before it reached the peers is taken out of the trace."""
        if op.watch is not None:  # the call has left no Work to wait for
            self._rank.part(RaceWatcher).release(op.watch)
        if has_reached_the_peers(error) or op.kind is OpKind.MONITORED_BARRIER:
            op.end(error)
            return
        op.has_ended = True
        self._rank.ops.observe(op)
        with _numbering:
            for each in op.ids:
                self._rank.record(entries.OpRetracted(each))
                self.group_key.undo_seq(op.kind in POINT_TO_POINT)

    def _check_hazards(self, call: Invocation, op: RealOp) -> None:
        spec, races = call.spec, self._rank.part(RaceWatcher)
        if call.tensors is None or any(tensor.is_sparse for tensor in spec.share):
            return
        assert self._policy is not None
        with contextlib.suppress(Exception):  # the real backend refuses such a call too
            if misuse := self._policy.plan(spec).misuse:
                self._rank.tell(Hazard(misuse.code, f"{spec.kind.value} {misuse.what}", call.site))
        inputs, outputs = spec.inputs_among(call.tensors), spec.outputs_among(call.tensors)
        races.check_call(spec.kind, inputs, outputs, call.site)
        # Gloo does not tell when a message has gone, so a use after that would pass for a race.
        is_watchable = not (spec.is_message or call.is_injected)
        if is_watchable and not call.is_blocking and call.site.via is None:
            op.watch = races.start(Watch(spec.kind, call.site, [op], inputs, outputs))

    # The rest is the fault injector's `Issuer`.

    @as_generator
    def issue(self, call: Invocation) -> dist.Work | None:
        return self.issue_now(call)

    @as_generator
    def wait(self, work: dist.Work) -> None:
        work.wait()

    @as_generator
    def let_it_start(self) -> None:
        """The backend's own threads have the call by now."""

    @as_generator
    def when_over(self, work: dist.Work | None, action: WhenOver) -> None:
        op = self._latest
        assert op is not None
        op.when_over(action)
        # torch's own callers wait in C++, and would be gone before a poll saw the end.
        is_for_torch = op.site.via or op.site.api is None
        if work is None or (is_for_torch and op.kind not in POINT_TO_POINT):
            self._rank.ops.wait_until_done(op)

    def stand_in_for(self, call: Invocation, deferred: DeferredCall) -> StandInWork:
        return StandInWork(call, deferred)


def _kernel(rank: RealRank, slot: KernelSlot) -> Kernel:
    def kernel(keys: Any, *args: Any) -> object:
        group = dist.ProcessGroup.unbox(args[slot.group_position])
        state = torch_groups.state_of(group)
        if any(tensor.is_meta for tensor in tensors_in(args)):
            return slot.original(keys, *args)
        if state is None or slot.name not in OPERATORS or rank.is_in_a_fork:
            rank.tell(_UNRECORDED)
            return slot.original(keys, *args)
        call = read_call(slot.name, args, group, capture_site(), has_gpus=False)
        call.training = rank.part(Training).context_of(call)
        issuer = _RealIssuer(rank, slot, keys, args, group, state)
        if (faults := rank.faults) is None:
            work = issuer.issue_now(call)
        else:
            rank.ops.raise_any_deferred_error()
            due = rank.run(faults.count_call(call, *torch_groups.members_and_name(group)))
            work = rank.run(faults.issue(call, issuer, due))
            rank.ops.raise_any_deferred_error()
        rank.in_hand = work  # or the program would get another Python object for it
        if work is None and slot.returns:
            return (args[0], issuer.boxed_work) if slot.returns == 2 else issuer.boxed_work
        return slot.pack(args, work)

    return kernel


def _start_batch(rank: RealRank, start: Callable[..., None], group: Any, *args: Any) -> None:
    start(group, *args)
    if state := torch_groups.state_of(group):
        rank.ops.batches[state] = []


def _end_batch(rank: RealRank, end: Callable[..., Any], group: Any, *args: Any) -> Any:
    state = torch_groups.state_of(group)
    ops = rank.ops.batches.pop(state, []) if state else []
    work = end(group, *args)
    return rank.ops.track(ops, work, torch.cuda.current_device()) if ops else work


def install(patches: Patches, rank: RealRank) -> None:
    precede_kernels(patches, lambda slot: _kernel(rank, ucc.routed(slot)))
    for kind in (dist.Work, UccWork):
        patches.wrap(kind, "wait", rank.ops.around_wait)
        for method in ("is_completed", "get_future"):
            patches.wrap(kind, method, rank.ops.around_query)
    patches.wrap(dist.ProcessGroup, "_start_coalescing", functools.partial(_start_batch, rank))
    patches.wrap(dist.ProcessGroup, "_end_coalescing", functools.partial(_end_batch, rank))
