"""`ProcessGroup.split_group`, whose C++ would cast each backend to the real class."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from emulator.c10d.process_groups.base import creating
from emulator.c10d.process_groups.gloo import ProcessGroupGloo
from emulator.c10d.process_groups.nccl import ProcessGroupNCCL
from emulator.c10d.python_backends import attach, backends_of
from emulator.runtime.current_rank import own_rank


def split_group(
    parent: Any,
    ranks: Sequence[int],
    timeout: timedelta | None = None,
    opts: Any = None,
    group_name: str | None = None,
    group_desc: str | None = None,
    device_types: Sequence[torch.device] | None = None,
) -> dist.ProcessGroup | None:
    """The parameters are torch's. Returns None on a rank that is in no part of the split."""
    rank, backends = own_rank("splitting a group"), backends_of(parent)
    wanted = list(backends) if device_types is None else [device.type for device in device_types]
    sources = {kind: getattr(backends[kind], "wrapped_pg", backends[kind]) for kind in wanted}
    nccl = next((each for each in sources.values() if isinstance(each, ProcessGroupNCCL)), None)
    on_gloo = [kind for kind, each in sources.items() if isinstance(each, ProcessGroupGloo)]
    if not all(each.supports_splitting for each in sources.values()):
        rank.refuse("ProcessGroup.split_group on UCC")
    if nccl is not None:
        if (device := nccl.device_to_split_on()) is None:
            rank.refuse("ProcessGroup.split_group on NCCL without a device_id")
        nccl.perform_nocolor_split(device)
    if parent.rank() not in (positions := list(ranks)):
        return None
    name = group_name or f"{parent.group_name}:split:{positions}"
    source = nccl or sources[wanted[0]]
    timeout = timeout or source.options._timeout
    store = dist.PrefixStore(f"{name}/", source.store)
    rank_and_size = positions.index(parent.rank()), len(positions)
    group: Any = dist.ProcessGroup(store, *rank_and_size)
    with creating(rank, name, source.members_at(positions)):
        if on_gloo:
            gloo = ProcessGroupGloo(dist.PrefixStore("cpu/", store), *rank_and_size, timeout)
            for kind in on_gloo:
                attach(group, kind, gloo)
        if nccl is not None:
            child = nccl.child_of_the_split(store, positions, opts)
            child.set_timeout(timeout)
            for kind in sources.keys() - on_gloo:
                attach(group, kind, child)
    group._set_group_name(name)
    group._set_group_desc(group_desc or f"{parent.group_desc}:split")
    return cast(dist.ProcessGroup, group)
