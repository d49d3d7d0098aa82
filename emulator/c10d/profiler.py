"""The events such as `gloo:all_reduce` that torch's profiler shows for an operation."""

from __future__ import annotations

import _thread
import functools
import itertools
from typing import Any

import torch

from emulator.backends.call_plans import Tensors
from emulator.backends.call_policy import CallPolicy
from emulator.client.handles import CallHandle
from emulator.client.pending_ops import PendingOp
from emulator.model.operations import OpKind

_serials = itertools.count()
_enter = torch.autograd._record_function_with_args_enter
_exit = torch.autograd._record_function_with_args_exit


def record_events(policy: CallPolicy, handle: CallHandle) -> None:
    if torch.autograd._profiler_enabled() and handle.bound is not None:
        for op, transfer in zip(handle.ops, handle.bound.transfers, strict=True):
            record_event(policy, op, transfer.profiled)


def record_event(policy: CallPolicy, op: PendingOp, tensors: Tensors = ()) -> None:
    """Begins an event that ends when the operation does. The profiler must be on."""
    is_from_any_source = op.kind is OpKind.RECV and op.signature.peer is None
    name = "recvAnySource" if is_from_any_source else policy.event_name(op.signature)
    title = f"{policy.traits.name}:{name}"
    is_legacy = torch._C._autograd._profiler_type() == torch._C._profiler.ActiveProfilerType.LEGACY
    if is_legacy:  # it takes two events of one name in a row for one that was logged twice
        title += f"#{next(_serials)}"
    event = _enter(title, *tensors)
    op.after_done.append(functools.partial(_exit if is_legacy else _exit_elsewhere, event))


def _exit_elsewhere(event: Any) -> None:
    """The profiler calls an event asynchronous only if it ends on another thread."""
    ended = _thread.allocate_lock()
    ended.acquire()

    def end() -> None:
        try:
            _exit(event)
        finally:
            ended.release()

    _thread.start_new_thread(end, ())
    ended.acquire()
