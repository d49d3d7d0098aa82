"""The parts of torch that a function's ranks need, which are imported once, before they start.

torch imports some on first use, and the compiler alone would cost every rank of every run seconds.
"""

from __future__ import annotations

import functools
import itertools
import sys
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from emulator.hosts.preload import find_preloads, import_quietly
from emulator.job import Entry, Function, Script
from emulator.trace.source import Origin, origin

_learned: dict[str, None] = {}


class Imported(NamedTuple):
    """From a rank that is about to exit: what it had to import itself."""

    modules: tuple[str, ...]

    @staticmethod
    def since(count: int) -> Imported:
        """Only the newest are read: in a fork, to touch all would copy a thousand pages."""
        names = list(itertools.islice(reversed(sys.modules), max(len(sys.modules) - count, 0)))
        return Imported(tuple(filter(_is_of_torch, names)))


def _is_of_torch(name: str) -> bool:
    if not name.startswith("torch."):
        return False
    return origin(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "") is Origin.TORCH


def learn(imported: Imported) -> None:
    _learned.update(dict.fromkeys(imported.modules))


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


_broken: set[str] = set()
