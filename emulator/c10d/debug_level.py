"""Giving each rank a debug level of its own, where torch has one for the whole process."""

from __future__ import annotations

import functools
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from emulator.cuda import marks
from emulator.runtime import memory
from emulator.runtime.current_rank import current
from emulator.runtime.patches import Patches, StandIn
from emulator.runtime.rank import Rank

_c10d: Any = torch._C._distributed_c10d
_LEVELS = {name: getattr(dist.DebugLevel, name) for name in ("OFF", "INFO", "DETAIL")}
_get_for_the_process, _set_for_the_process = dist.get_debug_level, dist.set_debug_level


class _RanksLevel:
    """The level that the rank's program has set, if it has."""

    def __init__(self, rank: Rank) -> None:
        self.level: Any = None


def _variable() -> str:
    return os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper()


def _get(real: Callable[[], Any]) -> Any:
    """torch reads the variable once, on import, before the rank has its own environment."""
    if (rank := current()) is None:
        return real()
    level = rank.part(_RanksLevel).level
    return _LEVELS.get(_variable(), real()) if level is None else level


def _set(real: Callable[[Any], None], level: Any) -> None:
    if (rank := current()) is None or not isinstance(level, dist.DebugLevel):
        real(level)
    else:
        rank.part(_RanksLevel).level = level


def _set_from_the_variable(real: Callable[[], None]) -> None:
    if (rank := current()) is None:
        real()
    elif (name := _variable() or "OFF") in _LEVELS:
        rank.part(_RanksLevel).level = _LEVELS[name]
    else:
        raise ValueError("The value of TORCH_DISTRIBUTED_DEBUG must be 'OFF', 'INFO', or 'DETAIL'.")


def _at_the_ranks_level(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps C++ that reads the process's level. It must not block, or other ranks would see it."""
    before = _get_for_the_process()
    _set_for_the_process(_get(_get_for_the_process))
    try:
        return call(*args, **kwargs)
    finally:
        _set_for_the_process(before)


def _hash_tensors(real: Any, tensors: Sequence[torch.Tensor]) -> int:
    if current() is None:
        return int(real(tensors))
    with torch._C.DisableTorchFunction():
        return 0 if marks.is_absent(*tensors) else zlib.crc32(memory.read(tensors))


ALIASES = [
    (real, StandIn(real, around))
    for real, around in (
        (dist.get_debug_level, _get),
        (dist.set_debug_level, _set),
        (dist.set_debug_level_from_env, _set_from_the_variable),
    )
]


def install(patches: Patches) -> None:
    patches.wrap(dist.Reducer, "__init__", _at_the_ranks_level)
    for name in ("set_construction_data_and_log", "set_runtime_stats_and_log"):
        patches.wrap(dist.Logger, name, _at_the_ranks_level)
    # At DETAIL, torch logs a hash of each object sent over NCCL. Its function needs a real GPU.
    real = getattr(_c10d, "_hash_tensors", None)
    patches.set(_c10d, "_hash_tensors", functools.partial(_hash_tensors, real))
