"""Telling from its source whether a script starts its own ranks, or expects torchrun to."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from emulator.hosts.process.preload.modules import own_sources
from emulator.model.job import Script

_RANK = r"""'(?:LOCAL_)?RANK'"""
_SETS_A_RANK = re.compile(rf"\[{_RANK}\] = |[{{,] ?{_RANK}: (?!os\.)|\bRANK=(?:str|f')")
_READS_A_RANK = re.compile(rf"(?:environ\[|environ\.get\(|getenv\(){_RANK}")
_ASKS_FOR_A_RANK = re.compile(rf"{_RANK} (not )?in ")
_RANK_POSITION = 4  # among the arguments of init_process_group

_LAUNCHERS = {"spawn", "start_processes"}
_WORKERS = {"Process", "Pool", "ProcessPoolExecutor"}  # more often helpers, such as loaders of data


def starts_its_own_ranks(script: Script, world: int) -> bool:
    """With a world above 1 the answer leans to no, since the user then expects torchrun's ranks."""
    trees = [_parse(path) for path in own_sources(script)]
    code = _normalized_source(trees)
    sets_ranks = bool(_SETS_A_RANK.search(code))
    needs_a_launcher = not sets_ranks and _expects_a_rank(trees)
    if world > 1 and (needs_a_launcher or _ASKS_FOR_A_RANK.search(code)):
        return False
    starters = _LAUNCHERS
    if not needs_a_launcher and (sets_ranks or _init_calls(trees) or "Store(" in code):
        starters = _LAUNCHERS | (_WORKERS if world == 1 else {"Process"})  # a pool gives no ranks
    if world > 1 or (needs_a_launcher and _expects_a_rank(trees[:1])):
        del trees[1:]  # what imported modules could start may be meant for other scripts
    return any(
        name in starters for tree in trees for name in _multiprocessing_names(tree, world > 1)
    )


def _parse(path: Path) -> ast.AST:
    try:
        return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.parse("")


def _normalized_source(trees: list[ast.AST]) -> str:
    """Returns the code without comments and in one style, for the patterns above."""
    try:
        return "\n".join(map(ast.unparse, trees))
    except RecursionError:
        return ""


def _init_calls(trees: list[ast.AST]) -> list[ast.Call]:
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in calls if _name(call.func) == "init_process_group"]


def _expects_a_rank(trees: list[ast.AST]) -> bool:
    calls = _init_calls(trees)
    is_never_given = bool(calls) and not any(map(_passes_a_rank, calls))
    return is_never_given or bool(_READS_A_RANK.search(_normalized_source(trees)))


def _passes_a_rank(call: ast.Call) -> bool:
    is_named = any(keyword.arg in ("rank", None) for keyword in call.keywords)
    return is_named or len(call.args) > _RANK_POSITION or "rank=" in ast.unparse(call)  # in a URL


def _multiprocessing_names(tree: ast.AST, skip_branches: bool) -> Iterator[str]:
    """Yields the names in use that could come from multiprocessing or concurrent.futures."""
    imports = dict(_imported_names(tree))
    pending = [tree]
    while pending:
        node = pending.pop()
        if skip_branches and isinstance(node, ast.If) and "__main__" not in ast.dump(node.test):
            continue
        pending += ast.iter_child_nodes(node)
        if isinstance(node, ast.Name | ast.Attribute):
            first, dot, rest = ast.unparse(node).partition(".")
            path = imports.get(first, first) + dot + rest
            name = path.rpartition(".")[2]
            is_of_a_context = name in _WORKERS and dot and first not in imports
            if "multiprocessing" in path or path.startswith("concurrent.") or is_of_a_context:
                yield name


def _imported_names(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Yields each name that an import binds, with the dotted path that it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")
