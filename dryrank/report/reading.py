"""Reading a result file, which may come from anywhere. No other file is ever opened."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dryrank.report.records import FORMAT
from dryrank.report.schema import AnyFile, AttemptRecord, ComparisonFile, ResultFile, SuiteFile
from emulator.errors import InputError

MAX_FILE_BYTES = 2 << 30
MAX_NESTING = 40

_NOT_A_RESULT = "this is not a result file; `dryrank run --json FILE` writes one"
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"
# By pydantic's type of error.
_CAUSES = {"missing": "this is missing", "dataclass_type": "it should be a valid dictionary"}

KeyPath = tuple[str | int, ...]


class _BadResultFile(Exception):
    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(cause)
        self.line = line


def read_result(file: str) -> AnyFile:
    """Reads a result, a comparison or a suite. Unknown keys are ignored."""
    try:
        return from_dict(_parse_json(_read_text(file)))
    except OSError as error:
        raise InputError(f"{file}: {(error.strerror or 'cannot be read').lower()}") from None
    except _BadResultFile as error:
        place = f"{file}:{error.line}" if error.line else file
        raise InputError(f"{place}: {error}") from None


def _read_text(file: str) -> str:
    data = bytearray()
    with open(file, "rb") as opened:
        while chunk := opened.read(1 << 20):
            data += chunk
            if len(data) > MAX_FILE_BYTES:
                limit = f"{MAX_FILE_BYTES >> 20:,} MiB"
                raise _BadResultFile(f"the file is larger than the limit of {limit}")
            if len(data) == len(chunk) and b"{" not in chunk[:4096] and chunk.strip():
                raise _BadResultFile(_NOT_A_RESULT)
    try:
        return data.decode(json.detect_encoding(bytes(data[:4])))
    except UnicodeDecodeError as error:
        if not data.lstrip().startswith(b"{"):
            raise _BadResultFile(_NOT_A_RESULT) from None
        cause = "the file is cut off" if error.end == len(data) else "this is not UTF-8"
        raise _BadResultFile(cause, data.count(b"\n", 0, error.start) + 1) from None


def _parse_json(text: str) -> dict[str, Any]:
    if not text or text.isspace():
        raise _BadResultFile("the file is empty")
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        if not text.lstrip().startswith("{"):
            raise _BadResultFile(_NOT_A_RESULT) from None
        rest = text[error.pos :].rstrip()
        is_cut = error.msg.startswith("Unterminated") or not any(mark in rest for mark in ",]}")
        cause = f"not valid JSON at column {error.colno}: {error.msg.lower().removesuffix(' at')}"
        raise _BadResultFile("the file is cut off" if is_cut else cause, error.lineno) from None
    except RecursionError:
        raise _BadResultFile(_TOO_DEEP) from None
    except ValueError:
        raise _BadResultFile("it has a number of thousands of digits") from None
    if not isinstance(data, dict):
        raise _BadResultFile(_NOT_A_RESULT)
    _check_nesting(data)
    return data


def _check_nesting(data: dict[str, Any]) -> None:
    level: list[Any] = [data]
    for _ in range(MAX_NESTING):
        contents = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [item for items in contents for item in items if type(item) in (dict, list)]
    if level:
        raise _BadResultFile(_TOO_DEEP)


def from_dict(data: dict[str, Any]) -> AnyFile:
    _check_format(data)
    if "scenarios" not in data:
        return _result_or_comparison(data, ())
    if isinstance(entries := data["scenarios"], list):
        entries = [_with_validated_result(entry, index) for index, entry in enumerate(entries)]
    suite: SuiteFile = _validate(SuiteFile, data | {"scenarios": entries}, ())
    return suite


def _with_validated_result(entry: object, index: int) -> object:
    """Validates a suite's result by itself, since a union gives an error for each of its types."""
    if not isinstance(entry, dict) or entry.get("result") is None:
        return entry
    path = "scenarios", index, "result"
    return entry | {"result": _result_or_comparison(entry["result"], path)}


def _check_format(data: dict[str, Any]) -> None:
    if data.get("dryrank") == "replay":
        raise _BadResultFile(
            "this is a replay file; `dryrank replay FILE --html PAGE` shows its run"
        )
    if "entries" in data and "format" not in data:
        raise _BadResultFile("this looks like a Flight Recorder dump, which `dryrank import` reads")
    if type(version := data.get("format")) is not int:
        raise _BadResultFile(_NOT_A_RESULT)
    if version > FORMAT:
        raise _BadResultFile(
            f"it has format {version}, which is newer than this dryrank's {FORMAT}; upgrade"
        )
    if version != FORMAT or not data.keys() & {"outcome", "agree", "scenarios"}:
        raise _BadResultFile(_NOT_A_RESULT)


def _result_or_comparison(data: object, path: KeyPath) -> ResultFile | ComparisonFile:
    if isinstance(data, dict) and "agree" in data:
        comparison: ComparisonFile = _validate(ComparisonFile, data, path)
        _check_result(comparison.emulated, (*path, "emulated"))
        _check_result(comparison.hardware, (*path, "hardware"))
        return comparison
    result: ResultFile = _validate(ResultFile, data, path)
    _check_result(result, path)
    return result


@functools.cache
def _adapter(model: type) -> TypeAdapter[Any]:
    return TypeAdapter(model)


def _validate(model: type, data: object, path: KeyPath) -> Any:
    try:
        return _adapter(model).validate_python(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        cause = _CAUSES.get(first["type"]) or first["msg"].lower().replace("input ", "it ")
        raise _malformed((*path, *first["loc"]), cause) from None


def _malformed(path: KeyPath, cause: str) -> _BadResultFile:
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return _BadResultFile(f"{place.lstrip('.')}: {cause} (has the file been edited?)")


def _check_result(result: ResultFile, path: KeyPath) -> None:
    _check_indexes(result, (*path, "trace"))
    for kinds in (result.profile.memory, result.profile.steps) if result.profile else ():
        if not _spans_fit([span for kind in kinds for span in kind.ranks], len(result.ranks)):
            raise _malformed((*path, "profile"), "these are not ranks of the run")
    for index, attempt in enumerate(result.attempts):
        _check_indexes(attempt, (*path, "attempts", index, "trace"))


def _check_indexes(attempt: ResultFile | AttemptRecord, path: KeyPath) -> None:
    """Every rank, group, site and node that the trace refers to must exist."""
    if (trace := attempt.trace) is None:
        return
    world, sites = len(attempt.ranks or ()), len(trace.sites)
    nodes, folds = trace.waits.nodes if trace.waits else [], trace.folds or []
    references: list[tuple[str, Iterable[Any], dict[str, int]]] = [
        ("calls", trace.calls, {"rank": world, "group": len(trace.groups), "site": sites}),
        ("compute", trace.compute, {"rank": world, "site": sites}),
        ("folds", folds, {"shown": world}),
        ("waits.nodes", nodes, {"site": sites}),
    ]
    for name, items, sizes in references:
        for index, item in enumerate(items):
            for key, size in sizes.items():
                if not 0 <= item[key] < size:
                    raise _malformed((*path, name, index, key), f"{item[key]} is out of range")
    if any(other >= len(nodes) for node in nodes for other in node.waits_for):
        raise _malformed((*path, "waits"), "a node waits for one that is not there")
    if trace.ends is not None and len(trace.ends) != world:
        raise _malformed((*path, "ends"), "there should be one for each rank")
    for name, owners in (("folds", folds), ("waits", nodes)):
        if not _spans_fit([span for owner in owners for span in owner.ranks], world):
            raise _malformed((*path, name), f"these are not ranks of a world of {world}")


def _spans_fit(spans: Iterable[list[int]], world: int) -> bool:
    """Keeps a short file from standing for billions of ranks."""
    total = 0
    for first, last, step in spans:
        if step < 1 or not 0 <= first <= last < world:
            return False
        total += (last - first) // step + 1
    return total <= world
