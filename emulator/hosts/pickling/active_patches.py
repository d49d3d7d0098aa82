"""Finding what `mock` and pytest's `MonkeyPatch` have replaced in this process right now."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from emulator.hosts.pickling.object_parts import ABSENT
from emulator.model.source import Origin, origin


class ActivePatch(NamedTuple):
    """An attribute or a mapping's item that is currently replaced."""

    owner: Any
    key: Any
    is_item: bool = False
    find: Callable[[], object] | None = None  # looks the owner up by the dotted name in the patch

    def read(self) -> object:
        if self.is_item:
            return self.owner.get(self.key, ABSENT)
        own = getattr(self.owner, "__dict__", {})
        return own[self.key] if self.key in own else getattr(self.owner, self.key, ABSENT)

    def write(self, value: object) -> None:
        if value is not ABSENT:
            (type(self.owner).__setitem__ if self.is_item else setattr)(self.owner, self.key, value)
        elif self.read() is not ABSENT:
            (type(self.owner).__delitem__ if self.is_item else delattr)(self.owner, self.key)


def _attribute_patches(patcher: Any) -> Iterator[ActivePatch]:
    if hasattr(patcher, "temp_original"):
        cells = getattr(patcher.getter, "__closure__", None) or ()
        is_named = all(cell.cell_contents is not patcher.target for cell in cells)
        find = patcher.getter if is_named else None
        yield ActivePatch(patcher.target, patcher.attribute, find=find)


def _item_patches(patcher: Any) -> Iterator[ActivePatch]:
    if (before := patcher._original) is not None:
        keys = (*patcher.values, *(before if patcher.clear else ()))
        patches = (ActivePatch(patcher.in_dict, key, is_item=True) for key in keys)
        yield from (patch for patch in patches if patch.read() is not before.get(patch.key, ABSENT))


def _monkeypatch_patches(patcher: Any) -> Iterator[ActivePatch]:
    yield from (ActivePatch(owner, name) for owner, name, _ in patcher._setattr)
    yield from (ActivePatch(owner, key, is_item=True) for owner, key, _ in patcher._setitem)


_PATCHERS = (
    *((module, "_patch", _attribute_patches) for module in ("unittest.mock", "mock.mock")),
    *((module, "_patch_dict", _item_patches) for module in ("unittest.mock", "mock.mock")),
    ("_pytest.monkeypatch", "MonkeyPatch", _monkeypatch_patches),
)


def active_patches() -> list[ActivePatch]:
    readers = {
        getattr(sys.modules[module], name): read
        for module, name, read in _PATCHERS
        if module in sys.modules
    }
    patches: list[ActivePatch] = []
    for patcher in gc.get_referrers(*readers) if readers else ():  # instances refer to their class
        if read := readers.get(type(patcher)):
            patches += filter(_should_be_sent, read(patcher))
    return patches


def _should_be_sent(patch: ActivePatch) -> bool:
    """Not the environment or streams, which ranks get otherwise, nor pytest's or dryrank's own."""
    owner = patch.owner
    if owner is os.environ or (owner is sys and patch.key in ("stdin", "stdout", "stderr")):
        return False
    name = owner.__name__ if type(owner) is type(sys) else getattr(owner, "__module__", None)
    file = getattr(sys.modules.get(str(name)), "__file__", None)
    is_dryranks = file is not None and origin(file) is Origin.DRYRANK
    return not (is_dryranks or str(name).startswith("_pytest."))
