"""Copying the values that ranks are given from outside, when the ranks share one process."""

from __future__ import annotations

import copy
import gc
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")

# The objects that a collective or a training step changes in place.
_STATEFUL = (
    torch.Tensor,
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.Generator,
    np.ndarray,
    np.random.Generator,
    np.random.RandomState,
)
# The search stops at these, which lead to all the rest of the process.
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.FrameType, types.GeneratorType)
_OPAQUE_PACKAGES = ("_pytest.", "pluggy.", "pytest_", "logging", "unittest.mock", "dryrank.")
_CONTAINERS = (list, tuple, set, dict, deque, types.SimpleNamespace)


class Copier:
    """Copies the tensors, modules and optimizers within some values, and whatever holds them.

    A container's other items stay the very same objects, so a list of results is shared. Any other
    holder, such as a trainer, is copied whole, but for the locks, files and mocks in it.
    """

    def __init__(self, values: Iterable[object], always: Iterable[object] = ()) -> None:
        given = {id(obj): obj for obj in always}
        holders: dict[int, list[object]] = defaultdict(list)  # by the id of what they hold

        def visit(holder: object) -> list[object]:
            for part in (parts := _parts(holder)):
                holders[id(part)].append(holder)
            return parts

        self._shared = _reachable([*values, *given.values()], visit)
        stateful = [obj for obj in self._shared.values() if issubclass(type(obj), _STATEFUL)]
        copied = _reachable([*stateful, *given.values()], lambda obj: holders[id(obj)])
        whole = [
            obj for obj in copied.values() if id(obj) not in given and not _is_a_container(obj)
        ]
        for key in copied | _reachable(whole, _copyable_parts):
            del self._shared[key]

    def for_one_rank(self) -> Callable[[T], T]:
        """Returns a function whose copies refer to each other as the originals do."""
        memo = dict(self._shared)
        return lambda value: copy.deepcopy(value, memo)


def _reachable(pending: list[object], step: Callable[[object], list[object]]) -> dict[int, object]:
    found = {}
    while pending:
        if id(value := pending.pop()) not in found:
            found[id(value)] = value
            pending += step(value)
    return found


def _is_a_container(value: object) -> bool:
    return issubclass(type(value), _CONTAINERS)


def _is_opaque(kind: type) -> bool:
    return issubclass(kind, _OPAQUE) or str(kind.__module__).startswith(_OPAQUE_PACKAGES)


def _copyable_parts(value: object) -> list[object]:
    """Returns the parts that are containers, or objects of the program and its libraries."""

    def is_instance(kind: type) -> bool:
        is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
        return kind.__dictoffset__ != 0 and not (is_standard or _is_opaque(kind))

    return [part for part in _parts(value) if _is_a_container(part) or is_instance(type(part))]


def _parts(value: object) -> list[object]:
    if issubclass(type(value), _STATEFUL) or _is_opaque(type(value)):
        return []
    return [part for part in gc.get_referents(value) if type(part) not in (int, float, str)]


def without_torch_function(look: Callable[[object], T], value: object) -> T:
    """Inspects a value without that counting as the program's use of its tensors."""
    with torch._C.DisableTorchFunction():
        return look(value)
