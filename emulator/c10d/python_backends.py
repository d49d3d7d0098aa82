"""Backends written in Python, under torch's own ProcessGroup, which only takes C++ ones.

The emulated backends are such, and so is hardware mode's group over the UCC library.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from emulator.c10d import backend_interface as interface
from emulator.c10d.tensors.spans import tensors_in
from emulator.c10d.timeouts import Timeout
from emulator.runtime.patches import Patches

_Method = Callable[..., Any]

_c10d: Any = torch._C._distributed_c10d
# Not GLOO or NCCL: C++ code that is told so casts the backend to the real class.
_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM
_real_register = dist.ProcessGroup._register_backend
_real_get = dist.ProcessGroup._get_backend
_real_set_default = dist.ProcessGroup._set_default_backend

# By the address of torch's ProcessGroup, and then by the type of device.
_backends: dict[int, dict[str, Any]] = {}


def backends_of(group: Any) -> dict[str, Any]:
    return _backends.get(group._id()) or {}


def backend_of(group: Any) -> Any:
    """Returns the group's default backend, or None. Of two, that is the one for GPUs."""
    own = _backends.get(group._id())
    return (own.get("cuda") or own["cpu"]) if own else None


def attach(group: Any, device_type: str, backend: PythonBackend) -> None:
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
    _backends.setdefault(address, {})[device_type] = backend
    backend.on_attached(group)


class PythonBackend:
    """Takes the place of one of torch's C++ backends. Calls reach it through the kernels."""

    supports_coalescing = supports_splitting = supports_shrinking = False
    bound_device_id: Any = None

    def __init__(self, store: dist.Store) -> None:
        self.store: Any = store  # a TCPStore's server lives for as long as this does
        self._own_process_group: dist.ProcessGroup | None = None

    def device_types(self, requested: str) -> tuple[str, ...]:
        """Returns the types of device that it serves, when torch registers it for one."""
        return (requested,)

    def on_attached(self, group: dist.ProcessGroup) -> None:
        """One of torch's groups now passes its calls to this backend."""

    def family_name(self) -> str:
        """A group has one name for all the implementations of its backend."""
        return self.name()

    def refuse(self, what: str) -> NoReturn:
        """The program needs something of the real backend that this one lacks."""
        raise NotImplementedError

    # The rest is torch's interface.

    def rank(self) -> int:
        raise NotImplementedError

    def size(self) -> int:
        raise NotImplementedError

    def name(self) -> str:
        raise NotImplementedError

    def set_timeout(self, timeout: Timeout) -> None:
        raise NotImplementedError

    def _get_backend_name(self) -> str:
        return self.name()

    def _set_default_timeout(self, timeout: Timeout) -> None:
        self.set_timeout(timeout)

    def _set_sequence_number_for_group(self) -> None:
        """Every backend's starts at zero."""

    def _start_coalescing(self) -> None:
        raise RuntimeError(f"Backend {self.name()} does not implement startCoalescing")

    def _end_coalescing(self) -> dist.Work | None:
        raise RuntimeError(f"Backend {self.name()} does not implement endCoalescing")

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def abort(self) -> None:
        """torch's base class does nothing here, nor in the methods that follow."""

    def shutdown(self) -> None:
        pass

    def eager_connect_single_device(self, device: torch.device) -> None:
        pass

    def _add_ephemeral_timeout(self, timeout: Timeout) -> None:
        pass

    def setUsePgForSymmMemRendezvous(self, value: bool) -> None:
        """Only symmetric memory reads this."""

    def _has_hooks(self) -> bool:
        return False

    def _register_on_completion_hook(self, hook: Callable[[Any], object]) -> None:
        raise RuntimeError(
            f"Only ProcessGrouppNCCL supports onCompletion hook, but got {self.name()} backend."
        )

    def _wait_for_pending_works(self) -> None:
        raise RuntimeError(
            f"Only ProcessGrouppNCCL supports waitForPendingWorks, but got {self.name()} backend."
        )

    def _enable_collectives_timing(self) -> None:
        raise RuntimeError(
            f"Backend {self.name()} is missing implementation of enableCollectivesTiming."
        )

    def _set_group_uid(self, pg_uid: str) -> None:
        """Only C++'s own logs show it."""


def _make_collective(backend: PythonBackend, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A backend's collectives do what a group's do, so a group of its own makes them."""
    if (group := backend._own_process_group) is None:
        group = dist.ProcessGroup(backend.store, backend.rank(), backend.size())
        for device_type in ("cpu", "cuda"):  # it is for the backend to refuse a device
            attach(group, device_type, weakref.proxy(backend))
        backend._own_process_group = group
    placeholder = _real_get(group, torch.device("cpu"))
    name, args, kwargs = interface.as_a_groups_call(placeholder, name, args, kwargs)
    with interface.reaching_the_backend(name, list(tensors_in([*args, *kwargs.values()]))):
        return getattr(group, name)(*args, **kwargs)


def _refuse(backend: PythonBackend, name: str, /, *args: object, **kwargs: object) -> NoReturn:
    backend.refuse(f"{type(backend).__name__}.{name}")


def _complete(cls: type[PythonBackend]) -> None:
    """Gives the class every name of torch's. A subclass implements those that are refused here."""
    for name in interface.NAMES - vars(cls).keys() - {"options"}:
        member = vars(_c10d.Backend)[name]
        if isinstance(member, type):
            setattr(cls, name, member)
        elif isinstance(member, property) and "supports_" in name:
            setattr(cls, name, False)
        else:
            interface.define(
                cls, name, _make_collective if name in interface.COLLECTIVES else _refuse
            )


_complete(PythonBackend)


def _register_backend(register: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    if len(args) != 3 or PythonBackend not in type(backend := args[2]).__mro__:
        register(group, *args, **kwargs)
    else:
        for device_type in backend.device_types(args[0].type):
            attach(group, device_type, backend)


def _set_default_backend(real: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    if not backends_of(group):
        real(group, *args, **kwargs)


def _get_backend(get: Callable[..., object], group: Any, device: torch.device) -> object:
    real = get(group, device)  # raises for a device that the group does not serve
    return backends_of(group).get(device.type, real)


def _backend_id(real: _Method, group: Any, backend_type: Any) -> Any:
    for backend in backends_of(group).values():
        if backend.family_name() == backend_type.name.lower():
            return id(backend)
    return real(group, backend_type)


def _to_the_default(name: str, method: _Method, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    if backend := backend_of(group):
        return getattr(backend, name)(*args, **kwargs)
    return method(group, *args, **kwargs)


def _by_device(name: str, method: _Method, group: Any, device_type: torch.device) -> Any:
    if backends_of(group):
        return getattr(group._get_backend(device_type), name)()
    return method(group, device_type)


def _to_all(name: str, method: _Method, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not backends_of(group):
        return method(group, *args, **kwargs)
    for backend in dict.fromkeys(map(group._get_backend, group._device_types)):
        getattr(backend, name)(*args, **kwargs)
    return None


def _supports_reconfigure(real: property, group: Any) -> Any:
    backend = backend_of(group)
    return backend.supports_reconfigure if backend else real.__get__(group)


def _merge(method: _Method, group: Any, *args: Any, **kwargs: Any) -> Any:
    if backend := backend_of(group):
        backend.refuse("ProcessGroup.merge_remote_group")
    return method(group, *args, **kwargs)


def _attach_flight_recorder(attach: Callable[..., None], group: Any, *args: Any) -> None:
    """torch's hook would ask a Work for what only a C++ one has."""
    if not backends_of(group):
        attach(group, *args)


def _use_built_in_hook(register: Callable[..., None], model: Any, comm_hook_type: Any) -> None:
    """The C++ hook takes only a future that C++ has made. The Python hook does the same sums."""
    if backend_of(model.process_group) and comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS:
        model.register_comm_hook(model.process_group, fp16_compress_hook)
        model.logger._set_comm_hook_name(str(comm_hook_type))
    else:
        register(model, comm_hook_type)


# How a group passes each of these calls on to the method of that name in its backends.
FORWARDED: dict[str, _Method] = {
    **dict.fromkeys(("set_timeout", "_add_ephemeral_timeout", "abort", "shutdown"), _to_all),
    **dict.fromkeys(("_start_coalescing", "_end_coalescing"), _by_device),
    "_enable_collectives_timing": _to_all,
    **dict.fromkeys(
        ("_register_on_completion_hook", "_has_hooks", "_wait_for_pending_works"), _to_the_default
    ),
    "_get_sequence_number_for_group": _to_the_default,
    "_set_sequence_number_for_group": _to_the_default,
}
# Not every release of torch has all these methods.
_GROUP_METHODS: dict[str, _Method] = {
    "_register_backend": _register_backend,
    "_set_default_backend": _set_default_backend,
    "_get_backend": _get_backend,
    "get_backend": _get_backend,
    "_backend_id": _backend_id,
    "merge_remote_group": _merge,
    "name": functools.partial(_to_the_default, "family_name"),
    "_get_backend_name": functools.partial(_to_the_default, "family_name"),
    **{
        name: functools.partial(_to_the_default, name)
        for name in (
            *("new_window", "reconfigure", "get_reconfigure_handle"),
            *("register_abort_hook", "unregister_abort_hook"),
        )
    },
    **{name: functools.partial(forward, name) for name, forward in FORWARDED.items()},
}


def install(patches: Patches) -> None:
    for name, around in _GROUP_METHODS.items():
        if hasattr(dist.ProcessGroup, name):
            patches.wrap(dist.ProcessGroup, name, around)
    if real := vars(dist.ProcessGroup).get("supports_reconfigure"):
        own = property(functools.partial(_supports_reconfigure, real))
        patches.set(dist.ProcessGroup, "supports_reconfigure", own)
    if hasattr(module := dist.distributed_c10d, "_maybe_attach_flight_recorder"):
        patches.wrap(module, "_maybe_attach_flight_recorder", _attach_flight_recorder)
    patches.wrap(DistributedDataParallel, "_register_builtin_comm_hook", _use_built_in_hook)
