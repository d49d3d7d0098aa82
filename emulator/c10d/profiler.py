"""The `gloo:`, `nccl:` and `ucc:` events that torch's profiler shows for an operation."""

from __future__ import annotations

import _thread
import functools
import itertools
from collections.abc import Callable

import torch

from emulator.backends.gloo import rules as gloo
from emulator.c10d.plans import Transfer
from emulator.model.operations import Kind

_serials = itertools.count()


def begin_event(transfer: Transfer, backend: str) -> Callable[[], None] | None:
    """Returns what ends the event, if anything is being profiled."""
    signature = transfer.signature
    if not torch.autograd._profiler_enabled() or signature.kind is Kind.MONITORED_BARRIER:
        return None
    name = (gloo.wire_kind(signature.kind) if backend == "gloo" else signature.kind).value
    if signature.kind is Kind.RECV and signature.peer is None:
        name = "recvAnySource"
    is_legacy = torch._C._autograd._profiler_type() == torch._C._profiler.ActiveProfilerType.LEGACY
    # The older profiler takes two events of one name in a row for one that was logged twice.
    title = f"{backend}:{name}#{next(_serials)}" if is_legacy else f"{backend}:{name}"
    event = torch.autograd._record_function_with_args_enter(title, *transfer.profiled)
    if is_legacy:
        return functools.partial(torch.autograd._record_function_with_args_exit, event)

    def end() -> None:
        # The profiler calls an event asynchronous if it ends on another thread.
        ended = _thread.allocate_lock()
        ended.acquire()

        def end_there() -> None:
            try:
                torch.autograd._record_function_with_args_exit(event)
            finally:
                ended.release()

        _thread.start_new_thread(end_there, ())
        ended.acquire()

    return end
