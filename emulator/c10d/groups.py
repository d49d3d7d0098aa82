"""Creating process groups: torch's own code runs, with emulated backends where its own would be."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from emulator.backends import versions
from emulator.backends.nccl.rules import NO_GPUS
from emulator.c10d import torch_groups
from emulator.c10d.backends import Backend, attach, backend_of, backends_of, creating
from emulator.c10d.faults.injector import injector_of
from emulator.c10d.gloo.process_group import ProcessGroupGloo
from emulator.c10d.streamed import nccl_options
from emulator.c10d.streamed.nccl2_backend import ProcessGroupNCCL2, ProcessGroupNCCLLazy
from emulator.c10d.streamed.nccl_backend import ProcessGroupNCCL
from emulator.c10d.streamed.ucc_backend import ProcessGroupUCC
from emulator.c10d.wrapper import _ProcessGroupWrapper
from emulator.comm.protocol import Notice
from emulator.cuda.devices import gpus_here
from emulator.runtime.patches import Patches, StandIn
from emulator.runtime.rank import Rank, current, is_ready_to_emulate, own_rank, summon

_c10d: Any = torch._C._distributed_c10d
_EMULATED = {*versions.BACKEND_NAMES, "undefined"}
# By the names that the installed torch has for them, in a build with every backend.
_STAND_INS: dict[str, type[Backend]] = {
    it.__name__: it
    for it in (ProcessGroupGloo, ProcessGroupNCCL, ProcessGroupUCC, _ProcessGroupWrapper)
}
if not versions.lack_of(versions.NCCL2):
    _STAND_INS |= {it.__name__: it for it in (ProcessGroupNCCL2, ProcessGroupNCCLLazy)}
    if versions.lack_of(versions.LEGACY):
        _STAND_INS["ProcessGroupNCCL"] = ProcessGroupNCCL2


def _is_emulated(backend: object) -> bool:
    return Backend in type(backend).__mro__


def _register_backend(register: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    if len(args) != 3 or not _is_emulated(backend := args[2]):
        register(group, *args, **kwargs)
    elif backend.group.backend != "nccl":
        attach(group, args[0].type, backend)
    else:
        for device_type in ("cpu", "cuda") if backend.takes_cpu else ("cuda",):
            attach(group, device_type, backend)


def _set_default_backend(real: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    if not backends_of(group):
        real(group, *args, **kwargs)


def _get_backend(get: Callable[..., object], group: Any, device: torch.device) -> object:
    real = get(group, device)  # raises for a device that the group does not serve
    return backends_of(group).get(device.type, real)


def _to_the_default(name: str) -> Callable[..., Any]:
    def around(method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        if backend := backend_of(group):
            return getattr(backend, name)(*args, **kwargs)
        return method(group, *args, **kwargs)

    return around


def _library(method: Callable[..., str], group: Any) -> str:
    """A group has one name for all of NCCL's backends."""
    return backend.group.backend if (backend := backend_of(group)) else method(group)


def _to_the_device(name: str) -> Callable[..., Any]:
    def around(method: Callable[..., Any], group: Any, device_type: torch.device) -> Any:
        if backends_of(group):
            return getattr(group._get_backend(device_type), name)()
        return method(group, device_type)

    return around


def _to_all(name: str) -> Callable[..., Any]:
    def around(method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        for backend in (backends := dict.fromkeys(backends_of(group).values())):
            getattr(backend, name)(*args, **kwargs)
        return None if backends else method(group, *args, **kwargs)

    return around


def _merge(method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    if backends_of(group):
        own_rank("merging groups").refuse("ProcessGroup.merge_remote_group")
    return method(group, *args, **kwargs)


def _split_group(method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    return (_split if backends_of(group) else method)(group, *args, **kwargs)


def _split(
    parent: Any,
    ranks: Sequence[int],
    timeout: timedelta | None = None,
    opts: Any = None,
    group_name: str | None = None,
    group_desc: str | None = None,
    device_types: Sequence[torch.device] | None = None,
) -> dist.ProcessGroup | None:
    rank, backends = own_rank("splitting a group"), backends_of(parent)
    wanted = list(backends) if device_types is None else [device.type for device in device_types]
    sources = {kind: getattr(backends[kind], "wrapped_pg", backends[kind]) for kind in wanted}
    nccl = next((it for it in sources.values() if isinstance(it, ProcessGroupNCCL)), None)
    on_gloo = [kind for kind, it in sources.items() if isinstance(it, ProcessGroupGloo)]
    if not all(it.supports_splitting for it in sources.values()):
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
    seat = positions.index(parent.rank()), len(positions)
    group: Any = dist.ProcessGroup(store, *seat)
    with creating(rank, name, source.members_at(positions)):
        if on_gloo:
            gloo = ProcessGroupGloo(dist.PrefixStore("cpu/", store), *seat, timeout)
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


def _backend_for(rank: Rank, request: torch_groups.Request) -> dist.Backend:
    backend = torch_groups.backend_for(rank.job, request)
    if backend == "undefined" and torch.accelerator.current_accelerator():
        # Unlike torch's, this serves the CPU too, as a program written on a laptop expects.
        has_gpus = torch.cuda.is_available() and rank.job.gpus
        return dist.Backend("cpu:gloo,cuda:nccl" if has_gpus else "cpu:gloo")
    names = torch_groups.backend_names(backend)
    for other in names - _EMULATED - {"fake"}:
        rank.refuse(f"the {other} backend; `--backend gloo` runs the program on Gloo instead")
    if lacks := [lack for name in sorted(names) if (lack := versions.lack_of(name))]:
        rank.tell(Notice(f"{lacks[0]}."))  # torch raises next, and gives no reason
    elif not (names.isdisjoint(versions.NCCL_NAMES) or rank.job.gpus):
        raise ValueError(NO_GPUS)
    return backend


def _new_group(request: torch_groups.Request, create: Callable[..., Any]) -> Any:
    is_ours = not torch_groups.backend_names(request.backend).isdisjoint(_EMULATED)
    if (summon() if is_ours else current()) is None:
        return create(request.backend, request.timeout)
    rank = own_rank("creating a process group")
    if injector := injector_of(rank):
        injector.connecting()
    backend = _backend_for(rank, request)
    torch_groups.announce(rank, request)
    with creating(
        rank, request.name, request.members, not dist.is_initialized(), request.description
    ):
        return create(backend, request.timeout)


def _has_nccl(real: Callable[[], bool]) -> bool:
    return gpus_here() is not None or real()


def _has_ucc(real: Callable[[], bool]) -> bool:
    return is_ready_to_emulate() or real()


def _backend_options(real: Callable[[], Any]) -> Any:
    """Since torch 2.14 they hold the parent of a split, and take only a C++ backend for that."""
    return types.SimpleNamespace() if current() else real()


def _attach_flight_recorder(attach: Callable[..., None], group: Any, *args: Any) -> None:
    """torch's hook would ask a Work for what only a C++ one has. `--dumps` writes the dumps."""
    if not backends_of(group):
        attach(group, *args)


ALIASES = [
    *((it.real, it) for it in dict.fromkeys(_STAND_INS.values()) if it.real is not None),
    (dist.is_nccl_available, StandIn(dist.is_nccl_available, _has_nccl)),
    (dist.is_ucc_available, StandIn(dist.is_ucc_available, _has_ucc)),
]

_DEFAULTS_OWN = "_get_sequence_number_for_group", "_set_sequence_number_for_group"
# Not every torch has them all.
_GROUP_METHODS: dict[str, Callable[..., Any]] = {
    "_register_backend": _register_backend,
    "_set_default_backend": _set_default_backend,
    "_get_backend": _get_backend,
    "get_backend": _get_backend,
    "split_group": _split_group,
    "merge_remote_group": _merge,
    "name": _library,
    "_get_backend_name": _library,
    "_add_ephemeral_timeout": _to_all("_add_ephemeral_timeout"),
    **{name: _to_the_default(name) for name in _DEFAULTS_OWN},
    **{name: _to_the_device(name) for name in ("_start_coalescing", "_end_coalescing")},
    **{name: _to_all(name) for name in ("set_timeout", "abort", "shutdown")},
}


def install(patches: Patches) -> None:
    torch_groups.around_creation(patches, _new_group)
    for name, stand_in in _STAND_INS.items():
        for module in (dist, distributed_c10d, _c10d) if stand_in.real is None else ():
            patches.set(module, name, stand_in)
    if not versions.lack_of(versions.LEGACY) and "NCCL" not in dist.Backend._plugins:
        # torch reads TORCH_DIST_USE_NCCL2 once in a process, and the next run may set another.
        patches.callback(dist.Backend._plugins.pop, "NCCL", None)
    if hasattr(distributed_c10d, "_maybe_attach_flight_recorder"):
        patches.wrap(distributed_c10d, "_maybe_attach_flight_recorder", _attach_flight_recorder)
    patches.set(distributed_c10d, "default_pg_nccl_timeout", nccl_options.DEFAULT_TIMEOUT)
    patches.wrap(distributed_c10d, "_DistributedBackendOptions", _backend_options)
    for name, around in _GROUP_METHODS.items():
        if hasattr(dist.ProcessGroup, name):
            patches.wrap(dist.ProcessGroup, name, around)
