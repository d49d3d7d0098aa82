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
from emulator.c10d import torch_groups
from emulator.c10d.faults.injector import injector_of
from emulator.c10d.pending_ops import GroupState
from emulator.c10d.plans import GroupRank
from emulator.diagnosis import wording
from emulator.model.trace.records import GroupSpec
from emulator.model.units import from_seconds
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from emulator.runtime.rank import driving
from hwmode.rank.real_rank import RealRank
from hwmode.rank.stores import home_of
from hwmode.record import entries
from hwmode.requirements import missing_backend, missing_gpus

_numbers = itertools.count()


def available_backends() -> tuple[str, ...]:
    known = (name for name in versions.BACKEND_NAMES if not versions.lack_of(name))
    return tuple(it for it in known if getattr(dist, f"is_{versions.library_of(it)}_available")())


def lack_here(backend: str | None, gpus: int = 0) -> str | None:
    """What this machine lacks for certain, however many ranks there are."""
    if backend and (lack := missing_backend(backend, available_backends(), torch.__version__)):
        return lack
    count, needed = torch.cuda.device_count(), max(gpus, backend in versions.NCCL_NAMES)
    lack = f"the run needs {wording.count(needed, 'GPU')}, and this machine has {count or 'none'}"
    return lack if count < needed else None


def _lack(backend: str) -> str | None:
    for name in set(versions.BACKEND_NAMES) & torch_groups.backend_names(backend):
        if lack := missing_backend(name, available_backends(), torch.__version__):
            return lack
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if name in versions.NCCL_NAMES and gpus < ranks:
            return missing_gpus(name, ranks, gpus)
    return None


def _create(rank: RealRank, request: torch_groups.Request, create: Callable[..., Any]) -> Any:
    if injector := injector_of(rank):
        injector.connecting()
    backend = torch_groups.backend_for(rank.job, request)
    if lack := _lack(backend):
        rank.pipe.tell(entries.MissingRequirement(lack))
    torch_groups.announce(rank, request)
    timeout = rank.scaled(request.timeout)
    if request.position is None:
        return create(backend=backend, timeout=timeout)
    home, number = home_of(request.store), next(_numbers)
    enrolment = GroupSpec(
        0,
        f"{home.prefix}{request.name}/",
        request.name,
        request.position,
        request.size,
        request.members,
        not dist.is_initialized(),
    )
    patience = from_seconds(request.timeout.total_seconds()) if request.timeout else 0
    joins = entries.WaitForGroup(number, home.store, enrolment, capture_site(), backend, patience)
    with rank.blocked(joins):
        group, store = create(backend=backend, timeout=timeout)
    if driving():
        torch_groups.register(
            group, GroupState(number, GroupRank(request.position, request.size), 0)
        )
        weakref.finalize(group, rank.pipe.tell, entries.GroupLeft(number)).atexit = False
    return group, store


def _set_timeout(rank: RealRank, real: Callable[..., None], group: Any, timeout: Any) -> None:
    real(group, rank.scaled(timeout))


def install(patches: Patches, rank: RealRank) -> None:
    torch_groups.around_creation(patches, functools.partial(_create, rank))
    if hasattr(dist.ProcessGroup, "set_timeout"):
        patches.wrap(dist.ProcessGroup, "set_timeout", functools.partial(_set_timeout, rank))
