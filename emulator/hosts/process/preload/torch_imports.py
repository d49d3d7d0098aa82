"""The parts of torch that a function's ranks need, which are imported once, before they start.

torch imports some on first use, and the compiler alone would cost every rank of every run seconds.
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
from emulator.model.job import Entry, Function, Script
from emulator.model.source import Origin, origin

_learned: dict[str, None] = {}
_native: dict[str, None] = {}
_broken: set[str] = set()


class Imported(NamedTuple):
    """From a rank that is about to exit: what it had to import itself."""

    modules: tuple[str, ...]  # of torch
    native: tuple[str, ...]  # of other libraries

    @staticmethod
    def since(count: int) -> Imported:
        """Only the newest are read: in a fork, to touch all would copy a thousand pages."""
        names = list(itertools.islice(reversed(sys.modules), max(len(sys.modules) - count, 0)))
        origins = {name: origin(file) for name in names if (file := file_of_module(name))}
        return Imported(
            tuple(name for name in origins if origins[name] is Origin.TORCH),
            tuple(name for name in origins if origins[name] is Origin.LIBRARY and is_native(name)),
        )


def file_of_module(name: str) -> str:
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""


def is_native(name: str) -> bool:
    return file_of_module(name).endswith(tuple(EXTENSION_SUFFIXES)) or name.startswith("torch._C.")


def learn(imported: Imported) -> None:
    _learned.update(dict.fromkeys(imported.modules))
    _native.update(dict.fromkeys(imported.native))


def for_a_reused_interpreter(program: Script | Function) -> tuple[str, ...]:
    """It cannot unload native code. A script's libraries may read their rank on import."""
    if isinstance(program, Script):
        return (*_learned, *(name for name in _native if name.startswith("numpy.")))
    return tuple(_native)


def expected_of(function: Function) -> tuple[str, ...]:
    """What its file names, and what earlier ranks have imported."""
    call = function.call
    file = call.file if isinstance(call, Entry) else function.namespace.get("__file__")
    return (*(_named_in(file) if isinstance(file, str) else ()), *_learned)


@functools.cache
def _named_in(file: str) -> tuple[str, ...]:
    return find_preloads(Script(file)).torch


def import_here(modules: Iterable[str]) -> None:
    for module in modules:
        if module not in sys.modules and module not in _broken:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if not import_quietly(module):
                    _broken.add(module)
