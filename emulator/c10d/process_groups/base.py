"""What all the stand-ins for torch's backends share, and which of them serves each group."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from emulator.c10d import torch_groups
from emulator.c10d.stores import locate
from emulator.c10d.works.work import BaseWork, nanoseconds
from emulator.client.groups import GroupClient, GroupOptions
from emulator.client.invocation import Invocation
from emulator.client.pending_ops import abandon
from emulator.model.trace.rendezvous import GroupSpec
from emulator.runtime.current_rank import current, own_rank
from emulator.runtime.rank import Rank

_c10d: Any = torch._C._distributed_c10d
# Not GLOO or NCCL: C++ code that is told so casts the backend to the real class.
_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM
_real_register = dist.ProcessGroup._register_backend
_real_get = dist.ProcessGroup._get_backend
_real_set_default = dist.ProcessGroup._set_default_backend

# By the address of torch's ProcessGroup, and then by the type of device.
_backends: dict[int, dict[str, BackendStandIn]] = {}


def backends_of(group: Any) -> dict[str, BackendStandIn]:
    return _backends.get(group._id()) or {}


def backend_of(group: Any) -> BackendStandIn | None:
    """Returns the group's default backend. Of two, that is the one for GPUs."""
    own = _backends.get(group._id())
    return (own.get("cuda") or own["cpu"]) if own else None


def attach(group: Any, device_type: str, backend: BackendStandIn) -> None:
    """torch needs a C++ backend, so it gets a placeholder that raises if any call reaches it."""
    served = _backends.get(address := group._id())
    if served:  # torch allows a group only one backend of each type
        placeholder = _real_get(group, torch.device(next(iter(served))))
    else:
        options = _c10d.FakeProcessGroup.Options()
        options.error_on_collective = True
        create = _c10d.FakeProcessGroup._create_internal
        placeholder = create(backend.rank(), backend.size(), options)
        weakref.finalize(group, _backends.pop, address, None).atexit = False
    _real_register(group, torch.device(device_type), _CUSTOM, placeholder)
    _real_set_default(group, _CUSTOM)
    torch_groups.register(group, backend.group)
    _backends.setdefault(address, {})[device_type] = backend


class NextGroup:
    """What `new_group` knows of the group that it is making, and does not pass to the backend."""

    def __init__(self, rank: Rank) -> None:
        self.reset()

    def reset(self) -> None:
        self.name, self.description = "unnamed", "undefined"
        self.members: tuple[int, ...] = ()
        self.is_default = False
        self.split: tuple[int, int] | None = None  # as in `GroupOptions`


@contextlib.contextmanager
def creating(
    rank: Rank,
    name: str,
    members: tuple[int, ...],
    is_default: bool = False,
    description: str = "undefined",
) -> Iterator[None]:
    group = rank.part(NextGroup)
    group.name, group.description = name, description
    group.members, group.is_default = members, is_default
    try:
        yield
    finally:
        group.reset()


class _BackendMeta(type):
    """Outside a rank, a stand-in acts as the real class, where the installed torch has one."""

    real: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_real = current() is None and cls.real is not None
        return cls.real(*args, **kwargs) if is_real else super().__call__(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or isinstance(instance, cls.real or ())


class BackendStandIn(metaclass=_BackendMeta):
    """Takes the place of one of torch's C++ backends. Calls reach it through the kernels."""

    real: ClassVar[Any] = None
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_time_estimate = False
    group: GroupClient
    options: Any

    def __init__(self, store: dist.Store) -> None:
        self.owner = own_rank("creating a process group")
        self.store: Any = store  # a TCPStore's server lives for as long as this does
        self._own_process_group: dist.ProcessGroup | None = None

    def _group_options(
        self, rank: int, size: int, timeout: timedelta, uid: int = 0
    ) -> GroupOptions:
        known, store = self.owner.part(NextGroup), weakref.proxy(self.store)
        where = locate(self.store)
        spec = GroupSpec(*where, known.name, rank, size, known.members, known.is_default)
        split, known.split = known.split, None
        return GroupOptions(
            spec,
            nanoseconds(timeout),
            store_timeout=lambda: nanoseconds(store.timeout),
            variables=os.environ,
            description=known.description,
            uid=uid,
            split=split,
        )

    def _join(self, group: GroupClient, options: GroupOptions) -> None:
        self.owner.run(group.join(options))
        self.group = group
        close = functools.partial(abandon, self.owner, group)
        weakref.finalize(self, self.owner.deferred.append, close).atexit = False

    def issue(self, call: Invocation, gpu: int | None) -> BaseWork | None:
        """`gpu` is the virtual device of the call's tensors. Torch functions are switched off."""
        raise NotImplementedError

    def describe_to_the_profiler(self, call: Invocation, group: dist.ProcessGroup) -> None:
        """Only NCCL does anything here."""

    def members_at(self, positions: Sequence[int]) -> tuple[int, ...]:
        declared = self.group.spec.declared
        return tuple(declared[at] if declared else at for at in positions)

    # The rest is torch's interface.

    def rank(self) -> int:
        return self.group.position

    def size(self) -> int:
        return self.group.size

    def name(self) -> str:
        return self.group.policy.name

    def _get_backend_name(self) -> str:
        return self.name()

    def set_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout
        self.group.timeout = nanoseconds(timeout)

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.set_timeout(timeout)

    def _set_sequence_number_for_group(self) -> None:
        """Every backend's starts at zero."""

    def _get_sequence_number_for_group(self) -> int:
        return self.group.collectives + self.group.messages

    def _start_coalescing(self) -> None:
        raise RuntimeError(f"Backend {self.name()} does not implement startCoalescing")

    def _end_coalescing(self) -> BaseWork | None:
        raise RuntimeError(f"Backend {self.name()} does not implement endCoalescing")

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def abort(self) -> None:
        self.owner.let_gpus_catch_up()
        self.owner.run(self.group.abort())

    def shutdown(self) -> None:
        self.owner.run(self.group.shutdown())

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Only NCCL does anything here."""

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        """Only NCCL does anything here."""

    def __getattr__(self, name: str) -> Any:
        """A backend's collectives take the same arguments as a group's, so a group makes them."""
        if name.startswith("__") or not hasattr(_c10d.Backend, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if not hasattr(dist.ProcessGroup, name):
            self.owner.refuse(f"{type(self).__name__}.{name}")
        if self._own_process_group is None:
            self._own_process_group = dist.ProcessGroup(self.store, self.rank(), self.size())
            for device_type in ("cpu", "cuda"):  # it is for the backend to refuse a device
                attach(self._own_process_group, device_type, weakref.proxy(self))
        found = getattr(self._own_process_group, name)
        return functools.partial(self._call, found) if callable(found) else found

    def _call(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Being bound, this keeps the backend alive where the program has no other hold on it."""
        return method(*args, **kwargs)
