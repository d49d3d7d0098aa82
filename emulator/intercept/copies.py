"""Values that ranks are handed from outside, when the ranks are threads of one process."""

from __future__ import annotations

import copy
import gc
import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")

# What a collective or a training step changes in place.
_STATEFUL = (
    torch.Tensor,
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.Generator,
    np.ndarray,
    np.random.Generator,
    np.random.RandomState,
)
# These lead to all the rest of the process.
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.FrameType, types.GeneratorType)
_OPAQUE_PACKAGES = ("_pytest.", "pluggy.", "pytest_", "logging", "unittest.mock", "dryrank.")


class Copier:
    """Copies the tensors, modules and optimizers within some values, and whatever holds them.

    All else stays the very same object, so a lock, a mock or a list of results is shared.
    """

    def __init__(self, values: Iterable[object], always: Iterable[object] = ()) -> None:
        holders: defaultdict[int, list[object]] = defaultdict(list)
        copied = list(always)
        pending = [*values, *copied]
        self._shared = {id(value): value for value in pending}
        while pending:
            value = pending.pop()
            if issubclass(type(value), _STATEFUL):
                copied.append(value)
                continue
            for part in _parts(value):
                holders[id(part)].append(value)
                if id(part) not in self._shared:
                    self._shared[id(part)] = part
                    pending.append(part)
        while copied:
            if self._shared.pop(key := id(copied.pop()), None) is not None:
                copied += holders[key]

    def for_one_rank(self) -> Callable[[T], T]:
        """Its copies refer to each other as the originals do: an optimizer to its model, say."""
        memo = dict(self._shared)
        return lambda value: copy.deepcopy(value, memo)


def _parts(value: object) -> list[object]:
    kind = type(value)
    if issubclass(kind, _OPAQUE) or str(kind.__module__).startswith(_OPAQUE_PACKAGES):
        return []
    return [part for part in gc.get_referents(value) if type(part) not in (int, float, str)]


def unseen(look: Callable[[object], T], value: object) -> T:
    """Look at a value without that counting as the program's use of its tensors."""
    with torch._C.DisableTorchFunction():
        return look(value)
