"""Keeping an emulated store alive for as long as one of torch's C++ objects holds it.

C++ owns only the base of such a store, whose methods raise once the Python object is freed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from emulator.c10d.stores.base import EmulatedStore
from emulator.runtime.patches import Patches

_HOLDERS = "ProcessGroup", "_StoreCollectives"


def keep_alive(holder: object, store: object) -> None:
    if isinstance(store, EmulatedStore):
        weakref.finalize(holder, id, store).atexit = False


def _construct(init: Callable[..., None], holder: object, /, *args: Any, **kwargs: Any) -> None:
    init(holder, *args, **kwargs)
    keep_alive(holder, args[0] if args else kwargs.get("store"))


def install(patches: Patches) -> None:
    for name in _HOLDERS:
        if holder := getattr(torch._C._distributed_c10d, name, None):
            patches.wrap(holder, "__init__", _construct)
