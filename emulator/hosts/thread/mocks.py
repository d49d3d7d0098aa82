"""`mock.patch`, `patch.dict` and pytest's `MonkeyPatch` on threads: each rank's are its own."""

from __future__ import annotations

import copy
import functools
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from emulator.hosts.thread.overlays import Attribute, Contents, Entry, Overlay, Place, own_overlay
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank, current


class _Active(NamedTuple):
    patch: object
    # A decorator's one patch object serves every rank, and remembers only its last use.
    twin: object
    places: list[Place]


class _Mocks:
    def __init__(self, rank: Rank) -> None:
        self._overlay = rank.part(Overlay)
        self._active: list[_Active] = []

    def enter(self, enter: Callable[[Any], object], entry: _Active) -> object:
        position = len(self._overlay.places)
        replacement = enter(entry.twin)
        self._overlay.places[position:position] = entry.places
        self._active.append(entry)
        return replacement

    def leave(self, patch: object) -> object:
        """The patch object that knows how to undo this."""
        for entry in reversed(self._active):
            if patch is entry.patch or patch is entry.twin:
                self._active.remove(entry)
                for place in entry.places:
                    self._overlay.places.remove(place)
                return entry.twin
        return patch


def _own_list(overlay: Overlay, owner: object, name: str) -> None:
    if overlay.keep(Attribute(owner, name)):
        setattr(owner, name, [])


def _enter_patch(enter: Callable[[Any], object], patch: Any) -> object:
    if (rank := current()) is None:
        return enter(patch)
    place = Attribute(patch.getter(), patch.attribute)
    return rank.part(_Mocks).enter(enter, _Active(patch, patch.copy(), [place]))


def _enter_dict(enter: Callable[[Any], object], patch: Any) -> object:
    if (rank := current()) is None:
        return enter(patch)
    if isinstance(patch.in_dict, str):
        patch.in_dict = pkgutil.resolve_name(patch.in_dict)
    mapping, places = patch.in_dict, list[Place]()
    if mapping is sys.modules:  # what a rank imports meanwhile must stay for the others
        places += [Entry(mapping, name) for name in patch.values]
    elif not _is_already_own(mapping):
        places.append(Contents(mapping))
    return rank.part(_Mocks).enter(enter, _Active(patch, copy.copy(patch), places))


def _is_already_own(mapping: object) -> bool:
    return mapping is os.environ or mapping is os.environb


def _leave(leave: Callable[..., object], patch: Any, *details: object) -> object:
    rank = current()
    return leave(rank.part(_Mocks).leave(patch) if rank else patch, *details)


def _start(kind: type, start: Callable[[Any], object], patch: Any) -> object:
    """`patch.stopall` stops those in one list."""
    if overlay := own_overlay():
        _own_list(overlay, kind, "_active_patches")
    return start(patch)


_start_of = functools.cache(lambda kind: functools.partial(_start, kind))


def _monkey_attribute(change: Callable[..., None], monkey: Any, *args: Any, **kwargs: Any) -> None:
    __tracebackhide__ = True
    if (overlay := own_overlay()) is None:
        return change(monkey, *args, **kwargs)
    _own_list(overlay, monkey, "_setattr")
    known = len(monkey._setattr)
    change(monkey, *args, **kwargs)
    for owner, name, before in monkey._setattr[known:]:
        overlay.keep(Attribute(owner, name).hiding(before, _is_unset(before)))
    return None


def _monkey_entry(change: Callable[..., None], monkey: Any, *args: Any, **kwargs: Any) -> None:
    __tracebackhide__ = True
    if (overlay := own_overlay()) is None:
        return change(monkey, *args, **kwargs)
    _own_list(overlay, monkey, "_setitem")
    known = len(monkey._setitem)
    change(monkey, *args, **kwargs)
    for mapping, key, before in monkey._setitem[known:]:
        if not _is_already_own(mapping):
            overlay.keep(Entry(mapping, key).hiding(before, _is_unset(before)))
    return None


def _is_unset(value: object) -> bool:
    return type(value).__name__ in ("NotSetType", "Notset")  # pytest's, since and before 9


def install(patches: Patches) -> None:
    for name in ("unittest.mock", "mock.mock"):
        if mock := sys.modules.get(name):
            patches.wrap(mock._patch, "__enter__", _enter_patch)
            patches.wrap(mock._patch, "__exit__", _leave)
            patches.wrap(mock._patch_dict, "_patch_dict", _enter_dict)
            patches.wrap(mock._patch_dict, "_unpatch_dict", _leave)
            patches.wrap(mock._patch, "start", _start_of(mock._patch))
            patches.wrap(mock._patch_dict, "start", _start_of(mock._patch))
    if monkeypatch := sys.modules.get("_pytest.monkeypatch"):
        for verb in ("set", "del"):
            patches.wrap(monkeypatch.MonkeyPatch, f"{verb}attr", _monkey_attribute)
            patches.wrap(monkeypatch.MonkeyPatch, f"{verb}item", _monkey_entry)
