"""Keeping CUDA uninitialised in a process that forks ranks, which could otherwise not use it."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable

import torch

from emulator.hosts.process.preload.modules import import_quietly


def _in_a_fork(ask: Callable[[], int]) -> int | None:
    """Returns None if the fork fails."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writing, b"%d" % ask())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        answer = pipe.read(32)
    os.waitpid(pid, 0)
    return int(answer) if answer else None


def count_gpus() -> int:
    """torch initialises CUDA to count them wherever NVML can't, as on MIG."""
    return _in_a_fork(torch.cuda.device_count) or 0 if torch.backends.cuda.is_built() else 0


@functools.cache
def _is_safe_to_import(module: str) -> bool:
    def try_it() -> int:
        import_quietly(module)
        return _in_a_fork(torch.cuda._is_in_bad_fork) == 0

    return not torch.backends.cuda.is_built() or bool(_in_a_fork(try_it))


def preload(modules: Iterable[str]) -> None:
    """Leaves out those that initialise CUDA, as `torch.utils.cpp_extension` does."""
    for module in modules:
        if module not in sys.modules and _is_safe_to_import(module):
            import_quietly(module)
