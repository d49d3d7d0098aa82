"""torch's process groups, emulated or real: where they are made, and what is known of each."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import distributed_c10d

from emulator.backends.registry import backend_named
from emulator.client.pending_ops import GroupState
from emulator.model.faults.fault import DEFAULT_GROUP
from emulator.model.job import Job
from emulator.model.trace.rank_events import NewGroupCall
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase

_states: dict[int, GroupState] = {}  # by the address of torch's ProcessGroup


def register(group: Any, state: GroupState) -> None:
    if (address := group._id()) not in _states:
        weakref.finalize(group, _states.pop, address, None).atexit = False
    _states[address] = state


def state_of(group: Any) -> GroupState | None:
    return _states.get(group._id())


def members_and_name(group: dist.ProcessGroup) -> tuple[tuple[int, ...], str]:
    """Returns the two ways in which a fault's trigger can pick a group."""
    try:
        members = tuple(sorted(dist.get_process_group_ranks(group)))
    except (KeyError, ValueError):  # the group was built directly, or has been destroyed
        members = ()
    return members, DEFAULT_GROUP if group is dist.group.WORLD else group.group_desc


def backend_names(backend: str) -> set[str]:
    """Returns the names in a string such as "cpu:gloo,cuda:nccl"."""
    return {part.rpartition(":")[2] for part in backend.split(",")}


class GroupRequest(NamedTuple):
    """What init_process_group and new_group ask of torch's helper, on members and others alike."""

    size: int
    position: int | None  # None on a rank that is no member
    members: tuple[int, ...]
    backend: str
    store: dist.Store
    name: str
    timeout: timedelta | None
    description: str


# The second argument really creates the group, given the `backend` and `timeout` to use.
Creator = Callable[[GroupRequest, Callable[..., Any]], Any]


@functools.cache
def _around(creator: Creator) -> Callable[..., Any]:
    def around(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        size, position, members, backend, store, name, *rest = args

        def proceed(backend: str, timeout: timedelta | None) -> Any:
            settings = kwargs | {"timeout": timeout}
            return create(size, position, members, backend, store, name, *rest, **settings)

        about = name, kwargs.get("timeout"), kwargs.get("group_desc") or "undefined"
        request = GroupRequest(size, position, tuple(members), backend, store, *about)
        return creator(request, proceed)

    return around


def around_creation(patches: Patches, creator: Creator) -> None:
    patches.wrap(distributed_c10d, "_new_process_group_helper", _around(creator))


def backend_for(job: Job, request: GroupRequest) -> dist.Backend:
    """The job's backend is that of a script's default group, and so of groups that name none.

    The default backend also takes the place of any other, for a script or where there are no GPUs.
    """
    if job.backend is None:
        return dist.Backend(request.backend)
    is_for_all = backend_named(job.backend).traits.is_default and (job.is_script or not job.gpus)
    is_overridden = is_for_all or (job.is_script and not dist.is_initialized())
    return dist.Backend(job.backend if is_overridden else request.backend)


def record_new_group(rank: RankBase, request: GroupRequest) -> None:
    world = state_of(dist.group.WORLD) if dist.is_initialized() else None
    # Groups that only their members create are named by a hash, and not by a count.
    if world is not None and request.name.isdecimal():
        is_member = request.position is not None
        about = world.id, request.name, request.members, is_member
        rank.tell(NewGroupCall(*about, capture_site(), request.description))
