"""Telling scenarios and replay files from a project's other YAML and JSON, without a parser."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = (".yaml", ".yml", ".json")
KEYS = frozenset(
    {"$schema", "version", "name", "description", "world", "cluster", "backend", "gpus", "timeout"}
    | {"seed", "env", "groups", "steps", "script", "entry", "args", "teardown", "isolation", "data"}
    | {"faults", "expect", "ignore", "time_scale", "varies", "max_restarts", "mesh", "nodes"}
    | {"gpu_memory", "backends", "max_steps"}
)

_BYTES_READ = 1 << 16
_CLUSTER_SIZE = r"gpus_per_node|\b(dgx|pcie|aws|azure|gcp)-"  # a preset implies a size
_BLOCK_KEY = r"""(?m)^["']?([\w$-]+)["']?[ \t]*:(?=\s|$)"""
_FLOW_TOKEN = r"""["']?([\w$-]+)["']?\s*:|"(?:\\.|[^"\\])*"|#.*|[][{}]"""


def is_scenario(path: Path) -> bool:
    """The test is loose, so that a scenario with a mistake is collected and shows its error."""
    text = "" if path.name.startswith((".", "_")) else _read_head(path)
    if not any(word in text for word in ("world", "mesh", "gpus_per_node", "faults", "expect")):
        return False
    keys = dict(_top_level_keys(text))

    def has(key: str, value: str = "") -> bool:
        return key in keys and re.compile(value).match(text, keys[key]) is not None

    has_size = has("world", r"\s*\d") or (has("cluster") and bool(re.search(_CLUSTER_SIZE, text)))
    has_size = has_size or (has("mesh") and has("steps", r"\s*[-\[]"))
    has_program = has("steps", r"\s*[^\s\d]") or has("script") or has("entry")
    has_backend = has("backend", r"""\s*["']?(gloo|nccl|ucc)\b""")
    has_purpose = has("faults") or has("expect")
    if len(keys.keys() & KEYS) < 2 * len(keys.keys() - KEYS):
        return False
    if has_size:
        return has_program or has_purpose
    return has_program and has_backend and has_purpose


def is_replay(path: Path, is_named: bool) -> bool:
    """`is_named` means on the command line. A truncated file counts, so that its error shows."""
    if path.name.startswith((".", "_")) and not is_named:
        return False
    text = _read_head(path)
    if re.search(r'"dryrank"\s*:\s*"replay"', text):
        return "dryrank" in dict(_top_level_keys(text))
    return is_named and path.name.lower().endswith(".replay.json")


def _read_head(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_BYTES_READ)
    except OSError:
        return ""
    return data.replace(b"\0", b"").decode("ascii", "ignore").lower()  # this reads UTF-16 too


def _top_level_keys(text: str) -> Iterator[tuple[str, int]]:
    """Yields each top-level key, and the offset at which its value begins."""
    is_flow, depth = re.match(r"(\s|---|#.*\n)*\{", text) is not None, 0
    for token in re.finditer(_FLOW_TOKEN if is_flow else _BLOCK_KEY, text):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if token[1] and depth == is_flow:
            yield token[1].replace("-", "_"), token.end()
