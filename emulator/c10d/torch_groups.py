"""torch's process groups, emulated or real: where they are made, and what is known of each."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from emulator.c10d.pending_ops import GroupState
from emulator.model.job import Job
from emulator.model.trace.records import NewGroup
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank

# By the address of torch's ProcessGroup.
_states: dict[int, GroupState] = {}


def register(group: Any, state: GroupState) -> None:
    if (address := group._id()) not in _states:
        weakref.finalize(group, _states.pop, address, None).atexit = False
    _states[address] = state


def state_of(group: Any) -> GroupState | None:
    return _states.get(group._id())


def backend_name(group: Any, device: torch.device) -> str:
    """Of a real group, for tensors on this device."""
    try:
        return str(group._get_backend(device).name())
    except RuntimeError:
        return ""


def backend_names(backend: str) -> set[str]:
    """Of a string such as "cpu:gloo,cuda:nccl"."""
    return {part.rpartition(":")[2] for part in backend.split(",")}


class Request(NamedTuple):
    """What init_process_group and new_group ask of torch's helper, on members and others alike."""

    size: int
    position: int | None
    members: tuple[int, ...]
    backend: str
    store: dist.Store
    name: str
    timeout: timedelta | None
    description: str


# Its second argument creates the group, given the `backend` and `timeout` to use.
Creator = Callable[[Request, Callable[..., Any]], Any]


@functools.cache
def _around(creator: Creator) -> Callable[..., Any]:
    def around(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        size, position, members, backend, store, name, *rest = args

        def proceed(backend: str, timeout: timedelta | None) -> Any:
            settings = kwargs | {"timeout": timeout}
            return create(size, position, members, backend, store, name, *rest, **settings)

        timeout, description = kwargs.get("timeout"), kwargs.get("group_desc") or "undefined"
        return creator(
            Request(size, position, tuple(members), backend, store, name, timeout, description),
            proceed,
        )

    return around


def around_creation(patches: Patches, creator: Creator) -> None:
    patches.wrap(distributed_c10d, "_new_process_group_helper", _around(creator))


def backend_for(job: Job, request: Request) -> dist.Backend:
    """The job's backend is the default group's, and so that of groups which name none.

    Gloo also takes the place of any other for a script, or where there are no GPUs.
    """
    is_for_all = job.backend == "gloo" and (job.is_script or not job.gpus)
    is_overridden = job.backend and (is_for_all or (job.is_script and not dist.is_initialized()))
    return dist.Backend(job.backend if is_overridden and job.backend else request.backend)


def announce(rank: Rank, request: Request) -> None:
    world = state_of(dist.group.WORLD) if dist.is_initialized() else None
    # Groups that only their members create are named by a hash, not by a count.
    if world is not None and request.name.isdecimal():
        is_member = request.position is not None
        rank.tell(NewGroup(world.id, request.name, request.members, is_member, capture_site()))
