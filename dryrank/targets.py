"""Finding the program that the user named, and checking it before any rank starts."""

from __future__ import annotations

import importlib.machinery
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import emulator
from emulator.errors import InputError
from emulator.job import Script


def find_script(path: str, args: Sequence[str]) -> Script:
    if path.endswith((".yaml", ".yml")):
        raise InputError(f"{path}: this version of dryrank runs scripts, not scenario files")
    return _checked(Script(path, tuple(args)))


def find_module(name: str, args: Sequence[str]) -> Script:
    """Looks as `python -m` would, but imports nothing: a package's code belongs in the ranks."""
    folders: Sequence[str] | None = [os.getcwd(), *sys.path]
    spec = None
    parts = name.split(".")
    for part in parts:
        spec = _find(part, folders)
        if spec is None:
            raise InputError(f"no module named {name!r}")
        folders = spec.submodule_search_locations and list(spec.submodule_search_locations)
    if folders:
        spec, name = _find("__main__", folders), f"{name}.__main__"
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise InputError(f"{'.'.join(parts)!r} is neither a Python module nor has a __main__.py")
    return _checked(Script(str(spec.origin), tuple(args), name))


def _find(name: str, folders: Sequence[str] | None) -> importlib.machinery.ModuleSpec | None:
    if not name or not folders:
        return None
    # Editable installs are found by finders of their own.
    finders = [importlib.machinery.PathFinder, *(sys.meta_path if os.getcwd() in folders else ())]
    specs = (finder.find_spec(name, list(folders)) for finder in finders)
    return next(filter(None, specs), None)


def _checked(script: Script) -> Script:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the ranks show them
            compile(Path(script.path).read_bytes(), script.path, "exec", dont_inherit=True)
    except OSError as error:
        raise InputError(f"{script.path}: {(error.strerror or 'cannot be read').lower()}") from None
    except SyntaxError as error:
        line = f":{error.lineno}" if error.lineno else ""
        raise InputError(f"{script.path}{line}: {type(error).__name__}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{script.path}: {str(error) or 'nested too deeply to compile'}") from None
    _check_for_a_clash(script)
    return script


def _check_for_a_clash(script: Script) -> None:
    """A rank has already imported dryrank's `emulator`, and would get that in place of its own."""
    spec = importlib.machinery.PathFinder.find_spec("emulator", [script.search_folder])
    if spec and spec.origin and not os.path.samefile(spec.origin, emulator.__file__):
        imports_it = rb"^\s*(import|from)\s+emulator\b"
        if re.search(imports_it, Path(script.path).read_bytes(), re.MULTILINE):
            raise InputError(f"{spec.origin}: dryrank has a package of this name; rename yours")
