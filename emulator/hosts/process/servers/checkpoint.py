"""Putting an interpreter's Python objects back as they were, where a fork cannot do that.

Whatever can be reached from a module is covered: its globals, classes, closures and the
containers in them. Modules that were imported since are forgotten.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

_ABSENT = object()
_GROUP = 64  # objects that are compared at once
_IS_MUTABLE_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_CACHE: Any = type(functools.cache(bool))
_FILLS: list[tuple[Any, Any]] = [
    (list, list.extend),
    (set, set.update),
    (collections.deque, collections.deque.extend),
]
# These hold nothing that can change, or are part of the code that is running.
_SKIPPED = {
    *(str, bytes, int, float, bool, type(None), types.CodeType),
    *(types.FrameType, types.GeneratorType, types.CoroutineType, types.TracebackType),
}


class _Saved(NamedTuple):
    subject: Any
    holder: Any  # whose referents tell whether anything has changed
    referents: list[object]
    restore: Callable[[], None]

    def has_changed(self) -> bool:
        return not _are_the_same(gc.get_referents(self.holder), self.referents)


class _Group:
    def __init__(self, members: list[_Saved]) -> None:
        self.members = members
        self._holders = [it.holder for it in members]
        self._referents = gc.get_referents(*self._holders)

    def changed(self) -> list[_Saved]:
        if _are_the_same(gc.get_referents(*self._holders), self._referents):
            return []
        return [saved for saved in self.members if saved.has_changed()]


class Checkpoint:
    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._groups: list[_Group] = []
        self._misses: dict[Any, int] = {}  # of each cached function
        # os.environ has a copy in the C library, and is set anew for each rank.
        variables = os.environ, os.environb, vars(os.environ)["_data"]
        self._seen: dict[int, object] = {id(it): it for it in variables}

    def advance(self) -> None:
        """To the present. Only what has changed is read again."""
        gc.disable()  # it would search all that is saved, again and again
        self.modules, roots = set(sys.modules), list[Any]([sys.modules])
        members: list[_Saved | None] = []
        for group in list(self._groups):
            if changed := group.changed():
                self._groups.remove(group)
                members += (_save(it.subject) for it in group.members)
                roots += gc.get_referents(*(it.holder for it in changed))
        members += map(_save, self._discover(roots))
        saved = list(filter(None, members))
        self._groups += (_Group(saved[at : at + _GROUP]) for at in range(0, len(saved), _GROUP))
        self._misses = {cache: cache.cache_info().misses for cache in self._misses}
        gc.freeze()
        gc.enable()

    def _discover(self, waiting: list[Any]) -> Iterator[object]:
        while waiting:
            kind = type(each := waiting.pop())
            if id(each) in self._seen or (type(kind) is type and kind in _SKIPPED):
                continue
            self._seen[id(each)] = each
            if issubclass(kind, type):
                own = _dict_of_class(each)
                self._seen[id(own)] = own  # it must not be written directly
                waiting += (*own.values(), *each.__bases__)
            else:
                if kind is _CACHE:
                    self._misses[each] = 0
                elif kind is not types.FunctionType and kind.__dictoffset__:
                    with contextlib.suppress(Exception):  # Python makes it only on demand
                        waiting.append(object.__getattribute__(each, "__dict__"))
                waiting += gc.get_referents(each)
            if kind is not tuple and kind is not types.FunctionType:
                yield each

    def restore(self) -> None:
        changed = [saved for group in self._groups for saved in group.changed()]
        # Their finalizers must wait until all is in order again.
        displaced = gc.get_referents(*(it.holder for it in changed))
        for saved in changed:
            saved.restore()
        # One may remember that it has set up what has just been undone.
        for cache, misses in self._misses.items():
            if cache.cache_info().misses != misses:
                cache.cache_clear()
                self._misses[cache] = 0
        displaced.clear()


def _are_the_same(these: list[object], those: list[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _dict_of_class(cls: type) -> dict[str, Any]:
    own: dict[str, Any] = gc.get_referents(vars(type)["__dict__"].__get__(cls))[0]
    return own


def _save(each: object) -> _Saved | None:
    if (restore := _restorer(each)) is None:
        return None
    holder = _dict_of_class(cast(type, each)) if issubclass(type(each), type) else each
    return _Saved(each, holder, gc.get_referents(holder), restore)


def _restorer(each: Any) -> Callable[[], None] | None:
    kind: Any = type(each)
    if issubclass(kind, type):
        is_mutable = each.__flags__ & _IS_MUTABLE_TYPE
        return functools.partial(_restore_class, each, dict(vars(each))) if is_mutable else None
    if issubclass(kind, collections.OrderedDict):
        items = list(collections.OrderedDict.items(each))
        return functools.partial(_restore_in_order, each, items)
    if issubclass(kind, dict):
        return functools.partial(_restore_dict, each, dict(dict.items(each)))
    for base, fill in _FILLS:
        if issubclass(kind, base):
            return functools.partial(_refill, base, fill, each, list(base.__iter__(each)))
    if slots := _slots_of(kind):
        return functools.partial(_restore_slots, each, [(it, _read(it, each)) for it in slots])
    return None


def _restore_dict(live: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """It is never emptied, since it may hold the globals of the code that is running."""
    for key in dict.keys(live) - saved.keys():
        dict.__delitem__(live, key)
    dict.update(live, saved)


def _restore_in_order(live: Any, items: list[tuple[Any, Any]]) -> None:
    collections.OrderedDict.clear(live)
    for key, value in items:
        collections.OrderedDict.__setitem__(live, key, value)


def _refill(base: Any, fill: Any, live: Any, items: list[Any]) -> None:
    base.clear(live)
    fill(live, items)


def _restore_class(cls: type, saved: dict[str, Any]) -> None:
    for name in vars(cls).keys() - saved.keys():
        type.__delattr__(cls, name)
    for name, value in saved.items():
        if vars(cls).get(name, _ABSENT) is not value:
            type.__setattr__(cls, name, value)


@functools.cache
def _slots_of(kind: type) -> list[Any]:
    if kind is types.CellType:
        return [vars(kind)["cell_contents"]]
    classes = (it for it in kind.__mro__ if "__slots__" in vars(it))
    return [it for cls in classes for it in vars(cls).values() if inspect.ismemberdescriptor(it)]


def _read(slot: Any, owner: object) -> object:
    try:
        return slot.__get__(owner)
    except (AttributeError, ValueError):
        return _ABSENT


def _restore_slots(owner: object, saved: list[tuple[Any, object]]) -> None:
    for slot, value in saved:
        if _read(slot, owner) is not value:
            slot.__delete__(owner) if value is _ABSENT else slot.__set__(owner, value)
