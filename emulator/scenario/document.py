"""YAML or JSON as plain data that remembers its lines. Nothing in a file is ever executed."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import ScalarNode

from emulator.scenario import limits

_TAGS = "tag:yaml.org,2002:"
_SCALARS = {_TAGS + name for name in ("bool", "float", "int", "null")}
_HARMLESS = {None, "!", *_SCALARS, *(_TAGS + name for name in ("map", "seq", "str"))}


class Unreadable(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class Place(NamedTuple):
    line: int  # 0 for data that came from Python
    text: str | None = None  # a scalar as it was typed


class Table(dict[Any, Any]):
    line = 0
    places: dict[Any, Place]


class Items(list[Any]):
    line = 0
    places: dict[Any, Place]


class Word(str):
    """Text that is an item of a list, where it may stand for a step."""

    line = 0


def _new(kind: type[Table | Items], line: int) -> Any:
    container = kind()
    container.line, container.places = line, {}
    return container


def decode(data: bytes) -> str:
    if len(data) > limits.FILE_BYTES:
        raise Unreadable(1, f"the file is larger than the limit of {limits.FILE_BYTES >> 20} MiB")
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(line, "this is neither UTF-8 nor UTF-16; save it as UTF-8") from None


def parse(text: str) -> Any:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with them
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _Reader(text).read()
    except YAMLError as error:
        raise _explain(error, text) from None
    except (OverflowError, ValueError):  # the parser calls chr() unchecked
        if (escape := re.search(r"\\U(?!000|0010)\w{8}", text)) is None:
            raise
        line = text.count("\n", 0, escape.start()) + 1
        raise Unreadable(line, f"the escape {escape[0]} names no character") from None
    except AssertionError:
        raise Unreadable(1, "this version of YAML is not known") from None


def _explain(error: Any, text: str) -> Unreadable:
    if hasattr(error, "character"):
        line = text.count("\n", 0, error.position) + 1
        return Unreadable(line, f"the character U+{error.character:04X} is not allowed in YAML")
    line = error.problem_mark.line + 1
    if "'\\t'" in error.problem or re.match(r" *\t", [*text.split("\n"), ""][line - 1]):
        return Unreadable(line, "YAML does not allow a tab here; use spaces")
    began = error.context_mark.line + 1 if error.context_mark else line
    context = f" ({error.context} that starts on line {began})" if began != line else ""
    return Unreadable(line, f"not valid YAML: {error.problem}{context}")


class _Value(NamedTuple):
    data: Any
    place: Place
    size: int = 1
    depth: int = 0


class _Reader:
    """Works on the parser's events, so that limits hold before anything large is built."""

    def __init__(self, text: str) -> None:
        self._yaml = YAML(typ="safe", pure=True)
        self._events: Iterator[Any] = self._yaml.parse(text)
        self._anchors: dict[str, _Value] = {}
        self._size = 0

    def read(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, events.NodeEvent):
                value = self._value(event, depth=0)
                if value.data is not None and found is not None:
                    raise Unreadable(value.place.line, "a second document; a file holds only one")
                found = found if value.data is None else value.data
        return found

    def _value(self, event: Any, depth: int) -> _Value:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise Unreadable(line, f"*{event.anchor} refers to nothing that ends before it")
            value = self._anchors[event.anchor]
            self._count(line, value.size, depth + value.depth)
            return value
        if event.tag not in _HARMLESS:
            raise Unreadable(line, f"the tag {event.tag} is not allowed; a scenario is plain data")
        self._count(line, 1, depth)
        if isinstance(event, events.ScalarEvent):
            value = _Value(self._scalar(event, line), Place(line, event.value))
        else:
            value = self._collection(event, line, depth)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _count(self, line: int, size: int, depth: int) -> None:
        self._size += size
        _check_limits(line, self._size, depth)

    def _scalar(self, event: Any, line: int) -> Any:
        tag = event.tag or str(self._yaml.resolver.resolve(ScalarNode, event.value, event.implicit))
        try:
            if tag in _SCALARS:
                return self._yaml.constructor.construct_document(ScalarNode(tag, event.value))
            # JSON writes some characters as pairs of escapes.
            return event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except (ValueError, KeyError, IndexError):
            raise Unreadable(line, f"cannot read {event.value[:40]!r}") from None

    def _collection(self, start: Any, line: int, depth: int) -> _Value:
        parts = []
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            parts.append(self._value(event, depth + 1))
        if isinstance(start, events.MappingStartEvent):
            data = _table(line, parts)
        else:
            data = _new(Items, line)
            data.extend(map(_item, parts))
            data.places.update(enumerate(part.place for part in parts))
        deepest = max((part.depth + 1 for part in parts), default=0)
        return _Value(data, Place(line), 1 + sum(part.size for part in parts), deepest)


def _item(value: _Value) -> Any:
    if type(value.data) is not str:
        return value.data
    word = Word(value.data)
    word.line = value.place.line
    return word


def _check_limits(line: int, size: int, depth: int) -> None:
    if depth > limits.NESTING:
        raise Unreadable(line, f"nested deeper than the limit of {limits.NESTING} levels")
    if size > limits.VALUES:
        raise Unreadable(line, f"more than the limit of {limits.VALUES:,} values, aliases expanded")


def _table(line: int, parts: list[_Value]) -> Any:
    table, merged = _new(Table, line), []
    for key, value in zip(parts[::2], parts[1::2], strict=True):
        name, line = key.place.text, key.place.line
        if name is None:
            raise Unreadable(line, "a key must be a word or a number")
        if name in table:
            raise Unreadable(line, f"{name!r} is given twice; see line {table.places[name].line}")
        if name == "<<":
            merged += [
                (line, t) for t in (value.data if type(value.data) is Items else [value.data])
            ]
        else:
            table[name], table.places[name] = value.data, Place(line, value.place.text)
    for line, other in merged:
        if not isinstance(other, Table):
            raise Unreadable(line, "<< merges only mappings")
        for name in [name for name in other if name not in table]:
            table[name], table.places[name] = other[name], other.places[name]
    return table


def from_python(data: object) -> Any:
    """The same kind of data as a file gives, under the same limits."""
    size = 0

    def convert(value: object, depth: int) -> Any:
        nonlocal size
        _check_limits(0, size := size + 1, depth)
        if isinstance(value, Mapping):
            return {str(key): convert(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | range):
            return [convert(item, depth + 1) for item in value]
        if isinstance(value, timedelta):
            return value.total_seconds()
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return convert(data, 0)


def plain(data: Any) -> Any:
    """Without the lines, for a program to be given."""
    if isinstance(data, dict):
        return {key: plain(value) for key, value in data.items()}
    if isinstance(data, list):
        return [plain(item) for item in data]
    return str(data) if isinstance(data, Word) else data


def as_typed(container: Any, key: Any) -> Any:
    """A scalar as text: `1.10` stays `1.10`."""
    value = container[key]
    place = getattr(container, "places", {}).get(key)
    if isinstance(value, bool | int | float):
        return place.text if place else str(value)
    return plain(value)


def one_line(data: Any) -> str:
    """As YAML in flow style."""
    if isinstance(data, dict):
        return "{" + ", ".join(f"{key}: {one_line(value)}" for key, value in data.items()) + "}"
    if isinstance(data, list):
        return f"[{', '.join(map(one_line, data))}]"
    if isinstance(data, str) and re.fullmatch(r"\w([\w./ -]*\w)?", data):
        return data
    return json.dumps(data, ensure_ascii=False, default=str)
