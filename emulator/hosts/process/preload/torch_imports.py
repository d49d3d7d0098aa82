"""The parts of torch that a function's ranks need, which are imported once before they start.

torch imports some parts on first use. Its compiler alone would cost each rank seconds in every run.
"""

from __future__ import annotations

import functools
import itertools
import sys
import warnings
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from typing import NamedTuple

from emulator.hosts.process.preload.modules import find_preloads, import_quietly
from emulator.model.job import EntryPoint, Function, Script
from emulator.model.source import Origin, origin

# What earlier ranks had to import themselves, in order.
_torch_modules: dict[str, None] = {}
_native_modules: dict[str, None] = {}
_failed_imports: set[str] = set()


class RankImports(NamedTuple):
    """Sent by a rank before it exits: the modules that it had to import itself."""

    modules: tuple[str, ...]  # of torch
    native: tuple[str, ...]  # extension modules of other libraries

    @staticmethod
    def since(count: int) -> RankImports:
        """Reads only the newest modules: touching all would copy a thousand pages in a fork."""
        names = list(itertools.islice(reversed(sys.modules), max(len(sys.modules) - count, 0)))
        origins = {name: origin(file) for name in names if (file := file_of_module(name))}
        return RankImports(
            tuple(name for name in origins if origins[name] is Origin.TORCH),
            tuple(name for name in origins if origins[name] is Origin.LIBRARY and is_native(name)),
        )


def file_of_module(name: str) -> str:
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""


def is_native(name: str) -> bool:
    return file_of_module(name).endswith(tuple(EXTENSION_SUFFIXES)) or name.startswith("torch._C.")


def remember(imported: RankImports) -> None:
    _torch_modules.update(dict.fromkeys(imported.modules))
    _native_modules.update(dict.fromkeys(imported.native))


def modules_for_reuse(program: Script | Function) -> tuple[str, ...]:
    """Returns what a reused interpreter must import in advance, as it cannot unload native code.

    A script's libraries are left out, because they may read their rank on import.
    """
    if isinstance(program, Script):
        return (*_torch_modules, *(name for name in _native_modules if name.startswith("numpy.")))
    return tuple(_native_modules)


def modules_needed_by(function: Function) -> tuple[str, ...]:
    """Returns the torch modules that the function's file names, or that earlier ranks imported."""
    call = function.call
    file = call.file if isinstance(call, EntryPoint) else function.namespace.get("__file__")
    return (*(_torch_modules_in(file) if isinstance(file, str) else ()), *_torch_modules)


@functools.cache
def _torch_modules_in(file: str) -> tuple[str, ...]:
    return find_preloads(Script(file)).torch


def import_all(modules: Iterable[str]) -> None:
    for module in modules:
        if module not in sys.modules and module not in _failed_imports:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if not import_quietly(module):
                    _failed_imports.add(module)
