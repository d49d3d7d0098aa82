"""`mock.patch` on threads: a rank's patches are lifted while the others run."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from emulator.intercept.patches import Patches
from emulator.intercept.rank import Rank, current

_ABSENT = object()


class _Active(NamedTuple):
    patch: object
    twin: object
    target: object
    name: str
    before: object


class Mocks:
    def __init__(self, rank: Rank) -> None:
        self.active: list[_Active] = []
        self._lifted: list[tuple[object, str, object]] = []

    def lift(self) -> None:
        for _, _, target, name, before in reversed(self.active):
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
    active = rank.part(Mocks).active
    place = len(active)
    replacement = enter(twin)
    active.insert(place, _Active(patch, twin, target, patch.attribute, before))
    return replacement


def _exit_patch(exit: Callable[..., object], patch: Any, *details: object) -> object:
    rank = current()
    active = rank.part(Mocks).active if rank else []
    for place, entry in reversed(list(enumerate(active))):
        if patch in (entry.patch, entry.twin):
            return exit(active.pop(place).twin, *details)
    return exit(patch, *details)


def install(patches: Patches) -> None:
    if mock := sys.modules.get("unittest.mock"):
        patches.wrap(mock._patch, "__enter__", _enter_patch)
        patches.wrap(mock._patch, "__exit__", _exit_patch)
