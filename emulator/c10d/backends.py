"""What the emulated backends share, and which of them serves each of torch's groups."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from emulator.c10d import torch_groups
from emulator.c10d.invocations import Invocation
from emulator.c10d.pending_ops import GroupState, abandon
from emulator.c10d.plans import GroupRank
from emulator.c10d.stores import locate
from emulator.c10d.work import Work
from emulator.model.trace.records import GroupSpec
from emulator.model.units import from_seconds
from emulator.runtime.rank import Rank, current, own_rank

_c10d: Any = torch._C._distributed_c10d
# Not GLOO or NCCL: C++ code that is told so casts the backend to the real class.
_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM
_real_register = dist.ProcessGroup._register_backend
_real_get = dist.ProcessGroup._get_backend
_real_set_default = dist.ProcessGroup._set_default_backend

# By the address of torch's ProcessGroup, and then by the type of device.
_backends: dict[int, dict[str, Backend]] = {}


def backends_of(group: Any) -> dict[str, Backend]:
    return _backends.get(group._id()) or {}


def backend_of(group: Any) -> Backend | None:
    """The group's default. Of two, that is the one for GPUs."""
    own = _backends.get(group._id())
    return (own.get("cuda") or own["cpu"]) if own else None


def _placeholder(group: Any, backend: Backend, served: dict[str, Backend] | None) -> Any:
    """torch wants a C++ backend. Anything that reaches this one has got past the emulation."""
    if served:  # it allows a group only one of a type
        return _real_get(group, torch.device(next(iter(served))))
    options = _c10d.FakeProcessGroup.Options()
    options.error_on_collective = True
    return _c10d.FakeProcessGroup._create_internal(backend.rank(), backend.size(), options)


def attach(group: Any, device_type: str, backend: Backend) -> None:
    served = _backends.get(address := group._id())
    _real_register(group, torch.device(device_type), _CUSTOM, _placeholder(group, backend, served))
    _real_set_default(group, _CUSTOM)
    torch_groups.register(group, backend.group)
    if served is None:
        weakref.finalize(group, _backends.pop, address, None).atexit = False
    _backends.setdefault(address, {})[device_type] = backend


class Creation:
    """What `new_group` knows of the group that it is making, and the backend is not told."""

    def __init__(self, rank: Rank) -> None:
        self.name, self.description = "unnamed", "undefined"
        self.members: tuple[int, ...] = ()
        self.is_default = False
        self.split: tuple[int, int] | None = None  # as in `Enrol`


@contextlib.contextmanager
def creating(
    rank: Rank,
    name: str,
    members: tuple[int, ...],
    is_default: bool = False,
    description: str = "undefined",
) -> Iterator[None]:
    made = rank.part(Creation)
    made.name, made.description = name, description
    made.members, made.is_default = members, is_default
    try:
        yield
    finally:
        Creation.__init__(made, rank)


class _StandInType(type):
    """Outside a rank, a stand-in is the real class, where the installed torch has one."""

    real: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_real = current() is None and cls.real is not None
        return cls.real(*args, **kwargs) if is_real else super().__call__(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or isinstance(instance, cls.real or ())


class Backend(metaclass=_StandInType):
    """Takes the place of one of torch's C++ backends. Calls reach it through the kernels."""

    real: ClassVar[Any] = None
    NAME: ClassVar[str]
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_time_estimate = False
    allows_the_shortcut = False

    group: GroupState
    options: Any

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.owner = own_rank("creating a process group")
        self.store: Any = store  # a TCPStore's server lives as long as this does
        self._direct: dist.ProcessGroup | None = None
        made = self.owner.part(Creation)
        where = locate(store)
        self.enrolment = GroupSpec(*where, made.name, rank, size, made.members, made.is_default)

    def _joined(self, group: int, timeout: timedelta) -> None:
        seat = GroupRank(self.enrolment.position, self.enrolment.size)
        self.group = GroupState(group, seat, from_seconds(timeout.total_seconds()), self.NAME)
        chore = functools.partial(abandon, self.owner, self.group)
        weakref.finalize(self, self.owner.chores.append, chore).atexit = False

    def issue(self, call: Invocation, gpu: int | None) -> Work | None:
        """`gpu` is the virtual device of the call's tensors."""
        raise NotImplementedError

    def rank(self) -> int:
        return self.group.seat.position

    def size(self) -> int:
        return self.group.seat.size

    def members_at(self, positions: Sequence[int]) -> tuple[int, ...]:
        declared = self.enrolment.declared
        return tuple(declared[at] if declared else at for at in positions)

    def name(self) -> str:
        return self.NAME

    def _get_backend_name(self) -> str:
        return self.name()

    def set_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout
        self.group.timeout = from_seconds(timeout.total_seconds())

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.set_timeout(timeout)

    def _set_sequence_number_for_group(self) -> None:
        """Every backend's starts at zero."""

    def _get_sequence_number_for_group(self) -> int:
        return self.group.collectives + self.group.messages

    def _start_coalescing(self) -> None:
        raise RuntimeError(f"Backend {self.NAME} does not implement startCoalescing")

    def _end_coalescing(self) -> Work | None:
        raise RuntimeError(f"Backend {self.NAME} does not implement endCoalescing")

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def abort(self) -> None:
        """Only NCCL does anything here."""

    def shutdown(self) -> None:
        """Likewise."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Likewise."""

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        """Likewise."""

    def __getattr__(self, name: str) -> Any:
        """A backend's collectives take the same arguments as a group's."""
        if name.startswith("__") or not hasattr(_c10d.Backend, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if not hasattr(dist.ProcessGroup, name):
            self.owner.refuse(f"{type(self).__name__}.{name}")
        if self._direct is None:
            self._direct = dist.ProcessGroup(self.store, self.rank(), self.size())
            for device_type in ("cpu", "cuda"):  # it is for the backend to refuse a device
                attach(self._direct, device_type, weakref.proxy(self))
        found = getattr(self._direct, name)
        return functools.partial(self._call, found) if callable(found) else found

    def _call(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Being bound, this keeps the backend alive where the program has no other hold on it."""
        return method(*args, **kwargs)
