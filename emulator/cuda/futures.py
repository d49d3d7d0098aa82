"""Futures of GPU tensors. One is complete once its work is queued, and waiting orders streams.

What a future stands for is kept with its tensors, since C++ hands out many objects for one future.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from emulator.cuda.devices import Gpus, call_in_gpu_mode, current_gpus
from emulator.cuda.placement import first_tag, no_torch_function, tensors_among
from emulator.cuda.races import uses_of
from emulator.cuda.stream_table import CALLBACK_STREAM
from emulator.cuda.streams import Event, Stream
from emulator.cuda.uses import parts_of, record_stream, tracked
from emulator.runtime.patches import Patches

_value = torch._C.Future.value
_with_devices: weakref.WeakSet[Any] = weakref.WeakSet()


def _tensors_in(value: object) -> list[torch.Tensor]:
    """The value of `collect_all` is a list of futures."""
    leaves = tree_leaves(value)
    inner = [_value_or_none(it) for it in leaves if isinstance(it, torch._C.Future) and it.done()]
    return tensors_among(leaves) + (_tensors_in(inner) if inner else [])


def _value_or_none(future: Any) -> object:
    with contextlib.suppress(Exception):  # the program will meet that error itself
        return _value(future)
    return None


def promise(gpus: Gpus, value: object, ready: Event) -> None:
    """A future is about to get this value, which is there once the event has been reached."""
    with no_torch_function():
        for tensor in _tensors_in(value):
            for storage, layout in parts_of(tensor):
                if uses := tracked(gpus, storage):
                    uses.futures = uses.futures or {}
                    uses.futures[layout] = ready
    if torch._C._current_graph_task_id() == -1:
        return
    # DDP's reducer waits for its futures in C++, in a callback at the end of the backward pass.
    wait = functools.partial(_wait_for, gpus, value, ready)
    if torch._C._current_autograd_node() is gpus.thread.outer_node:
        wait()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(wait)


def _wait_for(gpus: Gpus, value: object, ready: Event, stream: Stream | None = None) -> None:
    stream = stream or gpus.current_stream(ready.device)
    stream.wait_event(ready)
    for tensor in _tensors_in(value):
        record_stream(gpus, tensor, stream)


def _events_of(value: object) -> Iterator[Event]:
    with no_torch_function():
        parts = [part for tensor in _tensors_in(value) for part in parts_of(tensor)]
    for storage, layout in parts:
        if (uses := uses_of(storage)) and uses.futures and layout in uses.futures:
            yield uses.futures[layout]


def _wait(wait: Callable[[Any], Any], future: Any) -> Any:
    value = wait(future)
    if (gpus := current_gpus()) and gpus.has_tensors:
        for ready in _events_of(value):
            _wait_for(gpus, value, ready)
    return value


def _run_callback(gpus: Gpus, callback: Callable[[Any], Any], future: Any) -> Any:
    """torch runs it on a stream from the pool, which waits for the future's value."""
    value = _value_or_none(future)
    if not (events := list(_events_of(value))) or gpus.is_capturing:
        return call_in_gpu_mode(callback, future)  # in a call that waits, the mode is off the stack
    stream = gpus.stream_from_pool(events[0].device, name=CALLBACK_STREAM)
    for ready in events:
        _wait_for(gpus, value, ready, stream)
    with stream:
        result = call_in_gpu_mode(callback, future)
    promise(gpus, result, stream.record_event())
    return result


def _add_callback(add: Callable[..., Any], future: Any, callback: Callable[..., Any]) -> Any:
    gpus = current_gpus()
    return add(future, functools.partial(_run_callback, gpus, callback) if gpus else callback)


def _make_future(init: Callable[..., None], future: Any, *, devices: Any = None) -> None:
    if devices and current_gpus():
        devices = None
        _with_devices.add(future)
    init(future, devices=devices)


def _set_result(set_result: Callable[..., None], future: Any, result: object) -> None:
    gpus = current_gpus()
    if gpus and future in _with_devices and (index := first_tag(_tensors_in(result))) is not None:
        promise(gpus, result, gpus.current_stream(index).record_event())
    set_result(future, result)


def install(patches: Patches) -> None:
    for name in ("then", "add_done_callback"):
        patches.wrap(torch._C.Future, name, _add_callback)
    patches.wrap(torch._C.Future, "wait", _wait)
    patches.wrap(torch._C, "wait", _wait)  # torch.jit.wait
    patches.wrap(torch.futures.Future, "__init__", _make_future)
    patches.wrap(torch.futures.Future, "set_result", _set_result)
