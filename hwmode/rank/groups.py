"""Creating real groups: the job's backend, a scaled timeout, and a record of who joined what."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from emulator.backends import versions
from emulator.backends.registry import BACKEND_NAMES, backend_named, traits_of
from emulator.c10d import torch_groups
from emulator.client.pending_ops import GroupState
from emulator.diagnosis import wording
from emulator.model.trace.rendezvous import GroupSpec
from emulator.model.units import from_seconds
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from hwmode.network.addresses import socket_variables
from hwmode.rank.real_rank import RealRank
from hwmode.rank.stores import location_of
from hwmode.record import entries
from hwmode.requirements import missing_backend, missing_gpus
from hwmode.ucc import process_group as ucc

_group_ids = itertools.count()


def available_backends() -> tuple[str, ...]:
    return tuple(name for name in BACKEND_NAMES if not versions.lack_of(name) and _is_built(name))


def _is_built(name: str) -> bool:
    is_available = getattr(dist, f"is_{backend_named(name).traits.name}_available", None)
    return is_available is not None and bool(is_available())


def _needs_gpus(backend: str | None) -> bool:
    return (traits := traits_of(backend)) is not None and traits.needs_gpus


def lack_here(backend: str | None, gpus: int = 0) -> str | None:
    """Returns what this machine lacks for certain, however many ranks there are."""
    if backend and (lack := missing_backend(backend, available_backends(), torch.__version__)):
        return lack
    count, needed = torch.cuda.device_count(), max(gpus, 1 if _needs_gpus(backend) else 0)
    lack = f"the run needs {wording.count(needed, 'GPU')}, and this machine has {count or 'none'}"
    return lack if count < needed else None


def _lack_for_this_world(backend: str) -> str | None:
    for name in torch_groups.backend_names(backend).intersection(BACKEND_NAMES):
        if lack := missing_backend(name, available_backends(), torch.__version__):
            return lack
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if _needs_gpus(name) and gpus < ranks:
            return missing_gpus(name, ranks, gpus)
    return None


def _create(rank: RealRank, request: torch_groups.GroupRequest, create: Callable[..., Any]) -> Any:
    if not rank.is_in_a_fork and (faults := rank.faults):
        rank.run(faults.while_connecting())
    backend = torch_groups.backend_for(rank.job, request)
    if lack := _lack_for_this_world(backend):
        rank.record(entries.MissingRequirement(lack))
    torch_groups.record_new_group(rank, request)
    if rank.address_of_stores:  # in a namespace, an interface that the program named is no use
        os.environ.update(socket_variables(rank.index, torch.cuda.device_count() > 0))
    timeout = rank.scaled(request.timeout)
    if request.position is None:
        return create(backend=backend, timeout=timeout)
    location, group_id = location_of(request.store), next(_group_ids)
    prefix, is_default = f"{location.prefix}{request.name}/", not dist.is_initialized()
    spec = GroupSpec(
        0, prefix, request.name, request.position, request.size, request.members, is_default
    )
    unscaled = from_seconds(request.timeout.total_seconds()) if request.timeout else 0
    about = capture_site(), backend, unscaled, torch.cuda.device_count() > 0
    wait = entries.WaitForGroup(group_id, location.store, spec, *about)
    with rank.blocked(wait):
        group, store = create(backend=backend, timeout=timeout)
    if not rank.is_in_a_fork:
        torch_groups.register(group, GroupState(group_id))
        weakref.finalize(group, rank.record, entries.GroupLeft(group_id)).atexit = False
    return group, store


def install(patches: Patches, rank: RealRank) -> None:
    ucc.install(patches)
    torch_groups.around_creation(patches, functools.partial(_create, rank))
    if hasattr(dist.ProcessGroup, "set_timeout"):
        patches.wrap(dist.ProcessGroup, "set_timeout", rank.around_set_timeout)
