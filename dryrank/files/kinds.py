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
_CODE_NODES = ast.Import, ast.ImportFrom, ast.Call, ast.FunctionDef
YAML_SUFFIXES = (".yaml", ".yml")
# How a result, a comparison, a suite's results, a Perfetto trace, JUnit XML and a page begin.
_REPORT_START = re.compile(
    r'\{\s*"format": ?\d+,\s*"(name": ?"(\\.|[^"\\])*",\s*"mode|agree|scenarios)"'
    r'|\{\s*"displayTimeUnit"|(<\?xml[^>]*>\s*)?<testsuites\b'
    r"|<!doctype html>(\n<.*)+? · dryrank</title>"
)
_NUMBER = re.compile(r"-?\d[\d.e+-]*")
_CHECKSUM_LINE = "# dryrank wrote this file, and replaces it only while it is unedited: {}\n"


class FileKind(enum.Enum):
    """The value is how an error names such a file."""

    EMPTY = "an empty file"
    REPORT = "a report"  # can be made again, so any output may replace it
    REPLAY = "a replay file"
    SCENARIO = "a scenario"
    CLUSTER = "a cluster file"
    DOCUMENT = "a document that dryrank did not write"
    SCRIPT = "a script"
    BINARY = "a binary file"
    TEXT = "a file that is no earlier output"


def with_checksum(text: str) -> bytes:
    """Adds a last line to YAML, which tells an unedited output from the user's own work."""
    data = text.encode()
    return data + _CHECKSUM_LINE.format(xxhash.xxh32_hexdigest(data)).encode()


def is_unedited(path: Path) -> bool:
    text = _read_start(path)
    return with_checksum("".join(text.splitlines(keepends=True)[:-1])) == text.encode()


def is_a_report_or_replay(path: Path) -> bool:
    return _output_kind(_read_start(path).strip()) is not None


def kind_of(path: Path) -> FileKind:
    text, suffix = _read_start(path).strip(), path.resolve().suffix.lower()
    if kind := _output_kind(text):
        return kind
    if suffix in _SCRIPT_SUFFIXES:
        return FileKind.SCRIPT
    if not text:
        return FileKind.EMPTY
    if "\0" in text or text.startswith("\ufffd"):  # a pickle starts with a byte that is not UTF-8
        return FileKind.BINARY
    if kind := _document_kind(text):
        return kind
    if text.startswith("#!") or _is_python(text):
        return FileKind.SCRIPT
    # A document that does not parse is protected too, unless it looks cut off.
    is_whole = text[0] + text[-1] in ("{}", "[]", "<>") and any(map(str.isalnum, text))
    is_yaml = suffix in YAML_SUFFIXES and ":" in text
    has_content = "\n" in text or _NUMBER.fullmatch(text) or path.stat().st_size > _BYTES_READ
    return FileKind.DOCUMENT if is_whole or is_yaml or has_content else FileKind.TEXT


def _read_start(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_BYTES_READ)
    return data.decode(json.detect_encoding(data), errors="replace")


def _output_kind(text: str) -> FileKind | None:
    """Recognises the reports and replay files that dryrank writes."""
    if _REPORT_START.match(text):
        return FileKind.REPORT
    is_a_replay = text.startswith("{") and re.search(r'"dryrank"\s*:\s*"replay"', text)
    return FileKind.REPLAY if is_a_replay else None


def _document_kind(text: str) -> FileKind | None:
    """Tells JSON and YAML documents apart by their top-level keys."""
    from emulator.scenario.cluster import WrittenCluster
    from emulator.scenario.model import Scenario

    try:
        data = document.parse(text)
    except document.DocumentError:
        return None
    if not data or not isinstance(data, dict | list):
        return None
    keys = {str(key).lower().replace("-", "_") for key in data}
    for kind, model in ((FileKind.SCENARIO, Scenario), (FileKind.CLUSTER, WrittenCluster)):
        if isinstance(data, dict) and keys.issubset(model.keys()):
            return kind
    return FileKind.DOCUMENT


def _is_python(text: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return any(isinstance(node, _CODE_NODES) for node in ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
