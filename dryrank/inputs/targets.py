"""Finding the program that the user named, and checking it before any rank starts."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import operator
import os
import re
import shutil
import symtable
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from dryrank.inputs import name_clash
from dryrank.inputs.options import one_of
from emulator.errors import InputError
from emulator.hosts.process.preload.modules import own_sources
from emulator.model.job import Command, EntryPoint, Script

SCENARIO_SUFFIXES = (".yaml", ".yml", ".json")


def is_scenario_or_folder(path: str) -> bool:
    return path.lower().endswith((*SCENARIO_SUFFIXES, "/")) or os.path.isdir(path)


def find_script(path: str, args: Sequence[str]) -> Script:
    return _validated(Script(path, tuple(args)))


def find_command(words: Sequence[str]) -> Command:
    name, *args = words
    if shutil.which(name) is not None:
        return Command(name, tuple(args))
    if os.path.isdir(name):
        raise InputError(f"{name}: is a folder, and not a command")
    if not os.path.isfile(name):
        raise InputError(f"{name}: command not found")
    if os.access(name, os.X_OK):
        raise InputError(f"{name}: command not found; for the file here, write ./{name}")
    runner = "python" if name.endswith(".py") else "sh"
    raise InputError(f"{name}: is not executable; try `dryrank exec -- {runner} {name}`")


def find_entry(entry: str, folder: Path) -> EntryPoint:
    """Takes `module:function`, where the module may also be a path. Nothing is imported."""
    module, _, name = (part.strip() for part in entry.rpartition(":"))
    if not (module and all(part.isidentifier() for part in name.split("."))):
        raise InputError(f"expected module:function, not {entry!r}")
    if module.endswith(".py") or "/" in module:
        folder, module = folder / Path(module).parent, Path(module).stem
    spec = _find_dotted(module, [home := os.path.abspath(folder), os.getcwd(), *sys.path])
    if not (spec.origin or "").endswith(".py"):
        raise InputError(f"{module!r} is not a Python module")
    source = Path(_validated(Script(str(spec.origin))).path).read_bytes()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        symbols = symtable.symtable(
            importlib.util.decode_source(source), module, "exec"
        ).get_symbols()
    names = [s.get_name() for s in symbols if s.is_local() or s.is_declared_global()]
    has_dynamic_names = re.search(rb"import\s+\*|def __getattr__|globals\(\)", source)
    if not has_dynamic_names:
        one_of(f"function in {module}:", name.partition(".")[0], names)
    return EntryPoint(home, module, name, str(spec.origin))


def load_function(text: str, folder: Path) -> Callable[..., Any]:
    """Executes the module of `module:function` in this process, and returns the function."""
    entry = find_entry(text, folder)
    spec = importlib.util.spec_from_file_location(entry.module, entry.file)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    try:
        with _importing(entry, module):
            spec.loader.exec_module(module)
        function: Callable[..., Any] = operator.attrgetter(entry.name)(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{text} cannot be loaded: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise InputError(f"{text} is not a function")
    return function


@contextlib.contextmanager
def _importing(entry: EntryPoint, module: Any) -> Iterator[None]:
    """The module is in sys.modules only while it executes, since another may have its name."""
    was_added = sys.modules.setdefault(entry.module, module) is module
    sys.path.insert(0, entry.folder)
    try:
        yield
    finally:
        sys.path.remove(entry.folder)
        if was_added:
            del sys.modules[entry.module]


def find_module(name: str, args: Sequence[str]) -> Script:
    """Looks as `python -m` would, but imports nothing: a package's code belongs in the ranks."""
    spec: ModuleSpec | None = _find_dotted(asked := name, [os.getcwd(), *sys.path])
    if spec and spec.submodule_search_locations:
        spec, name = _find("__main__", list(spec.submodule_search_locations)), f"{name}.__main__"
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise InputError(f"{asked!r} is neither a Python module nor has a __main__.py")
    return _validated(Script(str(spec.origin), tuple(args), name))


def _find_dotted(name: str, folders: Sequence[str] | None) -> ModuleSpec:
    for part in name.split("."):
        if (spec := _find(part, folders)) is None:
            raise InputError(f"no module named {name!r}")
        folders = spec.submodule_search_locations and list(spec.submodule_search_locations)
    assert spec is not None
    return spec


def _find(name: str, folders: Sequence[str] | None) -> ModuleSpec | None:
    if not name or not folders:
        return None
    # Editable installs are found by finders of their own.
    finders = [importlib.machinery.PathFinder, *(sys.meta_path if os.getcwd() in folders else ())]
    specs = (finder.find_spec(name, list(folders)) for finder in finders)
    return next(filter(None, specs), None)


def _validated(script: Script) -> Script:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the ranks will show these warnings
            compile(Path(script.path).read_bytes(), script.path, "exec", dont_inherit=True)
    except OSError as error:
        raise InputError(f"{script.path}: {(error.strerror or 'cannot be read').lower()}") from None
    except SyntaxError as error:
        line = f":{error.lineno}" if error.lineno else ""
        raise InputError(f"{script.path}{line}: {type(error).__name__}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{script.path}: {str(error) or 'nested too deeply to compile'}") from None
    _check_name_clash(script)
    return script


def _check_name_clash(script: Script) -> None:
    """A rank has already imported dryrank's packages, so the script would not get its own."""
    for name in name_clash.PACKAGES:
        found = name_clash.find_module_file([script.search_folder], name)
        if message := name_clash.clash_message(name, found):
            imports_it = re.compile(rf"^\s*(import\s.*|from\s+)\b{name}\b".encode(), re.MULTILINE)
            if any(imports_it.search(file.read_bytes()) for file in own_sources(script)):
                raise InputError(message)
