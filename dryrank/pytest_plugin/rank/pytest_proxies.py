"""What a rank in another interpreter has in place of pytest's `request` and `config`."""

from __future__ import annotations

import argparse
import io
from collections.abc import Iterator
from typing import Any, NoReturn

import pytest
from _pytest._io import TerminalWriter

from dryrank.pytest_plugin.rank.rank_events import PLAIN_TYPES
from emulator.hosts.pickling import functions


def is_picklable(value: object, stand_in: functions.StandIn | None = None) -> bool:
    try:
        functions.dumps(value, stand_in)
    except Exception:
        return False
    return True


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return type(value) in PLAIN_TYPES or type(value).__module__.startswith("pathlib")


class _Proxy:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"`{name}` stays in the pytest process, and this rank is in another")


class ConfigProxy(_Proxy):
    """Holds the options and ini settings that are plain data."""

    def __init__(self, config: Any) -> None:
        options = {name: value for name, value in vars(config.option).items() if _is_plain(value)}
        self.option, self.rootpath = argparse.Namespace(**options), config.rootpath
        self._flags = dict(config._opt2dest) if hasattr(config, "_opt2dest") else {}
        self._flags |= getattr(config._parser, "_opt2dest", {})
        self._settings = dict(_settings(config))
        self.pluginmanager = self

    def getoption(self, name: str, *default: object, **named: object) -> object:
        defaults = [*default, *([named["default"]] if "default" in named else [])]
        return getattr(self.option, self._flags.get(name, name), *defaults)

    getvalue = getoption

    def getini(self, name: str) -> object:
        if name not in self._settings:
            raise ValueError(f"unknown configuration value: {name!r}")
        return self._settings[name]

    # pytest calls the remaining methods when it explains a failed comparison.

    def get_verbosity(self, kind: str | None = None) -> int:
        level = self._settings.get(f"verbosity_{kind}", "auto")
        return int(self.option.verbose if level == "auto" else level)

    def get_terminal_writer(self) -> TerminalWriter:
        return TerminalWriter(io.StringIO())

    def has_plugin(self, name: str) -> bool:
        return False


def _settings(config: Any) -> Iterator[tuple[str, Any]]:
    for name in config._parser._inidict:
        try:
            value = config.getini(name)
        except (ValueError, TypeError, pytest.UsageError):
            continue
        if _is_plain(value):
            yield name, value


class NodeProxy(_Proxy):
    def __init__(self, item: pytest.Function) -> None:
        self.name, self.originalname = item.name, item.originalname
        self.nodeid, self.path = str(item.nodeid), item.path
        # Parameters may be large, and this test's own are sent anyway.
        marks = (mark for mark in item.iter_markers() if mark.name != "parametrize")
        self._marks = list(filter(is_picklable, marks))

    def iter_markers(self, name: str | None = None) -> Iterator[pytest.Mark]:
        return (mark for mark in self._marks if name in (None, mark.name))

    def get_closest_marker(self, name: str, default: object = None) -> object:
        return next(self.iter_markers(name), default)


class RequestProxy(_Proxy):
    def __init__(self, request: Any) -> None:
        for name in ("config", "scope", "fixturename", "fixturenames", "param", "path"):
            if hasattr(request, name):
                setattr(self, name, getattr(request, name))
        if request.scope == "function":
            self.node = request.node
