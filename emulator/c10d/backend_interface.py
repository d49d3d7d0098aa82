"""The names of torch's `Backend` class, in the installed release, and what its base does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch

from emulator.runtime.dispatch_mode import DispatchMode

_c10d: Any = torch._C._distributed_c10d

NAMES = frozenset(name for name in vars(_c10d.Backend) if not name.startswith(("__", "_pybind11")))
COLLECTIVES = NAMES & {
    *("allreduce", "allreduce_coalesced", "allreduce_sparse", "reduce", "broadcast"),
    *("allgather", "_allgather_base", "all_gather_single"),
    *("allgather_coalesced", "all_gather_single_coalesced"),
    *("gather", "gather_single", "gather_into_tensor", "scatter"),
    *("reduce_scatter", "_reduce_scatter_base"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
    *("send", "recv", "recv_anysource", "barrier", "monitored_barrier"),
}
# ProcessGroup has other names for the tensors of these, which come first and in this order.
_RENAMING = "alltoall", "alltoall_base", "all_to_all_single", "reduce_scatter"
_TENSORS = "output_tensor", "output_tensors", "input_tensor", "input_tensors"
# Optional methods, each with its name in the error of a backend that does not implement it.
_OPTIONAL = {
    "shrink": "shrink",
    "suspend": "suspend",
    "resume": "resume",
    "memory_stats": "getMemoryStats",
    "allocate_tensor": "allocateTensor",
    "mem_allocator": "getMemAllocator",
    "new_window": "new_window",
    "register_abort_hook": "registerAbortHook",
    "unregister_abort_hook": "unregisterAbortHook",
    "_start_time_estimate": "time estimation",
    "_end_time_estimate": "time estimation",
    "get_error": "getError",
}


def define(cls: type, name: str, function: Callable[..., Any]) -> None:
    """Adds a method, or a property where torch's `Backend` has one. It is given its name first."""

    def member(backend: object, /, *args: Any, **kwargs: Any) -> Any:
        return function(backend, name, *args, **kwargs)

    member.__name__, member.__qualname__ = name, f"{cls.__name__}.{name}"
    is_property = isinstance(vars(_c10d.Backend).get(name), property)
    setattr(cls, name, property(member) if is_property else member)


def as_a_groups_call(
    placeholder: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """Turns a call of a backend's collective into that of a ProcessGroup's.

    The placeholder is a C++ backend that fails every collective, once torch's own binding has
    accepted the arguments.
    """
    with contextlib.suppress(RuntimeError):
        getattr(_c10d.Backend, name)(placeholder, *args, **kwargs)
    if name in _RENAMING:
        args += tuple(kwargs[each] for each in _TENSORS if each in kwargs)
        kwargs = {each: value for each, value in kwargs.items() if each not in _TENSORS}
    return name.removesuffix("_sparse"), args, kwargs


class _ToTheCpuKernel(DispatchMode):
    def __torch_dispatch__(
        self, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():  # a function mode would lose the key
            return operator._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs or {})


def reaching_the_backend(name: str, tensors: Sequence[torch.Tensor]) -> AbstractContextManager[Any]:
    """The dispatcher has no kernel for empty lists, and few for sparse tensors.

    Called directly, a backend rejects those in its own words.
    """
    with torch._C.DisableTorchFunction():
        is_sparse = any(tensor.is_sparse for tensor in tensors)
    may_be_sparse = name == "allreduce" or "reduce_scatter" in name
    has_no_kernel = (is_sparse and not may_be_sparse) or not (tensors or "barrier" in name)
    if has_no_kernel:
        return _ToTheCpuKernel()  # type: ignore[no-untyped-call]
    return contextlib.nullcontext()


class WithoutOptionalMethods:
    """For a backend that leaves those to torch's base class, as Gloo and UCC do."""


def _raise_unsupported(backend: Any, name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(f"Backend {backend.name()} does not support {_OPTIONAL[name]}")


for _name in NAMES & _OPTIONAL.keys():
    define(WithoutOptionalMethods, _name, _raise_unsupported)
