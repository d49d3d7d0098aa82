"""Pickling a function for another interpreter, with its file's name intact."""

from __future__ import annotations

import io
import marshal
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

# Gives what is to arrive in place of an object, or None for the object itself.
StandIn = Callable[[object], object]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    stand_in: StandIn | None = None

    def reducer_override(self, value: object) -> Any:
        if self.stand_in and (other := self.stand_in(value)) is not None:
            return operator.getitem, ([other], 0)
        # cloudpickle would drop the name, and diagnoses could then show no line.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: object, stand_in: StandIn | None = None) -> bytes:
    pickler = _Pickler(buffer := io.BytesIO())
    pickler.stand_in = stand_in
    pickler.dump(value)
    return buffer.getvalue()
