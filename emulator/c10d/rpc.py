"""Refusing `torch.distributed.rpc`, which has its own transport on its own threads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from emulator.runtime.current_rank import current
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches


def _start(start: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if rank := current():
        rank.refuse("torch.distributed.rpc")
    start(*args, **kwargs)


def _refuse(patches: Patches, rpc: Any) -> None:
    if rpc.is_available():
        patches.wrap(rpc, "_init_rpc_backend", _start)


def install(patches: Patches) -> None:
    once_imported(patches, "torch.distributed.rpc", _refuse)
