"""Deciding which modules of a script's libraries the ranks can share, by importing them."""

from __future__ import annotations

import builtins
import importlib._bootstrap
import sys
import types
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from emulator.hosts.process.preload.effects import EffectWatcher, Reach
from emulator.hosts.process.preload.modules import import_quietly
from emulator.runtime.patches import Patches

_TRUSTED = sys.stdlib_module_names | {"torch", "numpy"}
_CONSTANTS = (type(None), bool, int, float, str, bytes)


class Survey(NamedTuple):
    """What one round of imports has shown."""

    shareable: dict[str, int]  # in the order of their imports, each with a hash of its globals
    is_clean: bool  # nothing else was imported, so ranks may be forked from this process


def survey(
    imports: Sequence[str],
    variables: Collection[str],
    seams: Patches,
    expected: Mapping[str, int] | None = None,
) -> Survey:
    """Makes the imports in order. `variables` are those that differ between ranks.

    Leaving modules out changes the order of the rest, which one of them may notice. So a module
    is shareable only if its globals turn out as `expected` from the survey before.
    """
    with Patches() as patches:
        graph = _ImportGraph(patches, EffectWatcher(patches, variables, seams))
        graph.make(imports)
    if expected is not None:
        graph.own.update(name for name, it in graph.digests.items() if it != expected.get(name, 0))
    own = graph.with_importers(graph.own)
    shareable = {name: graph.digests[name] for name in graph.loaded() if name not in own}
    return Survey(shareable, is_clean=not own and not graph.has_stopped)


class _Stop(BaseException):
    """Ends an import after which nothing can be shared."""


class _ImportGraph:
    """Records which module imports which, and whose own code has an effect."""

    def __init__(self, patches: Patches, effects: EffectWatcher) -> None:
        self.own: set[str] = set()  # what each rank must import itself
        self.digests: dict[str, int] = {}
        self.has_stopped = False
        self._effects = effects
        self._begun: dict[str, None] = {}
        self._loading: list[str] = []
        self._importers: defaultdict[str, set[str]] = defaultdict(set)
        patches.wrap(importlib._bootstrap, "_load_unlocked", self._load)
        # Only these two see an import of a module that is loaded already.
        patches.wrap(importlib._bootstrap, "_gcd_import", self._import_by_name)
        patches.stand_in(builtins, "__import__", self._import_statement)

    def make(self, imports: Sequence[str]) -> None:
        for each in imports:
            self._loading = [""]  # a lazy package runs code outside any module's import
            self._effects.begin(is_trusted=False)
            if not import_quietly(each):  # the rank will not get past it
                self.has_stopped = True
            self._judge_current()
            self._loading = []
            if self.has_stopped:
                return

    def loaded(self) -> Iterator[str]:
        return (name for name in self._begun if name in self.digests and name in sys.modules)

    def with_importers(self, modules: Collection[str]) -> set[str]:
        found, pending = set(modules), list(modules)
        while pending:
            new = self._importers[pending.pop()] - found
            found |= new
            pending += new
        return found

    def _load(self, load: Any, spec: ModuleSpec) -> Any:
        if not self._is_watching():  # whatever torch imports counts as a part of it
            return load(spec)
        self._judge_current()
        if self.has_stopped:
            raise _Stop
        name = spec.name
        self._note_import(name)
        if package := name.rpartition(".")[0]:
            self._importers[package].add(name)
        self._begun[name] = None
        self._loading.append(name)
        self._effects.begin(_is_trusted(name))
        try:
            module = load(spec)
        finally:
            self._judge_current()
            self._loading.pop()
            self._effects.begin(is_trusted=False)
        self.digests[name] = 0 if _is_trusted(name) else _digest(module)
        return module

    def _judge_current(self) -> None:
        """Ends a stretch of the innermost module's own code."""
        if (reach := self._effects.end()) is Reach.ALL_LATER:
            self.has_stopped = True
        if reach or self.has_stopped:
            self.own.add(self._loading[-1])

    def _is_watching(self) -> bool:
        return bool(self._loading) and not _is_trusted(self._loading[-1])

    def _note_import(self, name: str) -> None:
        if self._is_watching():
            self._importers[name].add(self._loading[-1])

    def _import_by_name(self, real: Any, name: str, package: Any = None, level: int = 0) -> Any:
        module = real(name, package, level)
        self._note_import(_absolute(name, package, level))
        return module

    def _import_statement(
        self,
        real: Any,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> Any:
        module = real(name, globals, locals, fromlist, level)
        name = _absolute(name, globals and globals.get("__package__"), level)
        self._note_import(name)
        for member in fromlist or ():
            self._note_import(f"{name}.{member}")
            # A lazy package imports a member's module only for the first that asks.
            value: Any = _globals(module).get(member)
            if issubclass(type(value), type | types.FunctionType):
                self._note_import(str(value.__module__))
        return module


def _absolute(name: str, package: str | None, level: int) -> str:
    if not (level and package):
        return name
    return ".".join(filter(None, (package.rsplit(".", level - 1)[0], name)))


def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in _TRUSTED


def _globals(module: object) -> dict[str, Any]:
    """`vars()` would trigger the import of a lazily loaded module."""
    is_module = issubclass(type(module), types.ModuleType)
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__") if is_module else {}
    return namespace


def _digest(module: object) -> int:
    """Hashes the constants, and where the functions and classes came from."""
    values = (item for item in _globals(module).items() if type(item[1]) is not types.ModuleType)
    return hash(frozenset((name, _identity(value)) for name, value in values))


def _identity(value: object) -> object:
    if type(value) in _CONSTANTS:
        return repr(value)
    if type(value) is types.FunctionType:
        return value.__code__.co_filename, value.__code__.co_firstlineno
    kind = value if issubclass(type(value), type) else type(value)
    return tuple(map(type.__repr__, type.__getattribute__(kind, "__mro__")))
