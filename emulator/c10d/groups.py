"""Creating process groups: torch's own code runs, with emulated backends where its own would be."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from emulator.backends import versions
from emulator.backends.nccl.rules import NO_GPUS
from emulator.backends.registry import BACKEND_NAMES, BACKENDS, DEFAULT_BACKEND, traits_of
from emulator.c10d import module_functions, python_backends, torch_groups
from emulator.c10d.process_groups.base import BackendStandIn, creating
from emulator.c10d.process_groups.generic import register_with_torch
from emulator.c10d.process_groups.gloo import ProcessGroupGloo
from emulator.c10d.process_groups.nccl import ProcessGroupNCCL
from emulator.c10d.process_groups.nccl2 import ProcessGroupNCCL2, ProcessGroupNCCLLazy
from emulator.c10d.process_groups.splitting import split_group
from emulator.c10d.process_groups.ucc import ProcessGroupUCC
from emulator.c10d.process_groups.wrapper import _ProcessGroupWrapper
from emulator.c10d.python_backends import backends_of
from emulator.c10d.works.completion_hook import WorkInfo
from emulator.comm.protocol import Notice
from emulator.cuda.devices import current_gpus
from emulator.runtime.current_rank import current, is_ready_to_emulate, own_rank, summon
from emulator.runtime.patches import Patches, StandIn
from emulator.runtime.rank import Rank

_Method = Callable[..., Any]

_c10d: Any = torch._C._distributed_c10d
_EMULATED = {*BACKEND_NAMES, "undefined"}
_WITHIN_A_PROCESS = {"fake", "threaded"}  # torch's backends for tests, which reach no other rank
_WITH_A_CLASS_IN_TORCH = ProcessGroupGloo, ProcessGroupNCCL, ProcessGroupUCC
# By the names that the installed torch has for them, in a build with every backend.
_STAND_INS: dict[str, type[BackendStandIn]] = {
    stand_in.__name__: stand_in for stand_in in (*_WITH_A_CLASS_IN_TORCH, _ProcessGroupWrapper)
}
if not versions.lack_of(versions.NCCL2):
    _STAND_INS["ProcessGroupNCCL2"] = ProcessGroupNCCL2
    _STAND_INS["ProcessGroupNCCLLazy"] = ProcessGroupNCCLLazy
    if versions.lack_of(versions.LEGACY):
        _STAND_INS["ProcessGroupNCCL"] = ProcessGroupNCCL2


def _split_group(method: _Method, group: Any, *args: Any, **kwargs: Any) -> Any:
    return (split_group if backends_of(group) else method)(group, *args, **kwargs)


def _backend_for(rank: Rank, request: torch_groups.GroupRequest) -> dist.Backend:
    backend = torch_groups.backend_for(rank.job, request)
    if backend == "undefined" and torch.accelerator.current_accelerator():
        # Unlike torch's choice, this serves the CPU too, as a program written on a laptop expects.
        devices = f"cpu:{DEFAULT_BACKEND.traits.name}"
        if torch.cuda.is_available() and rank.job.gpus:
            devices += f",cuda:{ProcessGroupNCCL.policy.traits.name}"
        return dist.Backend(devices)
    names = torch_groups.backend_names(backend)
    for other in names - _EMULATED - _WITHIN_A_PROCESS:
        rank.refuse(f"the {other} backend; `--backend gloo` runs the program on Gloo instead")
    if "threaded" in names:
        rank.tell(Notice("torch's threaded backend ran as it is, so its calls were not compared."))
    if lacks := [lack for name in sorted(names) if (lack := versions.lack_of(name))]:
        rank.tell(Notice(f"{lacks[0]}."))  # torch raises next, and gives no reason
    elif not rank.job.gpus and any(
        traits and traits.needs_gpus for traits in map(traits_of, names)
    ):
        raise ValueError(NO_GPUS)
    return backend


def _new_group(request: torch_groups.GroupRequest, create: Callable[..., Any]) -> Any:
    is_emulated = not torch_groups.backend_names(request.backend).isdisjoint(_EMULATED)
    if (summon() if is_emulated else current()) is None:
        return create(request.backend, request.timeout)
    rank = own_rank("creating a process group")
    if faults := rank.faults:
        rank.run(faults.while_connecting())
    backend, is_default = _backend_for(rank, request), not dist.is_initialized()
    torch_groups.record_new_group(rank, request)
    with creating(rank, request.name, request.members, is_default, request.description):
        return create(backend, request.timeout)


def _has_nccl(real: Callable[[], bool]) -> bool:
    return current_gpus() is not None or real()


def _has_ucc(real: Callable[[], bool]) -> bool:
    return is_ready_to_emulate() or real()


def _backend_options(real: Callable[[], Any]) -> Any:
    """Since torch 2.14 the options hold the parent of a split, which must be a C++ backend."""
    return types.SimpleNamespace() if current() else real()


ALIASES = [
    *module_functions.ALIASES,
    *([(_c10d.WorkInfo, WorkInfo)] if hasattr(_c10d, "WorkInfo") else []),
    *((each.real, each) for each in dict.fromkeys(_STAND_INS.values()) if each.real is not None),
    (dist.is_nccl_available, StandIn(dist.is_nccl_available, _has_nccl)),
    (dist.is_ucc_available, StandIn(dist.is_ucc_available, _has_ucc)),
]


def install(patches: Patches) -> None:
    torch_groups.around_creation(patches, _new_group)
    for name, stand_in in _STAND_INS.items():
        if stand_in.real is None:  # `ALIASES` replaces those that this build of torch has
            for module in (dist, distributed_c10d, _c10d):
                patches.set(module, name, stand_in)
    with_a_class = {stand_in.policy.traits for stand_in in _WITH_A_CLASS_IN_TORCH}
    for backend in BACKENDS:
        if backend.traits not in with_a_class:
            register_with_torch(patches, backend.call_policy)
    if not versions.lack_of(versions.LEGACY) and "NCCL" not in dist.Backend._plugins:
        # torch reads TORCH_DIST_USE_NCCL2 once in a process, and the next run may set another.
        patches.callback(dist.Backend._plugins.pop, "NCCL", None)
    module_functions.install(patches)
    patches.wrap(distributed_c10d, "_DistributedBackendOptions", _backend_options)
    python_backends.install(patches)
    patches.wrap(dist.ProcessGroup, "split_group", _split_group)
