"""Pickling a function for another interpreter, with its file's name intact."""

from __future__ import annotations

import contextlib
import io
import marshal
import operator
import os
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle

from emulator.model.source import Origin, origin

# Returns the object to send in place of another, or None to send that one itself.
StandIn = Callable[[object], object]


class UnpicklesAs(NamedTuple):
    """Unpickling this gives the result of `function(*args)`."""

    function: Callable[..., object]
    args: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


class _FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, stand_in: StandIn | None) -> None:
        super().__init__(file)
        self.stand_in = stand_in  # a caller that passes this handles unimportable modules itself
        self.registrations = contextlib.ExitStack()
        self._considered: set[str] = set()

    def reducer_override(self, value: object) -> Any:
        if self.stand_in and (other := self.stand_in(value)) is not None:
            return operator.getitem, ([other], 0)
        # cloudpickle would drop the file's name, and diagnoses could then show no source line.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, struct.Struct):
            return struct.Struct, (value.format,)
        if self.stand_in is None and isinstance(value, FunctionType | type):
            self._send_by_value_if_needed(value.__module__)
        return super().reducer_override(value)

    def _send_by_value_if_needed(self, name: str) -> None:
        module = sys.modules.get(name)
        if module is None or name == "__main__" or name in self._considered:
            return
        self._considered.add(name)
        is_registered = name in cloudpickle.list_registry_pickle_by_value()
        if not (is_registered or can_be_imported(name, vars(module).get("__file__"))):
            cloudpickle.register_pickle_by_value(module)
            self.registrations.callback(cloudpickle.unregister_pickle_by_value, module)


def can_be_imported(name: str, file: str | None) -> bool:
    """False for a module that was loaded from its path, as pytest may load a test file."""
    if file is None or origin(file) is not Origin.USER:
        return True
    specs = (finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path)
    if (spec := next(filter(None, specs), None)) is None:
        return False
    paths = spec.submodule_search_locations or [spec.origin or os.devnull]
    return any(Path(file).resolve().is_relative_to(Path(path).resolve()) for path in paths)


def dumps(
    value: object,
    stand_in: StandIn | None = None,
    persistent_id: Callable[[object], object] | None = None,
) -> bytes:
    pickler = _FunctionPickler(buffer := io.BytesIO(), stand_in)
    if persistent_id:
        pickler.persistent_id = persistent_id
    with pickler.registrations:
        pickler.dump(value)
    return buffer.getvalue()
