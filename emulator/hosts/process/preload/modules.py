"""Finding a script's heavy imports, so that they are made once before its ranks are forked."""

from __future__ import annotations

import ast
import importlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from emulator.model.job import Script

# torch imports this on first use of an optimizer, DDP or DTensor. It takes as long as torch itself.
_COMPILER = "torch._dynamo"
_NEEDS_COMPILER = re.compile(r"optim|[pP]arallel|compile|fsdp|distributed\.(tensor|pipe|checkp)")
_TRUSTED_PACKAGES = sys.stdlib_module_names | {"torch", "numpy"}


class Preloads(NamedTuple):
    torch: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()  # set by the script before it imports torch


def find_preloads(script: Script) -> Preloads:
    """Guesses what the script will import. A wrong guess only costs time."""
    found = _ImportScanner(script)
    return Preloads(tuple(found.torch), tuple(found.libraries), tuple(found.variables.items()))


def is_always_shared(module: str) -> bool:
    """torch's test helpers count as a library, since they ask about the GPUs on import."""
    is_trusted = module.partition(".")[0] in _TRUSTED_PACKAGES
    return is_trusted and not module.startswith("torch.testing._internal")


def own_sources(script: Script) -> list[Path]:
    """Returns the script, and the modules beside it that it imports."""
    return list(_ImportScanner(script).seen)


class _ImportScanner:
    def __init__(self, script: Script) -> None:
        self.torch: dict[str, None] = {}
        self.libraries: dict[str, None] = {}
        self.variables: dict[str, str] = {}
        self._has_torch = False
        self._folder = Path(script.search_folder)
        self.seen: dict[Path, None] = {}
        # An import that follows other code may depend on it, such as on a variable that it sets.
        self._only_imports_so_far = True
        self._read(Path(script.path))

    def _read(self, path: Path) -> None:
        self.seen[path] = None
        try:
            source = path.read_bytes()
            statements = ast.parse(source).body
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            return
        if _NEEDS_COMPILER.search(source.decode(errors="replace")):
            self.torch[_COMPILER] = None
        for statement in statements:
            is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
            if not (is_text or isinstance(statement, ast.Import | ast.ImportFrom)):
                self._only_imports_so_far = False
            if not self._has_torch:
                self.variables.update(_constant_variables(statement))
            for module in _imported_modules(statement):
                self._add_import(module)
            for base in self._own_imports(statement, path):
                self._read_module(base)

    def _own_imports(self, statement: ast.stmt, importer: Path) -> Iterator[Path]:
        """Yields the possible paths of the modules in `from . import a` or `from b import c`."""
        for node in ast.walk(statement):
            if isinstance(node, ast.ImportFrom) and node.level <= len(importer.parents):
                top = importer.parents[node.level - 1] if node.level else self._folder
                yield (base := top.joinpath(*(node.module or "").split(".")))
                yield from (base / alias.name for alias in node.names)

    def _read_module(self, base: Path) -> None:
        for path in (Path(f"{base}.py"), base / "__init__.py"):
            if path.is_file() and path not in self.seen:
                self._read(path)

    def _add_import(self, module: str) -> None:
        package = module.partition(".")[0]
        if (self._folder / package).is_dir() or (self._folder / f"{package}.py").exists():
            self._read_module(self._folder.joinpath(*module.split(".")))
        elif not is_always_shared(module):
            if self._only_imports_so_far:
                self.libraries[module] = None
        elif package == "torch":
            self.torch[module], self._has_torch = None, True


def _constant_variables(statement: ast.stmt) -> Iterator[tuple[str, str]]:
    """Yields the environment variable that a statement sets to a constant, if it does."""
    match statement:
        case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(value))):
            if ast.unparse(owner) == "os.environ":
                yield name, value
        case ast.Expr(ast.Call(method, [ast.Constant(str(name)), ast.Constant(str(value))])):
            if ast.unparse(method) == "os.environ.setdefault":
                yield name, os.environ.get(name, value)


def _imported_modules(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def import_quietly(module: str) -> bool:
    try:
        importlib.import_module(module)
    except BaseException:
        return False  # the rank will raise the error itself, at its own line
    return True
