"""Installing every patch that a run needs in torch and the standard library."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch

from emulator.c10d import (
    ddp_logging,
    debug_level,
    groups,
    kernels,
    meta_tensors,
    param_comms,
    replicas,
    rpc,
    set_up_calls,
)
from emulator.c10d.stores import holders as store_holders
from emulator.c10d.stores import kinds as stores
from emulator.c10d.tensors import premul_factor, races
from emulator.c10d.training import context as training
from emulator.c10d.training import memory_kinds
from emulator.c10d.works import futures
from emulator.cuda import seam as gpus
from emulator.hosts import signal_handlers
from emulator.hosts.attached import helper, helper_waits
from emulator.hosts.process.preload.torch_imports import import_all
from emulator.runtime import (
    blocking_calls,
    clock,
    compiling,
    control_flow,
    exits,
    externals,
    function_modes,
    import_hooks,
)
from emulator.runtime.children import processes, startup_hook
from emulator.runtime.debugging import debugger
from emulator.runtime.files import times
from emulator.runtime.files.overlay import calls as overlay_calls
from emulator.runtime.patches import Aliases, Namespace, Patches
from emulator.runtime.seeding import random_state
from emulator.runtime.threads import event_loops, interruptions, life_cycle, locks, relays

_ALIASES = Aliases(
    pair
    for seam in (clock, debug_level, exits, groups, blocking_calls, set_up_calls, stores)
    for pair in seam.ALIASES
)
_SEAMS = (
    clock,
    compiling,
    control_flow,
    ddp_logging,
    debug_level,
    debugger,
    random_state,
    times,
    externals,
    function_modes,
    startup_hook,  # before `groups`, whose wrappers must be the outer ones
    helper,
    groups,
    rpc,
    stores,
    store_holders,
    life_cycle,
    locks,
    relays,
    event_loops,
    interruptions,
    processes,
    import_hooks,
    kernels,
    meta_tensors,
    blocking_calls,
    helper_waits,  # after `blocking_calls`, whose wrappers must be the inner ones
    races,
    replicas,
    training,
    futures,
    signal_handlers,
)


def open_seams(*namespaces: Namespace) -> Patches:
    """Closing the result restores everything. Code that belongs to no rank is unaffected."""
    patches = Patches()
    try:
        patches.enter_context(_ALIASES.swapped([vars(sys.modules["__main__"]), *namespaces]))
        for seam in _SEAMS:
            seam.install(patches)
        with_gpus = premul_factor.install, param_comms.install, memory_kinds.install
        gpus.enable_virtual_gpus(patches, namespaces, with_gpus)
        # One thread is the default under torchrun, and OpenMP's threads do not survive a fork.
        patches.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        patches.set(sys, "excepthook", sys.excepthook)  # init_process_group wraps it
    except BaseException:
        patches.close()
        raise
    return patches


def prepare_forks_without_data() -> None:
    """Does once what would cost each rank seconds, and copies of the pages that it touches."""
    import_all(["torch._dynamo"])  # meta kernels import it
    overlay_calls.ALIASES.scan()


def keep_to_one_thread(patches: Patches) -> None:
    """In a fork of a process that has used OpenMP, a second thread would hang the rank."""
    patches.wrap(torch, "set_num_threads", _one_thread)


def _one_thread(set_threads: Callable[[int], None], wanted: int) -> None:
    set_threads(min(wanted, 1))


def can_fork_this_process() -> bool:
    """CUDA's state, and the autograd threads that serve a device, do not survive a fork."""
    return not torch.backends.cuda.is_built() or gpus.count_real_gpus() == 0
