"""A project's own `emulator` or `hwmode`, which dryrank's packages cannot be imported beside.

This imports neither, so that it can speak when they are hidden.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder

PACKAGES = ("emulator", "hwmode")

_HOME = os.path.realpath(os.path.join(os.path.realpath(__file__), "../../.."))


def complaint(name: str, file: str | None) -> str | None:
    """Unless the module of this name in this file is dryrank's."""
    if file is None or os.path.realpath(file) == os.path.join(_HOME, name, "__init__.py"):
        return None
    place = os.path.dirname(file) if os.path.basename(file) == "__init__.py" else file
    return f"{place}: dryrank has a package of this name; rename yours"


def file_in(folders: Iterable[str], name: str) -> str | None:
    spec = PathFinder.find_spec(name, list(folders))
    return spec.origin if spec else None


def name_clash() -> str | None:
    """What to tell the user, if an import would give theirs in place of ours, or the reverse."""
    for name in PACKAGES:
        for file in (getattr(sys.modules.get(name), "__file__", None), file_in(sys.path, name)):
            if message := complaint(name, file):
                return message
    return None
