"""Creating process groups: torch's own code runs, with an emulated backend where Gloo would be."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from emulator.engine.messages import JoinGroup, Notice
from emulator.intercept import torch_groups
from emulator.intercept.flights import GroupState, abandon
from emulator.intercept.injector import injector_of
from emulator.intercept.patches import Patches
from emulator.intercept.plans import Seat
from emulator.intercept.rank import Rank, current, own_rank
from emulator.intercept.sites import capture_site
from emulator.intercept.stores import locate
from emulator.trace.records import Enrolment
from emulator.trace.units import from_seconds

_c10d: Any = torch._C._distributed_c10d
_RealGloo = _c10d.ProcessGroupGloo
_CPU = torch.device("cpu")
# Not GLOO: C++ code that is told so casts the backend to the real class.
_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM
_real_register_backend = dist.ProcessGroup._register_backend

# By the address of torch's ProcessGroup.
_backends: dict[int, ProcessGroupGloo] = {}


def backend_of(group: Any) -> ProcessGroupGloo | None:
    return _backends.get(group._id())


class Creation:
    """What `new_group` knows of the group that it is making, and the backend is not told."""

    def __init__(self, rank: Rank) -> None:
        self.name = "unnamed"
        self.members: tuple[int, ...] = ()
        self.is_default = False


class _GlooType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs) if current() else _RealGloo(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or isinstance(instance, _RealGloo)


class ProcessGroupGloo(metaclass=_GlooType):
    """Connects through the engine. Its collectives go through the emulated kernels."""

    _Options = _RealGloo._Options
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_time_estimate = False

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: Any = dist.default_pg_timeout,
        options: Any = None,
        **newer_options: object,
    ) -> None:
        self.owner = owner = own_rank("creating a process group")
        if not isinstance(options or timeout, timedelta):
            timeout = (options or timeout)._timeout
        if not 0 <= rank < size:
            raise RuntimeError(f"rank < size. {rank} vs {size}")
        self._store = store  # a TCPStore's server lives as long as this does
        self._direct: dist.ProcessGroup | None = None
        self.options = types.SimpleNamespace(backend="gloo", _timeout=timeout)
        made = owner.part(Creation)
        handle, prefix = locate(store)
        enrolment = Enrolment(handle, prefix, made.name, rank, size, made.members, made.is_default)
        patience = from_seconds(timeout.total_seconds())
        group = owner.ask(JoinGroup(enrolment, capture_site(), patience))
        self.group = GroupState(group, Seat(rank, size), patience)
        chore = functools.partial(abandon, owner, self.group)
        weakref.finalize(self, owner.chores.append, chore).atexit = False

    @staticmethod
    def create_device(*args: object, **kwargs: object) -> None:
        own_rank("choosing a network device").refuse("choosing Gloo's network device")

    create_default_device = create_device

    def rank(self) -> int:
        return self.group.seat.position

    def size(self) -> int:
        return self.group.seat.size

    def name(self) -> str:
        return "gloo"

    _get_backend_name = name

    def set_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout
        self.group.timeout = from_seconds(timeout.total_seconds())

    _set_default_timeout = set_timeout

    def _set_sequence_number_for_group(self) -> None:
        """Gloo's starts at zero."""

    def _get_sequence_number_for_group(self) -> int:
        return self.group.collectives + self.group.messages

    def _start_coalescing(self, *device: object) -> None:
        raise RuntimeError("Backend gloo does not implement startCoalescing")

    def __getattr__(self, name: str) -> Any:
        """A backend's collectives take the same arguments as a group's."""
        if name.startswith("__") or not hasattr(_RealGloo, name):
            raise AttributeError(f"'ProcessGroupGloo' object has no attribute {name!r}")
        if self._direct is None:
            self._direct = dist.ProcessGroup(self._store, self.rank(), self.size())
            _attach(self._direct, _CPU, weakref.proxy(self))
        return getattr(self._direct, name)


def _attach(group: Any, device: torch.device, backend: ProcessGroupGloo) -> None:
    # torch wants a C++ backend. Anything that reaches this one has got past the emulation.
    options = _c10d.FakeProcessGroup.Options()
    options.error_on_collective = True
    placeholder = _c10d.FakeProcessGroup._create_internal(backend.rank(), backend.size(), options)
    _real_register_backend(group, device, _CUSTOM, placeholder)
    group._set_default_backend(_CUSTOM)
    torch_groups.register(group, backend.group)
    _backends[group._id()] = backend
    weakref.finalize(group, _backends.pop, group._id(), None).atexit = False


def _register_backend(register: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    if len(args) == 3 and type(args[2]) is ProcessGroupGloo:
        _attach(group, args[0], args[2])
    else:
        register(group, *args, **kwargs)


def _get_backend(get: Callable[..., object], group: Any, device: torch.device) -> object:
    real = get(group, device)  # raises for a device that the group does not serve
    return backend_of(group) or real


def _delegating(name: str) -> Callable[..., Any]:
    def around(method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        if backend := backend_of(group):
            return getattr(backend, name)(*args, **kwargs)
        return method(group, *args, **kwargs)

    return around


def _refusing(what: str) -> Callable[..., Any]:
    def around(method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        if backend_of(group):
            own_rank(what).refuse(what)
        return method(group, *args, **kwargs)

    return around


def _new_group(request: torch_groups.Request, create: Callable[..., Any]) -> Any:
    if current() is None:
        return create(request.backend, request.timeout)
    rank = own_rank("creating a process group")
    if injector := injector_of(rank):
        injector.connecting()
    backend = dist.Backend(rank.job.backend or request.backend)
    for other in torch_groups.backend_names(backend) - _EMULATED_OR_INERT:
        rank.refuse(f"the {other} backend; `--backend gloo` runs the program on Gloo instead")
    if backend == "undefined":
        backend = dist.Backend("cpu:gloo") if torch.accelerator.current_accelerator() else backend
    torch_groups.announce(rank, request)
    made = rank.part(Creation)
    made.name, made.members = request.name, request.members
    made.is_default = not dist.is_initialized()
    try:
        return create(backend, request.timeout)
    finally:
        made.name, made.members, made.is_default = "unnamed", (), False


_EMULATED_OR_INERT = {"gloo", "undefined", "fake"}


def _wrap_for_debugging(
    wrap: Callable[..., Any], wrapped_pg: Any, *args: Any, **kwargs: Any
) -> Any:
    if type(wrapped_pg) is not ProcessGroupGloo:
        return wrap(wrapped_pg, *args, **kwargs)
    notice = "The checks of TORCH_DISTRIBUTED_DEBUG=DETAIL are left out; the diagnosis covers them."
    own_rank("creating a process group").tell(Notice(notice))
    return wrapped_pg


ALIASES = [(_RealGloo, ProcessGroupGloo)]

# Not every torch has them all.
_GROUP_METHODS: dict[str, Callable[..., Any]] = {
    "_register_backend": _register_backend,
    "_get_backend": _get_backend,
    **{name: _refusing(f"ProcessGroup.{name}") for name in ("split_group", "merge_remote_group")},
    **{
        name: _delegating(name)
        for name in (
            "name",
            "set_timeout",
            "_get_backend_name",
            "_get_sequence_number_for_group",
            "_set_sequence_number_for_group",
            "_start_coalescing",
        )
    },
}


def install(patches: Patches) -> None:
    torch_groups.around_creation(patches, _new_group)
    patches.wrap(distributed_c10d, "_create_process_group_wrapper", _wrap_for_debugging)
    for name, around in _GROUP_METHODS.items():
        if hasattr(dist.ProcessGroup, name):
            patches.wrap(dist.ProcessGroup, name, around)
