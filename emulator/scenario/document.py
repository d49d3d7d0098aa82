"""Parses YAML or JSON into plain data that remembers its lines. No file is ever executed."""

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

_TAG_PREFIX = "tag:yaml.org,2002:"
_SCALAR_TAGS = {_TAG_PREFIX + name for name in ("bool", "float", "int", "null")}
_ALLOWED_TAGS = {None, "!", *_SCALAR_TAGS, *(_TAG_PREFIX + name for name in ("map", "seq", "str"))}


class DocumentError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class SourcePosition(NamedTuple):
    line: int  # 0 for data that came from Python
    text: str | None = None  # a scalar exactly as it was written


class LocatedDict(dict[Any, Any]):
    line = 0
    positions: dict[Any, SourcePosition]


class LocatedList(list[Any]):
    line = 0
    positions: dict[Any, SourcePosition]


class LocatedStr(str):
    """A string in a list. It may be a step without options, which needs a line too."""

    line = 0


def _located(kind: type[LocatedDict | LocatedList], line: int) -> Any:
    container = kind()
    container.line, container.positions = line, {}
    return container


def read_text(file: str | os.PathLike[str]) -> str:
    with open(file, "rb") as opened:
        data = opened.read(limits.FILE_BYTES + 1)
    if len(data) > limits.FILE_BYTES:
        cause = f"the file is larger than the limit of {limits.FILE_BYTES >> 20} MiB"
        raise DocumentError(1, cause)
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DocumentError(line, "this is neither UTF-8 nor UTF-16; save it as UTF-8") from None


def parse(text: str) -> Any:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _EventReader(text).read()
    except YAMLError as error:
        raise _explain(error, text) from None
    except (OverflowError, ValueError):  # the parser calls chr() unchecked
        if (escape := re.search(r"\\U(?!000|0010)\w{8}", text)) is None:
            raise
        line = text.count("\n", 0, escape.start()) + 1
        raise DocumentError(line, f"the escape {escape[0]} names no character") from None
    except AssertionError:
        raise DocumentError(1, "this version of YAML is not known") from None


def _explain(error: Any, text: str) -> DocumentError:
    if hasattr(error, "character"):
        line = text.count("\n", 0, error.position) + 1
        return DocumentError(line, f"the character U+{error.character:04X} is not allowed in YAML")
    line = error.problem_mark.line + 1
    if "'\\t'" in error.problem or re.match(r" *\t", [*text.split("\n"), ""][line - 1]):
        return DocumentError(line, "YAML does not allow a tab here; use spaces")
    began = error.context_mark.line + 1 if error.context_mark else line
    context = f" ({error.context} that starts on line {began})" if began != line else ""
    return DocumentError(line, f"not valid YAML: {error.problem}{context}")


class _Parsed(NamedTuple):
    data: Any
    position: SourcePosition
    size: int = 1  # how many values it holds, itself included
    depth: int = 0


class _EventReader:
    """Builds data from the parser's events, so that the limits apply before it grows large."""

    def __init__(self, text: str) -> None:
        self._yaml = YAML(typ="safe", pure=True)
        self._events: Iterator[Any] = self._yaml.parse(text)
        self._anchors: dict[str, _Parsed] = {}
        self._size = 0

    def read(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, events.NodeEvent):
                value = self._value(event, depth=0)
                if value.data is not None and found is not None:
                    cause = "a second document; a file holds only one"
                    raise DocumentError(value.position.line, cause)
                found = found if value.data is None else value.data
        return found

    def _value(self, event: Any, depth: int) -> _Parsed:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise DocumentError(line, f"*{event.anchor} refers to nothing that ends before it")
            value = self._anchors[event.anchor]
            self._count(line, value.size, depth + value.depth)
            return value
        if event.tag not in _ALLOWED_TAGS:
            raise DocumentError(
                line, f"the tag {event.tag} is not allowed; a scenario is plain data"
            )
        self._count(line, 1, depth)
        if isinstance(event, events.ScalarEvent):
            value = _Parsed(self._scalar(event, line), SourcePosition(line, event.value))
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
            if tag in _SCALAR_TAGS:
                return self._yaml.constructor.construct_document(ScalarNode(tag, event.value))
            # JSON writes some characters as pairs of escapes.
            return event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except (ValueError, KeyError, IndexError):
            raise DocumentError(line, f"cannot read {event.value[:40]!r}") from None

    def _collection(self, start: Any, line: int, depth: int) -> _Parsed:
        parts = []
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            parts.append(self._value(event, depth + 1))
        if isinstance(start, events.MappingStartEvent):
            data = _mapping(line, parts)
        else:
            data = _located(LocatedList, line)
            data.extend(map(_item, parts))
            data.positions.update(enumerate(part.position for part in parts))
        deepest = max((part.depth + 1 for part in parts), default=0)
        return _Parsed(data, SourcePosition(line), 1 + sum(part.size for part in parts), deepest)


def _item(value: _Parsed) -> Any:
    if type(value.data) is not str:
        return value.data
    word = LocatedStr(value.data)
    word.line = value.position.line
    return word


def _check_limits(line: int, size: int, depth: int) -> None:
    if depth > limits.NESTING:
        raise DocumentError(line, f"nested deeper than the limit of {limits.NESTING} levels")
    if size > limits.VALUES:
        raise DocumentError(
            line, f"more than the limit of {limits.VALUES:,} values, aliases expanded"
        )


def _mapping(line: int, parts: list[_Parsed]) -> Any:
    table, merged = _located(LocatedDict, line), []
    for key, value in zip(parts[::2], parts[1::2], strict=True):
        name, line = key.position.text, key.position.line
        if name is None:
            raise DocumentError(line, "a key must be a word or a number")
        if earlier := table.positions.get(name):
            raise DocumentError(line, f"{name!r} is given twice; see line {earlier.line}")
        if name == "<<":
            sources = value.data if type(value.data) is LocatedList else [value.data]
            merged += [(line, source) for source in sources]
        else:
            table[name] = value.data
            table.positions[name] = SourcePosition(line, value.position.text)
    for line, other in merged:
        if not isinstance(other, LocatedDict):
            raise DocumentError(line, "<< merges only mappings")
        for name in [name for name in other if name not in table]:
            table[name], table.positions[name] = other[name], other.positions[name]
    return table


def from_python(data: object) -> Any:
    """Converts Python data to what a file would give, under the same limits."""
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
    """Returns the data without its line numbers, for passing to a user's program."""
    if isinstance(data, dict):
        return {key: plain(value) for key, value in data.items()}
    if isinstance(data, list):
        return [plain(item) for item in data]
    return str(data) if isinstance(data, LocatedStr) else data


def as_typed(container: Any, key: Any) -> Any:
    """Returns a scalar as the text that was written, so that `1.10` stays `1.10`."""
    value = container[key]
    position = getattr(container, "positions", {}).get(key)
    if isinstance(value, bool | int | float):
        return position.text if position else str(value)
    return plain(value)


def one_line(data: Any) -> str:
    """Formats the data as YAML in flow style."""
    if isinstance(data, dict):
        return "{" + ", ".join(f"{key}: {one_line(value)}" for key, value in data.items()) + "}"
    if isinstance(data, list):
        return f"[{', '.join(map(one_line, data))}]"
    if isinstance(data, str) and re.fullmatch(r"\w([\w./ -]*\w)?", data):
        return data
    return json.dumps(data, ensure_ascii=False, default=str)
