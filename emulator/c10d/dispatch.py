"""Putting kernels of our own under torch's `c10d::` operators.

Every call passes through them, from Python or from C++, and torch's own ProcessGroup stays on top.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from emulator.c10d.invocations import operators, overload
from emulator.runtime.patches import Patches

Kernel = Callable[..., object]  # takes the dispatcher's key set, then the operator's arguments

_ABOVE_THE_BACKENDS = torch._C.DispatchKey.BackendSelect


class Slot(NamedTuple):
    """An operator, for one kind of tensor."""

    name: str
    key: str
    place: int  # of the process group among the arguments
    original: Kernel
    returns: int

    def pack(self, args: tuple[Any, ...], work: Any) -> object:
        """What the operator returns."""
        if self.returns == 0:
            return None
        return (args[0], work.boxed()) if self.returns == 2 else work.boxed()


@functools.cache
def _kernels(make: Callable[[Slot], Kernel]) -> list[tuple[str, str, Kernel]]:
    keys = ["CPU", "SparseCPU", *(["CUDA"] if torch.backends.cuda.is_built() else [])]
    found = []
    for name, place in operators().items():
        returns = len(overload(name)._schema.returns)
        for key in keys:
            if torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", key):
                original = torch.library.get_kernel(overload(name), key).call_boxed
                found.append((name, key, make(Slot(name, key, place, original, returns))))
    return found


def replace_kernels(patches: Patches, make: Callable[[Slot], Kernel]) -> None:
    _register(patches, _kernels(make))


def precede_kernels(patches: Patches, make: Callable[[Slot], Kernel]) -> None:
    """For a real backend, whose own kernels must be entered without the GIL.

    Gloo's threads take the GIL while they hold the lock of its queue. A kernel that has been
    replaced can only be called with the GIL held, so these go one step above instead.
    """
    key, slots = _ABOVE_THE_BACKENDS.name, []
    for name, place in operators().items():
        original = functools.partial(_go_on, overload(name))
        slots.append(Slot(name, key, place, original, len(overload(name)._schema.returns)))
    _register(patches, [(slot.name, key, make(slot)) for slot in slots])


def _go_on(operator: Any, keys: Any, *args: Any) -> object:
    with torch._C.DisableTorchFunction():
        return operator._op_dk(keys.remove(_ABOVE_THE_BACKENDS).highestPriorityTypeId(), *args)


def _register(patches: Patches, kernels: list[tuple[str, str, Kernel]]) -> None:
    library = torch.library.Library("c10d", "IMPL")
    patches.callback(library._destroy)
    registry: Any = library.m  # Library.impl adds only checks, and doubles the time
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for name, key, kernel in kernels:
            registry.impl(name, key, kernel, True)  # with the key set
