"""Importing test modules in another interpreter: under pytest's names, with its assertions."""

from __future__ import annotations

import ast
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from _pytest.assertion import rewrite

from emulator.model.source import Origin, origin


class ModuleSource(NamedTuple):
    file: str | None
    folders: list[str] | None  # of a package
    is_rewritten: bool


def rewritten_modules() -> dict[str, ModuleSource]:
    """Returns the user's rewritten modules and their parent packages, which pytest may invent."""
    found = {}
    for name, module in list(sys.modules.items()):
        if _is_rewritten(module) and origin(module.__file__ or "") is Origin.USER:
            while name in sys.modules and name not in found:
                namespace = vars(module := sys.modules[name])
                folders = list(namespace["__path__"]) if "__path__" in namespace else None
                file = namespace.get("__file__")
                found[name] = ModuleSource(file, folders, _is_rewritten(module))
                name = name.rpartition(".")[0]
    return found


def _is_rewritten(module: object) -> bool:
    try:  # vars() would trigger the import of a lazily loaded module
        loader = object.__getattribute__(module, "__dict__").get("__loader__")
    except AttributeError:
        return False
    return isinstance(loader, rewrite.AssertionRewritingHook)


class _RewritingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        path = Path(self.path)
        cached = rewrite.get_cache_dir(path) / f"{path.stem}{rewrite.PYC_TAIL}"
        if code := rewrite._read_pyc(path, cached):
            return code
        tree = ast.parse(source := path.read_bytes(), self.path)
        rewrite.rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)


class RewrittenModuleFinder:
    def __init__(self, modules: dict[str, ModuleSource]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        file, folders, is_rewritten = self._modules[name]
        if file is None:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = folders or []
            return spec
        loader = (_RewritingLoader if is_rewritten else SourceFileLoader)(name, file)
        return spec_from_file_location(
            name, file, loader=loader, submodule_search_locations=folders
        )
