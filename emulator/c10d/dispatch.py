"""Putting kernels of our own under torch's `c10d::` operators.

Every call passes through them, from Python or from C++, and torch's own ProcessGroup stays on top.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from emulator.c10d.operators import installed_operators, overload
from emulator.runtime.patches import Patches

Kernel = Callable[..., object]  # takes the dispatcher's key set, then the operator's arguments

_ABOVE_THE_BACKENDS = torch._C.DispatchKey.BackendSelect


class KernelSlot(NamedTuple):
    """An operator, for one kind of tensor."""

    name: str
    key: str
    group_position: int  # among the arguments
    original: Kernel
    returns: int  # how many values

    def pack(self, args: tuple[Any, ...], work: Any) -> object:
        """Returns the Work in the form that the operator's schema has."""
        if self.returns == 0:
            return None
        return (args[0], work.boxed()) if self.returns == 2 else work.boxed()


@functools.cache
def _kernels(make: Callable[[KernelSlot], Kernel]) -> list[tuple[str, str, Kernel]]:
    keys = ["CPU", "SparseCPU"]
    if torch.backends.cuda.is_built():
        keys.append("CUDA")
    found = []
    for name, position in installed_operators().items():
        returns = len(overload(name)._schema.returns)
        for key in keys:
            if torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", key):
                original = torch.library.get_kernel(overload(name), key).call_boxed
                found.append((name, key, make(KernelSlot(name, key, position, original, returns))))
    return found


def replace_kernels(patches: Patches, make: Callable[[KernelSlot], Kernel]) -> None:
    _register(patches, _kernels(make))


def precede_kernels(patches: Patches, make: Callable[[KernelSlot], Kernel]) -> None:
    """Adds kernels in front of a real backend's, which must be entered without the GIL.

    Gloo's threads take the GIL while they hold the lock of its queue. A kernel that has been
    replaced can only be called with the GIL held, so these use a higher dispatch key.
    """
    key, slots = _ABOVE_THE_BACKENDS.name, []
    for name, position in installed_operators().items():
        original = functools.partial(_redispatch, overload(name))
        slots.append(KernelSlot(name, key, position, original, len(overload(name)._schema.returns)))
    _register(patches, [(slot.name, key, make(slot)) for slot in slots])


def _redispatch(operator: Any, keys: Any, *args: Any) -> object:
    with torch._C.DisableTorchFunction():
        return operator._op_dk(keys.remove(_ABOVE_THE_BACKENDS).highestPriorityTypeId(), *args)


def _register(patches: Patches, kernels: list[tuple[str, str, Kernel]]) -> None:
    library = torch.library.Library("c10d", "IMPL")
    patches.callback(library._destroy)
    registry: Any = library.m  # Library.impl adds only checks, and doubles the time
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for name, key, kernel in kernels:
            registry.impl(name, key, kernel, True)  # True: the kernel takes the key set
