"""Global state that each rank has to itself when ranks are threads: swapped at each hand-over."""

from __future__ import annotations

import ctypes
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from emulator.intercept.patches import Patches
from emulator.intercept.rank import Rank, current

_ABSENT = object()
_MT19937_BYTES = 624 * 4 + 4


class Snapshot:
    """The interpreter's globals, as one rank or the caller left them."""

    def __init__(self, previous: Snapshot | None = None) -> None:
        self._python = random.getstate()
        self._torch = torch.default_generator.get_state()
        self._dtype = torch.get_default_dtype()
        self._system = sys.stdout, sys.stderr, sys.argv, sys.path, sys.modules["__main__"]
        # NumPy's own get_state and set_state take longer than all the rest of a hand-over.
        self._generator = np.random.get_bit_generator()
        self._numpy_raw = _raw_state(self._generator)
        unused = previous and self._numpy_raw and previous._numpy_raw == self._numpy_raw
        self._numpy: Any = (
            previous._numpy
            if previous and unused and not previous._has_spare_normal
            else np.random.get_state(legacy=False)
        )

    @property
    def _has_spare_normal(self) -> bool:
        return bool(self._numpy["has_gauss"])

    def restore(self, replacing: Snapshot) -> None:
        random.setstate(self._python)
        torch.default_generator.set_state(self._torch)
        if self._dtype is not replacing._dtype:
            torch.set_default_dtype(self._dtype)
        sys.stdout, sys.stderr, sys.argv, sys.path, sys.modules["__main__"] = self._system
        if self._generator is not replacing._generator:
            np.random.set_bit_generator(self._generator)
        if self._numpy_raw and not (self._has_spare_normal or replacing._has_spare_normal):
            ctypes.memmove(self._generator.ctypes.state_address, self._numpy_raw, _MT19937_BYTES)
        else:
            np.random.set_state(self._numpy)


def _raw_state(generator: Any) -> bytes | None:
    if type(generator) is not np.random.MT19937:
        return None
    return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)


class Mocks:
    """A rank's active `mock.patch`es, which are lifted while other ranks run."""

    def __init__(self, rank: Rank) -> None:
        self.active: list[tuple[Any, object, str, object]] = []
        self._lifted: list[tuple[object, str, object]] = []

    def lift(self) -> None:
        for _, target, name, before in reversed(self.active):
            self._lifted.append((target, name, _own_attribute(target, name)))
            _put(target, name, before)

    def lay(self) -> None:
        while self._lifted:
            _put(*self._lifted.pop())


def _own_attribute(target: object, name: str) -> object:
    namespace = getattr(target, "__dict__", None)
    return getattr(target, name, _ABSENT) if namespace is None else namespace.get(name, _ABSENT)


def _put(target: object, name: str, value: object) -> None:
    if value is not _ABSENT:
        setattr(target, name, value)
    elif _own_attribute(target, name) is not _ABSENT:
        delattr(target, name)


def _enter_patch(enter: Callable[[Any], object], patch: Any) -> object:
    if (rank := current()) is None:
        return enter(patch)
    target = patch.getter()
    before = _own_attribute(target, patch.attribute)
    # A decorator's one patch object serves every rank, and remembers only its last use.
    twin = patch.copy()
    twin.additional_patchers = patch.additional_patchers
    mocks = rank.part(Mocks)
    place = len(mocks.active)
    replacement = enter(twin)
    mocks.active.insert(place, ((patch, twin), target, patch.attribute, before))
    return replacement


def _exit_patch(exit: Callable[..., object], patch: Any, *details: object) -> object:
    rank = current()
    active = rank.part(Mocks).active if rank else []
    for place in reversed(range(len(active))):
        if active[place][0][0] is patch:
            return exit(active.pop(place)[0][1], *details)
    return exit(patch, *details)


def install(patches: Patches) -> None:
    if mock := sys.modules.get("unittest.mock"):
        patches.wrap(mock._patch, "__enter__", _enter_patch)
        patches.wrap(mock._patch, "__exit__", _exit_patch)
