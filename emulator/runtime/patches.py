"""Replacing things for the length of a run, and putting them back."""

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

_ABSENT = object()
Namespace = dict[str, Any]


class Patches(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        # One callback for all of them, since a small run makes dozens.
        self._originals: list[tuple[object, str, object]] = []
        self.callback(_put_back, self._originals)

    def set(self, owner: object, name: str, value: object) -> None:
        self._originals.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Calls of a function or method become `around(original, *args, **kwargs)`."""
        original = getattr(owner, name)
        make = _wrapper.__wrapped__ if type(original).__hash__ is None else _wrapper
        self.set(owner, name, make(original, around))

    def stand_in(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """As `wrap`, for a built-in function."""
        self.set(owner, name, _stand_in(getattr(owner, name), around))

    def set_on_built_in(self, kind: type, name: str, value: object) -> None:
        """The class is immutable, and a subclass in its place would break isinstance and pickle."""
        self.callback(_set_on_built_in, kind, name, vars(kind)[name])
        _set_on_built_in(kind, name, value)


def _set_on_built_in(kind: type, name: str, value: object) -> None:
    gc.get_referents(vars(kind))[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _put_back(originals: list[tuple[object, str, object]]) -> None:
    for owner, name, original in reversed(originals):
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@functools.lru_cache(maxsize=256, typed=True)
def _wrapper(original: Any, around: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return functools.wraps(original)(wrapper) if inspect.isfunction(original) else wrapper


class StandIn:
    """Takes a built-in function's place. Like one, it does not become a method in a class."""

    def __init__(self, original: Any, around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original = original
        self._around = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    # Sets such as `os.supports_dir_fd` hold the original.
    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._original == other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (self._original.__module__, self._original.__name__)


_stand_in = functools.lru_cache(maxsize=64, typed=True)(StandIn)


def _look_up(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


class Aliases:
    """Swaps objects under every name that a module has for them, as `from x import y` makes.

    A stand-in that someone keeps after the run must therefore act as its original.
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
        """Modules are searched once; `unfinished` namespaces, which may have grown, each time."""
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
        """Search the modules that are new since the last time."""
        if self._last_seen == (len(sys.modules), next(reversed(sys.modules))):
            return
        self._last_seen = len(sys.modules), next(reversed(sys.modules))
        for name in sys.modules.keys() - self._scanned:
            self._scanned.add(name)
            if not name.startswith(("emulator.", "hwmode.")):
                with contextlib.suppress(AttributeError, KeyError):
                    # Not vars(): that would set off lazily loaded modules.
                    namespace = object.__getattribute__(sys.modules[name], "__dict__")
                    self._names += self._search(namespace)

    def _search(self, namespace: Namespace) -> list[tuple[Namespace, str]]:
        if self._ids.isdisjoint(map(id, list(namespace.values()))):  # as most are
            return []
        return [
            (namespace, name) for name, value in list(namespace.items()) if id(value) in self._ids
        ]
