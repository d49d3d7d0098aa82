"""Putting kernels of our own under torch's `c10d::` operators.

Every call passes through them, from Python or from C++, and torch's own ProcessGroup stays on top.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from emulator.intercept.invocations import operators, overload
from emulator.intercept.patches import Patches

Kernel = Callable[..., object]  # takes the dispatcher's key set, then the operator's arguments


class Slot(NamedTuple):
    """An operator, for one kind of tensor."""

    name: str
    key: str
    place: int  # of the process group among the arguments
    original: Any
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
                original = torch.library.get_kernel(overload(name), key)
                found.append((name, key, make(Slot(name, key, place, original, returns))))
    return found


def replace_kernels(patches: Patches, make: Callable[[Slot], Kernel]) -> None:
    kernels = _kernels(make)
    library = torch.library.Library("c10d", "IMPL")
    patches.callback(library._destroy)
    registry: Any = library.m  # Library.impl adds only checks, and doubles the time
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for name, key, kernel in kernels:
            registry.impl(name, key, kernel, True)  # with the key set
