"""`mock.patch`, `patch.dict` and pytest's `MonkeyPatch` on threads: each rank's are its own."""

from __future__ import annotations

import copy
import functools
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from emulator.hosts.thread.overlays import (
    ABSENT,
    RankOverlay,
    SwappedAttribute,
    SwappedItem,
    SwappedMapping,
    SwappedValue,
    own_overlay,
)
from emulator.runtime.current_rank import current
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank

_PYTESTS_SENTINELS = ("NotSetType", "Notset")  # for no earlier value, from and before version 9


class _EnteredPatch(NamedTuple):
    patch: object
    # A decorator has one patch object for all ranks, which remembers only its last use.
    private_copy: object
    changes: list[SwappedValue]


class _RankMocks:
    def __init__(self, rank: Rank) -> None:
        self._overlay = rank.part(RankOverlay)
        self._active: list[_EnteredPatch] = []

    def enter(self, enter: Callable[[Any], object], entry: _EnteredPatch) -> object:
        position = len(self._overlay.changes)
        replacement = enter(entry.private_copy)
        self._overlay.changes[position:position] = entry.changes
        self._active.append(entry)
        return replacement

    def leave(self, patch: object) -> object:
        """Returns the copy of the patch object that this rank entered, which can undo the patch."""
        for entry in reversed(self._active):
            if patch is entry.patch or patch is entry.private_copy:
                self._active.remove(entry)
                for change in entry.changes:
                    self._overlay.changes.remove(change)
                return entry.private_copy
        return patch


def _give_private_list(overlay: RankOverlay, owner: object, name: str) -> None:
    if overlay.add_once(SwappedAttribute(owner, name)):
        setattr(owner, name, [])


def _enter_patch(enter: Callable[[Any], object], patch: Any) -> object:
    if (rank := current()) is None:
        return enter(patch)
    change = SwappedAttribute(patch.getter(), patch.attribute)
    return rank.part(_RankMocks).enter(enter, _EnteredPatch(patch, patch.copy(), [change]))


def _enter_dict(enter: Callable[[Any], object], patch: Any) -> object:
    if (rank := current()) is None:
        return enter(patch)
    if isinstance(patch.in_dict, str):
        patch.in_dict = pkgutil.resolve_name(patch.in_dict)
    mapping, changes = patch.in_dict, list[SwappedValue]()
    if mapping is sys.modules:  # modules imported during the patch must stay for the others
        changes += [SwappedItem(mapping, name) for name in patch.values]
    elif not _is_already_private(mapping):
        changes.append(SwappedMapping(mapping))
    return rank.part(_RankMocks).enter(enter, _EnteredPatch(patch, copy.copy(patch), changes))


def _is_already_private(mapping: object) -> bool:
    return mapping is os.environ or mapping is os.environb


def _leave(leave: Callable[..., object], patch: Any, *details: object) -> object:
    rank = current()
    return leave(rank.part(_RankMocks).leave(patch) if rank else patch, *details)


def _start(kind: type, start: Callable[[Any], object], patch: Any) -> object:
    """Gives the rank its own list of started patches, so that `patch.stopall` stops only those."""
    if overlay := own_overlay():
        _give_private_list(overlay, kind, "_active_patches")
    return start(patch)


_start_of = functools.cache(lambda kind: functools.partial(_start, kind))


def _monkeypatch(
    undo_list: str, method: Callable[..., None], monkeypatch: Any, *args: Any, **kwargs: Any
) -> None:
    """`undo_list` names the list in which this method of MonkeyPatch records its changes."""
    __tracebackhide__ = True
    if (overlay := own_overlay()) is None:
        return method(monkeypatch, *args, **kwargs)
    _give_private_list(overlay, monkeypatch, undo_list)
    earlier_count = len(getattr(monkeypatch, undo_list))
    method(monkeypatch, *args, **kwargs)
    for owner, key, before in getattr(monkeypatch, undo_list)[earlier_count:]:
        if undo_list == "_setattr" or not _is_already_private(owner):
            change = (SwappedAttribute if undo_list == "_setattr" else SwappedItem)(owner, key)
            change.inactive = ABSENT if type(before).__name__ in _PYTESTS_SENTINELS else before
            overlay.add_once(change)
    return None


_monkeypatch_attribute = functools.partial(_monkeypatch, "_setattr")
_monkeypatch_item = functools.partial(_monkeypatch, "_setitem")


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
            patches.wrap(monkeypatch.MonkeyPatch, f"{verb}attr", _monkeypatch_attribute)
            patches.wrap(monkeypatch.MonkeyPatch, f"{verb}item", _monkeypatch_item)
