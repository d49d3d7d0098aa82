"""Replacing attributes and functions for the length of a run, and restoring them afterwards."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from emulator.model.source import Origin, origin

_ABSENT = object()
Namespace = dict[str, Any]


class Patches(contextlib.ExitStack):
    """Attribute replacements that are undone, newest first, when the stack closes."""

    def __init__(self) -> None:
        super().__init__()
        # One callback restores them all, since even a small run makes dozens.
        self._originals: list[tuple[object, str, object]] = []
        self.callback(_restore, self._originals)

    def set(self, owner: object, name: str, value: object) -> None:
        self._originals.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Turns calls of a function or method into `around(original, *args, **kwargs)`."""
        original = getattr(owner, name)
        make = _wrapper.__wrapped__ if type(original).__hash__ is None else _wrapper
        self.set(owner, name, make(original, around))

    def stand_in(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Like `wrap`, for a built-in function."""
        self.set(owner, name, _stand_in(getattr(owner, name), around))

    def set_below(self, owner: object, name: str, value: object) -> None:
        """Replaces a built-in function inside the stand-ins that are there."""
        self.set(*_place_of_built_in(owner, name), value)

    def set_on_built_in(self, kind: type, name: str, value: object) -> None:
        """Like `set`, for a class that is implemented in C."""
        self.callback(_force_attribute, kind, name, vars(kind)[name])
        _force_attribute(kind, name, value)


def _force_attribute(kind: type, name: str, value: object) -> None:
    """Writes into the namespace of an immutable class, for which Python has no supported call.

    Locks, `datetime.now` and `DirEntry.stat` need it. A subclass under the same name would break
    `isinstance` and pickling, and would miss the instances that C code or an earlier import made.
    """
    gc.get_referents(vars(kind))[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _restore(originals: list[tuple[object, str, object]]) -> None:
    for owner, name, original in reversed(originals):
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@functools.lru_cache(maxsize=256, typed=True)
def _wrapper(original: Any, around: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return around(original, *args, **kwargs)
        except OSError as error:
            hide_own_frames(error)
            raise

    return functools.wraps(original)(wrapper) if inspect.isfunction(original) else wrapper


def hide_own_frames(error: BaseException) -> None:
    """Unlinks dryrank's frames, so that a program which prints the traceback shows only its own.

    A bare `raise` after this does not add the current frame again.
    """
    entries, entry = [], error.__traceback__
    while entry is not None:
        if origin(entry.tb_frame.f_code.co_filename) is not Origin.DRYRANK:
            entries.append(entry)
        entry = entry.tb_next
    for outer in reversed(entries):
        outer.tb_next, entry = entry, outer
    error.__traceback__ = entry


def overriding_method(name: str, function: Callable[..., Any]) -> property:
    """For a method that instances store as an attribute, which only a property overrides."""

    def store(instance: object, value: object) -> None:
        vars(instance)[name] = value

    return property(lambda instance: functools.partial(function, instance), store)


class StandIn:
    """Replaces a built-in function. Like the original, it does not bind as a method in a class."""

    def __init__(self, original: Any, around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original = original
        self._around = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._around(self._original, *args, **kwargs)
        except OSError as error:
            hide_own_frames(error)
            raise

    # It equals the original, because sets such as `os.supports_dir_fd` hold that.
    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._original == other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return look_up, (self._original.__module__, self._original.__name__)


_stand_in = functools.lru_cache(maxsize=64, typed=True)(StandIn)


def _place_of_built_in(owner: object, name: str) -> tuple[object, str]:
    while isinstance(stand_in := getattr(owner, name), StandIn):
        owner, name = stand_in, "_original"
    return owner, name


def built_in(owner: object, name: str) -> Any:
    return getattr(*_place_of_built_in(owner, name))


def look_up(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


class Aliases:
    """Replaces objects under every name that a module has for them, as after `from x import y`.

    A replacement that someone keeps after the run must behave as its original does.
    """

    def __init__(self, pairs: Iterable[tuple[object, object]]) -> None:
        self._pairs = list(pairs)  # keeps the ids below alive
        self._forward = {id(real): stand_in for real, stand_in in self._pairs}
        self._back = {id(stand_in): real for real, stand_in in self._pairs}
        self._ids = {*self._forward, *self._back}
        self._scanned: set[str] = set()
        self._last_seen = 0, ""
        self._names: list[tuple[Namespace, str]] = []

    @contextlib.contextmanager
    def swapped(self, unfinished: Iterable[Namespace]) -> Iterator[None]:
        """Modules are searched once, and the `unfinished` namespaces, which may grow, each time."""
        extra = list(unfinished)
        self._swap(self._forward, extra)
        try:
            yield
        finally:
            self._swap(self._back, extra)

    def _swap(self, table: dict[int, object], extra: list[Namespace]) -> None:
        self.scan()
        for namespace, name in self._names + [n for space in extra for n in self._search(space)]:
            if (replacement := table.get(id(namespace.get(name)))) is not None:
                namespace[name] = replacement

    def scan(self) -> None:
        """Searches the modules that have been imported since the last search."""
        if self._last_seen == (len(sys.modules), next(reversed(sys.modules))):
            return
        self._last_seen = len(sys.modules), next(reversed(sys.modules))
        for name in sys.modules.keys() - self._scanned:
            self._scanned.add(name)
            if not name.startswith(("emulator.", "hwmode.")):
                with contextlib.suppress(AttributeError, KeyError):
                    # `vars()` would trigger the import of a lazily loaded module.
                    namespace = object.__getattribute__(sys.modules[name], "__dict__")
                    self._names += self._search(namespace)

    def _search(self, namespace: Namespace) -> list[tuple[Namespace, str]]:
        if self._ids.isdisjoint(map(id, list(namespace.values()))):  # quick, and true of most
            return []
        items = list(namespace.items())
        return [(namespace, name) for name, value in items if id(value) in self._ids]
