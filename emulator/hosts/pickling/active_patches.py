"""What `mock` and pytest's `MonkeyPatch` have replaced in this process, at this moment."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from emulator.hosts.pickling.object_parts import ABSENT
from emulator.model.source import Origin, origin


class Patch(NamedTuple):
    owner: Any
    key: Any
    is_item: bool = False  # or else an attribute
    find: Callable[[], object] | None = None  # gives the owner, from its dotted name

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


def _of_attribute(patcher: Any) -> Iterator[Patch]:
    if hasattr(patcher, "temp_original"):
        cells = getattr(patcher.getter, "__closure__", None) or ()
        is_named = all(cell.cell_contents is not patcher.target for cell in cells)
        yield Patch(patcher.target, patcher.attribute, find=patcher.getter if is_named else None)


def _of_items(patcher: Any) -> Iterator[Patch]:
    if (before := patcher._original) is not None:
        keys = (*patcher.values, *(before if patcher.clear else ()))
        patches = (Patch(patcher.in_dict, key, is_item=True) for key in keys)
        yield from (it for it in patches if it.read() is not before.get(it.key, ABSENT))


def _of_monkeypatch(patcher: Any) -> Iterator[Patch]:
    yield from (Patch(owner, name) for owner, name, _ in patcher._setattr)
    yield from (Patch(owner, key, is_item=True) for owner, key, _ in patcher._setitem)


_PATCHERS = (
    *((module, "_patch", _of_attribute) for module in ("unittest.mock", "mock.mock")),
    *((module, "_patch_dict", _of_items) for module in ("unittest.mock", "mock.mock")),
    ("_pytest.monkeypatch", "MonkeyPatch", _of_monkeypatch),
)


def active_patches() -> list[Patch]:
    readers = {
        getattr(sys.modules[module], name): read
        for module, name, read in _PATCHERS
        if module in sys.modules
    }
    patchers = (it for it in gc.get_referrers(*readers) if type(it) in readers) if readers else ()
    return [it for each in patchers for it in readers[type(each)](each) if _concerns_a_rank(it)]


def _concerns_a_rank(patch: Patch) -> bool:
    """A rank gets its variables and streams in other ways. pytest patches its own classes."""
    owner = patch.owner
    if owner is os.environ or (owner is sys and patch.key in ("stdin", "stdout", "stderr")):
        return False
    name = owner.__name__ if type(owner) is type(sys) else getattr(owner, "__module__", None)
    file = getattr(sys.modules.get(str(name)), "__file__", None)
    is_dryranks = file is not None and origin(file) is Origin.DRYRANK
    return not (is_dryranks or str(name).startswith("_pytest."))
