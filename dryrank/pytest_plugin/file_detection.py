"""Telling scenarios and replay files from a project's other YAML and JSON, without a parser."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = (".yaml", ".yml", ".json")
KEYS = frozenset(
    {"$schema", "version", "name", "description", "world", "cluster", "backend", "gpus", "timeout"}
    | {"seed", "env", "groups", "steps", "script", "entry", "args", "teardown", "isolation", "data"}
    | {"faults", "expect", "ignore", "time_scale", "varies", "max_restarts", "mesh"}
)

_BYTES_READ = 1 << 16
_OF_A_SIZE = r"gpus_per_node|\b(dgx|pcie|aws|azure|gcp)-"  # a preset has one
_OF_A_BLOCK = r"""(?m)^["']?([\w$-]+)["']?[ \t]*:(?=\s|$)"""
_OF_A_FLOW = r"""["']?([\w$-]+)["']?\s*:|"(?:\\.|[^"\\])*"|#.*|[][{}]"""


def is_a_scenario(path: Path) -> bool:
    """Loose enough that one with a mistake is still found, and so gets its error."""
    text = "" if path.name.startswith((".", "_")) else _beginning(path)
    if not any(word in text for word in ("world", "mesh", "gpus_per_node", "faults", "expect")):
        return False
    found = dict(_top_level(text))

    def has(key: str, value: str = "") -> bool:
        return key in found and re.compile(value).match(text, found[key]) is not None

    has_a_size = has("world", r"\s*\d") or (has("cluster") and bool(re.search(_OF_A_SIZE, text)))
    has_a_size = has_a_size or (has("mesh") and has("steps", r"\s*[-\[]"))
    has_a_program = has("steps", r"\s*[^\s\d]") or has("script") or has("entry")
    has_a_backend = has("backend", r"""\s*["']?(gloo|nccl|ucc)\b""")
    has_a_purpose = has("faults") or has("expect")
    if len(found.keys() & KEYS) < 2 * len(found.keys() - KEYS):
        return False
    if has_a_size:
        return has_a_program or has_a_purpose
    return has_a_program and has_a_backend and has_a_purpose


def is_a_replay(path: Path, is_named: bool) -> bool:
    """By the mark that every one has, so that one that is cut off still gets its error."""
    if path.name.startswith((".", "_")) and not is_named:
        return False
    text = _beginning(path)
    if re.search(r'"dryrank"\s*:\s*"replay"', text):
        return "dryrank" in dict(_top_level(text))
    return is_named and path.name.lower().endswith(".replay.json")


def _beginning(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_BYTES_READ)
    except OSError:
        return ""
    return data.replace(b"\0", b"").decode("ascii", "ignore").lower()  # UTF-16 and its mark too


def _top_level(text: str) -> Iterator[tuple[str, int]]:
    """Each key, and where its value begins."""
    is_flow, depth = re.match(r"(\s|---|#.*\n)*\{", text) is not None, 0
    for token in re.finditer(_OF_A_FLOW if is_flow else _OF_A_BLOCK, text):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if token[1] and depth == is_flow:
            yield token[1].replace("-", "_"), token.end()
