"""The conversions that torch's bindings make of a store's arguments."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NoReturn

Text = str | bytes | bytearray


def reject(expected: str, given: object) -> NoReturn:
    raise TypeError(f"incompatible function arguments: expected {expected}, not {given!r}")


def as_bytes(value: object) -> bytes:
    if not isinstance(value, Text):
        reject("str or bytes", value)
    return value.encode() if isinstance(value, str) else bytes(value)


def as_key(key: object) -> str:
    return as_bytes(key).decode(errors="backslashreplace")


def as_keys(keys: Collection[Text]) -> tuple[str, ...]:
    if isinstance(keys, Text):
        reject("a list of keys", keys)
    return tuple(map(as_key, keys))


def as_integer(value: Any, allowed: range = range(-(1 << 63), 1 << 63)) -> int:
    is_number = hasattr(value, "__index__") or hasattr(value, "__int__")
    if isinstance(value, float) or not is_number or int(value) not in allowed:
        reject(f"an integer from {allowed.start} to {allowed.stop - 1}", value)
    return int(value)
