"""Reading a result file, which may come from anywhere. No other file is ever opened."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dryrank.report import schema
from dryrank.result import FORMAT
from emulator.errors import InputError

FILE_BYTES = 2 << 30
NESTING = 40

_NOT_A_RESULT = "this is not a result file; `dryrank run --json FILE` writes one"
_TOO_DEEP = f"it is nested deeper than the limit of {NESTING} levels"

Path = tuple[str | int, ...]


class _Unreadable(Exception):
    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(cause)
        self.line = line


def read_result(file: str) -> dict[str, Any]:
    """A result, a comparison or a suite, with only the keys that `shapes` names."""
    try:
        return _understand(_parse(_read(file)))
    except OSError as error:
        raise InputError(f"{file}: {(error.strerror or 'cannot be read').lower()}") from None
    except _Unreadable as error:
        raise InputError(f"{file}{f':{error.line}' * bool(error.line)}: {error}") from None


def _read(file: str) -> str:
    data = bytearray()
    with open(file, "rb") as opened:
        while part := opened.read(1 << 20):
            data += part
            if len(data) > FILE_BYTES:
                raise _Unreadable(f"the file is larger than the limit of {FILE_BYTES >> 20:,} MiB")
            if len(data) == len(part) and b"{" not in part[:4096] and part.strip():
                raise _Unreadable(_NOT_A_RESULT)
    try:
        return data.decode(json.detect_encoding(bytes(data[:4])))
    except UnicodeDecodeError as error:
        if not data.lstrip().startswith(b"{"):
            raise _Unreadable(_NOT_A_RESULT) from None
        cause = "the file is cut off" if error.end == len(data) else "this is not UTF-8"
        raise _Unreadable(cause, data.count(b"\n", 0, error.start) + 1) from None


def _parse(text: str) -> Any:
    if not text or text.isspace():
        raise _Unreadable("the file is empty")
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        if not text.lstrip().startswith("{"):
            raise _Unreadable(_NOT_A_RESULT) from None
        rest = text[error.pos :].rstrip()
        is_cut = error.msg.startswith("Unterminated") or not any(mark in rest for mark in ",]}")
        cause = f"not valid JSON at column {error.colno}: {error.msg.lower().removesuffix(' at')}"
        raise _Unreadable("the file is cut off" if is_cut else cause, error.lineno) from None
    except RecursionError:
        raise _Unreadable(_TOO_DEEP) from None
    except ValueError:
        raise _Unreadable("it has a number of thousands of digits") from None
    if not isinstance(data, dict):
        raise _Unreadable(_NOT_A_RESULT)
    _check_nesting(data)
    return data


def _check_nesting(data: dict[str, Any]) -> None:
    level: list[Any] = [data]
    for _ in range(NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if type(item) in (dict, list)]
    if level:
        raise _Unreadable(_TOO_DEEP)


def _understand(data: dict[str, Any]) -> dict[str, Any]:
    if data.get("dryrank") == "replay":
        raise _Unreadable("this is a replay file; `dryrank replay FILE --html PAGE` shows its run")
    if "entries" in data and "format" not in data:
        raise _Unreadable("this looks like a Flight Recorder dump, which `dryrank import` reads")
    if type(version := data.get("format")) is not int:
        raise _Unreadable(_NOT_A_RESULT)
    if version > FORMAT:
        raise _Unreadable(
            f"it has format {version}, which is newer than this dryrank's {FORMAT}; upgrade"
        )
    if version != FORMAT or not data.keys() & {"outcome", "agree", "scenarios"}:
        raise _Unreadable(_NOT_A_RESULT)
    if "scenarios" not in data:
        return _result_or_comparison(data, ())
    suite = _checked(schema.Suite, data, ())
    for index, entry in enumerate(suite["scenarios"]):
        if entry["result"] is not None:
            entry["result"] = _result_or_comparison(entry["result"], ("scenarios", index, "result"))
    return suite


def _result_or_comparison(data: dict[str, Any], path: Path) -> dict[str, Any]:
    is_comparison = "agree" in data
    data = _checked(schema.Comparison if is_comparison else schema.Result, data, path)
    sides = [(data[side], (*path, side)) for side in ("emulated", "hardware") if is_comparison]
    for result, where in sides or [(data, path)]:
        _check_references(result, where)
        for index, attempt in enumerate(result.get("attempts", ())):
            _check_references(attempt, (*where, "attempts", index))
    return data


@functools.cache
def _adapter(shape: type) -> TypeAdapter[dict[str, Any]]:
    return TypeAdapter(shape)


def _checked(shape: Any, data: dict[str, Any], path: Path) -> dict[str, Any]:
    try:
        return _adapter(shape).validate_python(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        cause = "this is missing" if first["type"] == "missing" else first["msg"].lower()
        raise _malformed((*path, *first["loc"]), cause.replace("input ", "it ")) from None


def _malformed(path: Path, cause: str) -> _Unreadable:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return _Unreadable(f"{place.lstrip('.')}: {cause} (has the file been edited?)")


def _check_references(attempt: dict[str, Any], path: Path) -> None:
    if not (trace := attempt.get("trace")):
        return
    path, world = (*path, "trace"), len(attempt["ranks"] or ())
    nodes = trace["waits"]["nodes"] if trace.get("waits") else []
    folds = trace.get("folds") or []
    sizes = {"rank": world, "shown": world, "group": len(trace["groups"])}
    sizes["site"] = len(trace["sites"])
    for name, items in (("calls", trace["calls"]), ("folds", folds), ("waits.nodes", nodes)):
        for index, item in enumerate(items):
            for key, size in sizes.items():
                if key in item and not 0 <= item[key] < size:
                    raise _malformed((*path, name, index, key), f"{item[key]} is out of range")
    if any(other >= len(nodes) for node in nodes for other in node["waits_for"]):
        raise _malformed((*path, "waits"), "a node waits for one that is not there")
    if len(trace.get("ends", range(world))) != world:
        raise _malformed((*path, "ends"), "there should be one for each rank")
    for name, items in (("folds", folds), ("waits", nodes)):
        if not _fit([span for item in items for span in item["ranks"]], world):
            raise _malformed((*path, name), f"these are not ranks of a world of {world}")


def _fit(spans: Iterable[list[int]], world: int) -> bool:
    """So that a short file cannot stand for billions of ranks."""
    total = 0
    for first, last, step in spans:
        if step < 1 or not first <= last < world:
            return False
        total += (last - first) // step + 1
    return total <= world
