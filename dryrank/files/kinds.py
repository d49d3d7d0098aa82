"""What an existing file holds, as far as that decides whether an output may replace it."""

from __future__ import annotations

import ast
import enum
import json
import re
import warnings
from pathlib import Path

import xxhash

from emulator.scenario import document

_BYTES_READ = 1 << 20  # no scenario is larger
_SCRIPT_SUFFIXES = (".py", ".pyw", ".ipynb", ".sh", ".bash", ".sbatch", ".slurm")
_CODE = ast.Import, ast.ImportFrom, ast.Call, ast.FunctionDef
YAML_SUFFIXES = (".yaml", ".yml")
# How a result, a comparison, a suite's results, a Perfetto trace, JUnit XML and a page begin.
_REPORT = re.compile(
    r'\{\s*"format": ?\d+,\s*"(name": ?"(\\.|[^"\\])*",\s*"mode|agree|scenarios)"'
    r'|\{\s*"displayTimeUnit"|(<\?xml[^>]*>\s*)?<testsuites\b'
    r"|<!doctype html>(\n<.*)+? · dryrank</title>"
)
_NUMBER = re.compile(r"-?\d[\d.e+-]*")
_SEAL = "# dryrank wrote this file, and replaces it only while it is unedited: {}\n"


class Kind(enum.Enum):
    """The value names it in an error."""

    EMPTY = "an empty file"
    REPORT = "a report"  # can be made again, so any output may replace it
    REPLAY = "a replay file"
    SCENARIO = "a scenario"
    CLUSTER = "a cluster file"
    DOCUMENT = "a document that dryrank did not write"
    SCRIPT = "a script"
    BINARY = "a binary file"
    TEXT = "a file that is no earlier output"


def sealed(text: str) -> bytes:
    """YAML with a last line by which an unedited output is told from the user's own work."""
    data = text.encode()
    return data + _SEAL.format(xxhash.xxh32_hexdigest(data)).encode()


def is_sealed(path: Path) -> bool:
    text = _beginning(path)
    return sealed("".join(text.splitlines(keepends=True)[:-1])) == text.encode()


def is_a_report_or_replay(path: Path) -> bool:
    return _own_kind(_beginning(path).strip()) is not None


def kind_of(path: Path) -> Kind:
    text, suffix = _beginning(path).strip(), path.resolve().suffix.lower()
    if kind := _own_kind(text):
        return kind
    if suffix in _SCRIPT_SUFFIXES:
        return Kind.SCRIPT
    if not text:
        return Kind.EMPTY
    if "\0" in text or text.startswith("\ufffd"):  # as a pickle does
        return Kind.BINARY
    if kind := _parsed_kind(text):
        return kind
    if text.startswith("#!") or _is_python(text):
        return Kind.SCRIPT
    # One with a mistake in it counts too, unless it was cut off.
    is_whole = text[0] + text[-1] in ("{}", "[]", "<>") and any(map(str.isalnum, text))
    is_yaml = suffix in YAML_SUFFIXES and ":" in text
    has_content = "\n" in text or _NUMBER.fullmatch(text) or _is_partly_read(path)
    return Kind.DOCUMENT if is_whole or is_yaml or has_content else Kind.TEXT


def _beginning(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_BYTES_READ)
    return data.decode(json.detect_encoding(data), errors="replace")


def _is_partly_read(path: Path) -> bool:
    return path.stat().st_size > _BYTES_READ


def _own_kind(text: str) -> Kind | None:
    if _REPORT.match(text):
        return Kind.REPORT
    is_a_replay = text.startswith("{") and re.search(r'"dryrank"\s*:\s*"replay"', text)
    return Kind.REPLAY if is_a_replay else None


def _parsed_kind(text: str) -> Kind | None:
    """For JSON and YAML, by the keys at the top."""
    from emulator.scenario.cluster import WrittenCluster
    from emulator.scenario.model import Scenario

    try:
        data = document.parse(text)
    except document.Unreadable:
        return None
    if not data or not isinstance(data, dict | list):
        return None
    keys = {str(key).lower().replace("-", "_") for key in data}
    for kind, model in ((Kind.SCENARIO, Scenario), (Kind.CLUSTER, WrittenCluster)):
        if isinstance(data, dict) and keys.issubset(model.keys()):
            return kind
    return Kind.DOCUMENT


def _is_python(text: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return any(isinstance(node, _CODE) for node in ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
