"""A spawned rank imports the user's modules again, and misses its parent's changes to them."""

from __future__ import annotations

import importlib._bootstrap
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from emulator.hosts.pickling.functions import can_be_imported
from emulator.hosts.process.preload.torch_imports import file_of_module, is_native
from emulator.model.source import Origin, origin

_MAIN = ("__main__", "__mp_main__")


def reimport_user_modules() -> None:
    """Makes a fork import the user's modules again, as a new interpreter would."""
    files = {name: file for name in list(sys.modules) if (file := file_of_module(name))}
    own = [name for name in files if origin(files[name]) is Origin.USER and name not in _MAIN]
    names = [name for name in own if not is_native(name) and can_be_imported(name, files[name])]
    parents_modules = {name: sys.modules.pop(name) for name in names}
    bootstrap: Any = importlib._bootstrap
    load = bootstrap._load_unlocked

    def load_or_reuse(spec: ModuleSpec) -> Any:
        """A library that the fork has kept may refuse to register a name for the second time."""
        try:
            return load(spec)
        except Exception:
            if spec.name not in parents_modules:
                raise
            return sys.modules.setdefault(spec.name, parents_modules[spec.name])

    bootstrap._load_unlocked = load_or_reuse
