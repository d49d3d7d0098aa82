"""Naming programs and functions in a replay file, by paths relative to the file's folder."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import operator
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dryrank.exploration.replay_files.schema import SavedFunction, SavedProgram
from dryrank.inputs.targets import find_entry
from dryrank.inputs.trials import Trial
from emulator.errors import InputError
from emulator.model.job import EntryPoint, Script


def relative(path: str | os.PathLike[str], base: Path) -> str:
    """The path stays absolute if it shares only the root with `base`: they won't move together."""
    path = os.path.realpath(path)
    share_only_root = os.path.commonpath([path, base]) == base.anchor
    return path if share_only_root else os.path.relpath(path, base)


def is_plain_data(value: object) -> bool:
    try:
        return repr(json.loads(json.dumps(value, allow_nan=False))) == repr(value)
    except (TypeError, ValueError):
        return False


def name_program(trial: Trial, base: Path) -> SavedProgram:
    program, loaded = trial.job.program, trial.loaded
    if loaded is not None and loaded.is_a_file:
        return SavedProgram(scenario=relative(loaded.file, base))
    if loaded is not None:
        if not is_plain_data(loaded.data):
            raise InputError("a scenario that holds more than plain data cannot be saved")
        return SavedProgram(scenario=loaded.data)
    if isinstance(program, Script) and program.module:
        return SavedProgram(module=program.module, args=list(program.args))
    if isinstance(program, Script):
        return SavedProgram(script=relative(program.path, base), args=list(program.args))
    named = name_function(program.call, base)
    if is_plain_data(args := list(program.args)):
        return SavedProgram(function=named, args=args)
    return SavedProgram(function=SavedFunction(name=named.name))


def name_function(function: Any, base: Path) -> SavedFunction:
    if isinstance(function, EntryPoint):
        return SavedFunction(
            name=f"{function.module}:{function.name}", path=relative(function.folder, base)
        )
    name = getattr(function, "__qualname__", type(function).__qualname__)
    namespace = getattr(function, "__globals__", {})
    file = Path(namespace.get("__file__") or "")
    if namespace.get(name) is not function or file.suffix != ".py":
        return SavedFunction(name=name)
    module_path, location = namespace["__name__"].split("."), file.resolve().with_suffix("")
    location = location.parent if location.name == "__init__" else location
    if list(location.parts[-len(module_path) :]) != module_path:
        module_path = [location.name]  # run as __main__, or loaded under another name
    folder = location.parents[len(module_path) - 1]
    return SavedFunction(name=f"{'.'.join(module_path)}:{name}", path=relative(folder, base))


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
