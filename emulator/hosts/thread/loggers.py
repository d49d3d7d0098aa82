"""`logging` on threads: the levels, handlers and filters that a rank sets are its own."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from typing import Any

from emulator.hosts.activity import is_importing
from emulator.hosts.thread.overlays import SwappedValue, own_overlay
from emulator.model.source import walk
from emulator.runtime.patches import Patches

_SETTINGS = frozenset({"level", "handlers", "filters", "propagate", "disabled", "disable"})
_LEVELS = ("level", "_disable")
_manager: Any = logging.Logger.manager


class _LoggerSettings(SwappedValue):
    """The settings of one logger, or of the manager, which holds `logging.disable`'s level."""

    def __init__(self, owner: object) -> None:
        self._namespace, self.key = vars(owner), (id(owner), "logging")
        self._names = self._namespace.keys() & {*_SETTINGS, "_disable"}
        self.inactive = {
            name: value.copy() if isinstance(value, list) else value
            for name, value in self.get().items()
        }

    def get(self) -> dict[str, Any]:
        return {name: self._namespace[name] for name in self._names}

    def set(self, value: dict[str, Any]) -> None:
        is_other_level = any(value.get(name) != self._namespace.get(name) for name in _LEVELS)
        self._namespace.update(value)
        if is_other_level:
            _manager._clear_cache()


def _make_private(owner: object) -> None:
    """Settings made during an import stay shared, since one rank imports a module for all."""
    overlay = own_overlay()
    if overlay and not is_importing(walk(sys._getframe())):
        overlay.add_once(_LoggerSettings(owner))


def _set_attribute(owner: object, name: str, value: object) -> None:
    # a logger's constructor sets `_cache` last
    if name in _SETTINGS and (owner is _manager or "_cache" in vars(owner)):
        _make_private(owner)
    object.__setattr__(owner, name, value)


def _change_logger(
    method: Callable[..., None], logger: logging.Logger, *args: Any, **kwargs: Any
) -> None:
    _make_private(logger)
    method(logger, *args, **kwargs)


def install(patches: Patches) -> None:
    for kind in (logging.Logger, logging.Manager):
        patches.set(kind, "__setattr__", _set_attribute)
    for name in ("addHandler", "removeHandler", "addFilter", "removeFilter"):
        patches.wrap(logging.Logger, name, _change_logger)
