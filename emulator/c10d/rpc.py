"""Refusing `torch.distributed.rpc`, which has its own transport and threads.

A worker without peers may start and shut down, since that uses only the store.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from emulator.c10d.stores.holders import keep_alive
from emulator.runtime.current_rank import current
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches


def _refuse_in_a_rank() -> None:
    if rank := current():
        rank.refuse("torch.distributed.rpc")


def _start(rpc: Any, start: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(start).bind(*args, **kwargs).arguments
    if given.get("world_size") == 1:
        keep_alive(rpc.rendezvous_iterator, given.get("store"))  # the agent has no Python object
    else:
        _refuse_in_a_rank()
    start(*args, **kwargs)


def _call(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _refuse_in_a_rank()
    return call(*args, **kwargs)


def _patch(patches: Patches, rpc: Any) -> None:
    if rpc.is_available():
        patches.wrap(rpc, "_init_rpc_backend", functools.partial(_start, rpc))
        for name in list(vars(rpc.api)):
            if name.startswith(("_invoke_rpc_", "_invoke_remote_")):
                patches.wrap(rpc.api, name, _call)


def install(patches: Patches) -> None:
    once_imported(patches, "torch.distributed.rpc", _patch)
