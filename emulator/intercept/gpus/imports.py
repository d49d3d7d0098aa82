"""Patches for modules that are slow to import, and so are only touched once someone else has."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from emulator.intercept.patches import Patches

Install = Callable[[Patches, Any], None]

_waiting: dict[str, tuple[Patches, Install]] = {}


def once_imported(patches: Patches, module: str, install: Install) -> None:
    _waiting[module] = patches, install
    patches.callback(_waiting.pop, module, None)


def catch_up() -> None:
    """The mode calls this, so it comes before any torch function that follows the import."""
    if sys.modules.keys().isdisjoint(_waiting):
        return
    for name in sys.modules.keys() & _waiting:
        module = sys.modules[name]
        if module is not None and not getattr(module.__spec__, "_initializing", False):
            patches, install = _waiting.pop(name)
            install(patches, module)
