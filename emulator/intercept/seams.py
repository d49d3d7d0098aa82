"""Opening every seam for a run, and closing them all again."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable

import torch

from emulator.intercept import (
    child_processes,
    clock,
    compiling,
    ddp_logging,
    debug_level,
    debugger,
    entropy,
    exits,
    externals,
    file_times,
    groups,
    helpers,
    imports,
    kernels,
    meta_tensors,
    parking,
    races,
    real_children,
    replicas,
    rpc,
    set_up_calls,
    shortcut,
    stores,
    work,
)
from emulator.intercept.gpus import seam as gpus
from emulator.intercept.patches import Aliases, Namespace, Patches

_ALIASES = Aliases(
    pair
    for seam in (clock, debug_level, exits, groups, parking, set_up_calls, stores)
    for pair in seam.ALIASES
)
_SEAMS = (
    clock,
    compiling,
    ddp_logging,
    debug_level,
    debugger,
    entropy,
    file_times,
    externals,
    real_children,  # before groups, to lie beneath it
    groups,
    helpers,
    child_processes,
    imports,
    kernels,
    meta_tensors,
    parking,
    races,
    replicas,
    rpc,
    shortcut,
    work,
)


def open_seams(*namespaces: Namespace) -> Patches:
    """Code that belongs to no rank notices nothing. Closing the result puts everything back."""
    patches = Patches()
    try:
        patches.enter_context(_ALIASES.swapped([vars(sys.modules["__main__"]), *namespaces]))
        for seam in _SEAMS:
            seam.install(patches)
        gpus.offer(patches, namespaces)
        # torch's default under torchrun, and OpenMP's threads do not survive a fork.
        patches.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        patches.set(sys, "excepthook", sys.excepthook)  # init_process_group wraps it
    except BaseException:
        patches.close()
        raise
    return patches


def keep_to_one_thread(patches: Patches) -> None:
    """In a fork of a process that has used OpenMP, a second thread would hang the rank."""
    patches.wrap(torch, "set_num_threads", _one_thread)


def _one_thread(set_threads: Callable[[int], None], wanted: int) -> None:
    set_threads(min(wanted, 1))


def can_fork_this_process() -> bool:
    """CUDA's state, and the autograd threads that serve a device, do not survive a fork."""
    return not torch.backends.cuda.is_built() or inspect.unwrap(torch.cuda.device_count)() == 0
