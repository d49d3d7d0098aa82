"""`logging` on threads: the levels, handlers and filters that a rank sets are its own."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from typing import Any

from emulator.hosts.thread.overlays import Place, own_overlay
from emulator.model.source import walk
from emulator.runtime.patches import Patches

_SETTINGS = frozenset({"level", "handlers", "filters", "propagate", "disabled", "disable"})
_manager: Any = logging.Logger.manager


class _Settings(Place):
    """Of one logger, or of the manager, which keeps what `logging.disable` has set."""

    def __init__(self, owner: object) -> None:
        self._namespace, self.key = vars(owner), (id(owner), "logging")
        self._names = self._namespace.keys() & {*_SETTINGS, "_disable"}
        self.hidden = {k: v.copy() if isinstance(v, list) else v for k, v in self.get().items()}

    def get(self) -> dict[str, Any]:
        return {name: self._namespace[name] for name in self._names}

    def put(self, value: dict[str, Any]) -> None:
        is_other_level = any(value.get(it) != self._namespace.get(it) for it in _LEVELS)
        self._namespace.update(value)
        if is_other_level:
            _manager._clear_cache()


_LEVELS = ("level", "_disable")


def _claim(owner: object) -> None:
    """A module is imported by one rank for all, and so is what it sets up as it loads."""
    overlay = own_overlay()
    if overlay and not any(it.function == "_find_and_load" for it in walk(sys._getframe())):
        overlay.keep(_Settings(owner))


def _set(owner: object, name: str, value: object) -> None:
    if name in _SETTINGS and (owner is _manager or "_cache" in vars(owner)):  # once it is made
        _claim(owner)
    object.__setattr__(owner, name, value)


def _change(change: Callable[..., None], logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
    _claim(logger)
    change(logger, *args, **kwargs)


def install(patches: Patches) -> None:
    for kind in (logging.Logger, logging.Manager):
        patches.set(kind, "__setattr__", _set)
    for name in ("addHandler", "removeHandler", "addFilter", "removeFilter"):
        patches.wrap(logging.Logger, name, _change)
