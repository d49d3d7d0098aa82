"""Telling from its source whether a script starts its own ranks, or expects torchrun to."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from emulator.hosts.preload import own_sources
from emulator.job import Script

_RANK = r"""\s*["'](?:LOCAL_)?RANK["']"""
_SETS_A_RANK = re.compile(rf"""\[{_RANK}\s*\]\s*=[^=]|{_RANK}\s*:|\bRANK=(?:str|f["'])""")
_READS_A_RANK = re.compile(rf"(?:environ\s*\[|environ\.get\(|getenv\(){_RANK}|{_RANK}\s+(not )?in ")
_PASSES_A_RANK = re.compile(r"(?s)init_process_group\(.{0,400}?\brank\b|\b(TCP|File)Store\(")


def starts_its_own_ranks(script: Script, world: int) -> bool:
    """Whoever asks for several ranks gets torchrun's, if the script could run under it at all."""
    texts = [_text(path) for path in own_sources(script)]
    whole = "\n".join(texts)
    sets_ranks = bool(_SETS_A_RANK.search(whole))
    needs_a_launcher = bool(_READS_A_RANK.search(whole)) and not sets_ranks
    launchers = {"spawn", "start_processes"}
    if not needs_a_launcher and (sets_ranks or _PASSES_A_RANK.search(whole)):
        launchers.add("Process")  # else it is more likely a helper, such as a loader of data
    if world > 1 and needs_a_launcher:
        return False
    for text in texts[:1] if world > 1 else texts:
        if "multiprocessing" in text and not launchers.isdisjoint(_called(text, world > 1)):
            return True
    return False


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _called(source: str, only_for_certain: bool) -> Iterator[str]:
    """The names of what is called, without their modules."""
    try:
        pending: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    while pending:
        node = pending.pop()
        if only_for_certain and isinstance(node, ast.If) and "__main__" not in ast.dump(node.test):
            continue
        pending += ast.iter_child_nodes(node)
        if isinstance(node, ast.Call):
            yield _name(node.func)
        elif _name(node) == "Process":
            yield "Process"  # subclassed, or called under another name


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")
