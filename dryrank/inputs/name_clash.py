"""Detecting a project's own `emulator` or `hwmode`, which would hide dryrank's packages.

This module imports neither package, so that it works while they are hidden.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder

PACKAGES = ("emulator", "hwmode")

_INSTALL_FOLDER = os.path.realpath(os.path.join(os.path.realpath(__file__), "../../.."))


def clash_message(name: str, file: str | None) -> str | None:
    """Returns None if there is no such file, or if it is dryrank's own package."""
    if file is None or os.path.realpath(file) == os.path.join(_INSTALL_FOLDER, name, "__init__.py"):
        return None
    place = os.path.dirname(file) if os.path.basename(file) == "__init__.py" else file
    return f"{place}: dryrank has a package of this name; rename yours"


def find_module_file(folders: Iterable[str], name: str) -> str | None:
    spec = PathFinder.find_spec(name, list(folders))
    return spec.origin if spec else None


def name_clash() -> str | None:
    """Returns a message if an import would mix up the user's package and dryrank's."""
    for name in PACKAGES:
        for file in (
            getattr(sys.modules.get(name), "__file__", None),
            find_module_file(sys.path, name),
        ):
            if message := clash_message(name, file):
                return message
    return None
