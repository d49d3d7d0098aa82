"""Restoring an interpreter's Python objects to an earlier state, where there is no fork.

Everything that a module leads to is covered: its globals, classes and closures, and the containers
in them. Modules that were imported after the checkpoint are forgotten.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import itertools
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_ABSENT = object()
_BATCH_SIZE = 64
_IS_MUTABLE_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_CACHED_FUNCTION: Any = type(functools.cache(bool))
_SEQUENCES_AND_SETS: list[tuple[Any, Any]] = [
    (list, list.extend),
    (set, set.update),
    (collections.deque, collections.deque.extend),
]
# Objects of these types hold nothing that can change, or belong to the running code.
_SKIPPED = {
    *(str, bytes, int, float, bool, type(None), types.CodeType),
    *(types.FrameType, types.GeneratorType, types.CoroutineType, types.TracebackType),
    *map(type, ({}.keys(), {}.values(), {}.items())),  # these could lead to a class's own dict
}


class _Saved(NamedTuple):
    subject: Any
    contents: list[object]  # what it held at the checkpoint
    restore: Callable[[], None]


class _Batch:
    """Saved objects that are compared with their present state in one go, since few change."""

    def __init__(self, members: list[_Saved]) -> None:
        self.members = members
        subjects = [saved.subject for saved in members]
        self._instances = [subject for subject in subjects if not _is_a_class(subject)]
        self._class_attributes = list(map(_attributes_of, filter(_is_a_class, subjects)))
        self._saved_contents = self._contents()

    def _contents(self) -> list[object]:
        return [*gc.get_referents(*self._instances), *itertools.chain(*self._class_attributes)]

    def changed(self) -> list[_Saved]:
        if _are_identical(self._contents(), self._saved_contents):
            return []
        return [
            saved
            for saved in self.members
            if not _are_identical(_contents_of(saved.subject), saved.contents)
        ]


class Checkpoint:
    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._batches: list[_Batch] = []
        self._cached_functions: dict[int, Any] = {}  # by the id of the dict that holds the cache
        # `os.environ` is left out: the C library has a copy of it, and each rank sets it anew.
        variables = os.environ, os.environb, vars(os.environ)["_data"]
        self._seen: dict[int, object] = {id(mapping): mapping for mapping in variables}

    def advance(self) -> None:
        """Moves the checkpoint to the present. Only objects that have changed are read again."""
        gc.disable()  # the collector would search all the saved copies again and again
        self.modules, roots = set(sys.modules), list[Any]([sys.modules])
        members: list[_Saved | None] = []
        for batch in list(self._batches):
            if changed := batch.changed():
                self._batches.remove(batch)
                members += (_save(member.subject) for member in batch.members)
                roots += (part for saved in changed for part in _contents_of(saved.subject))
        members += map(_save, self._discover(roots))
        saved = list(filter(None, members))
        self._batches += (
            _Batch(saved[at : at + _BATCH_SIZE]) for at in range(0, len(saved), _BATCH_SIZE)
        )
        gc.freeze()
        gc.enable()

    def _discover(self, pending: list[Any]) -> Iterator[object]:
        while pending:
            kind = type(subject := pending.pop())
            if id(subject) in self._seen or (type(kind) is type and kind in _SKIPPED):
                continue
            self._seen[id(subject)] = subject
            if issubclass(kind, type):
                pending += (*_attributes_of(subject), *subject.__bases__)
            elif kind is types.MappingProxyType:  # its dict may be a class's, so it is not saved
                with contextlib.suppress(Exception):
                    pending += subject.values()
            else:
                if kind is _CACHED_FUNCTION:
                    self._cached_functions[id(_cache_of(subject))] = subject
                elif kind is not types.FunctionType and kind.__dictoffset__:
                    with contextlib.suppress(Exception):  # Python creates the dict only on demand
                        pending.append(object.__getattribute__(subject, "__dict__"))
                pending += gc.get_referents(subject)
            if kind is not tuple and kind is not types.FunctionType:
                yield subject

    def restore(self) -> None:
        changed = [saved for batch in self._batches for saved in batch.changed()]
        # The finalizers of displaced objects must wait until everything is restored.
        displaced = [_contents_of(saved.subject) for saved in changed]
        for saved in changed:
            # The entries of an `lru_cache` are linked in C, and putting one back would crash.
            if (function := self._cached_functions.get(id(saved.subject))) is not None:
                function.cache_clear()
            else:
                saved.restore()
        displaced.clear()


def _cache_of(function: Any) -> object:
    """Returns the dict in which `lru_cache` keeps this function's results."""
    dicts = [part for part in gc.get_referents(function) if type(part) is dict]
    return [part for part in dicts if part is not vars(function)][-1]  # results come before it


def _are_identical(these: list[object], those: list[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _attributes_of(cls: type) -> Any:
    """Returns a live view of a class's own attributes, whatever its metaclass overrides."""
    return vars(type)["__dict__"].__get__(cls).values()


def _is_a_class(subject: object) -> bool:
    return issubclass(type(subject), type)


def _contents_of(subject: Any) -> list[object]:
    return list(_attributes_of(subject)) if _is_a_class(subject) else gc.get_referents(subject)


def _save(subject: Any) -> _Saved | None:
    restore = _restorer(subject)
    return None if restore is None else _Saved(subject, _contents_of(subject), restore)


def _restorer(subject: Any) -> Callable[[], None] | None:
    """Returns a function that restores the object's present contents, if those can change."""
    kind: Any = type(subject)
    if issubclass(kind, type):
        if not subject.__flags__ & _IS_MUTABLE_TYPE:
            return None
        return functools.partial(_restore_class, subject, dict(vars(subject)))
    if issubclass(kind, collections.OrderedDict):
        items = list(collections.OrderedDict.items(subject))
        return functools.partial(_restore_in_order, subject, items)
    if issubclass(kind, dict):
        return functools.partial(_restore_dict, subject, dict(dict.items(subject)))
    for base, fill in _SEQUENCES_AND_SETS:
        if issubclass(kind, base):
            return functools.partial(_refill, base, fill, subject, list(base.__iter__(subject)))
    if slots := _slots_of(kind):
        values = [(slot, _read_slot(slot, subject)) for slot in slots]
        return functools.partial(_restore_slots, subject, values)
    return None


def _restore_dict(live: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Never empties the dict, which may hold the globals of the running code."""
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
    classes = (cls for cls in kind.__mro__ if "__slots__" in vars(cls))
    members = (member for cls in classes for member in vars(cls).values())
    return list(filter(inspect.ismemberdescriptor, members))


def _read_slot(slot: Any, owner: object) -> object:
    try:
        return slot.__get__(owner)
    except (AttributeError, ValueError):
        return _ABSENT


def _restore_slots(owner: object, saved: list[tuple[Any, object]]) -> None:
    for slot, value in saved:
        if _read_slot(slot, owner) is value:
            continue
        if value is _ABSENT:
            slot.__delete__(owner)
        else:
            slot.__set__(owner, value)
