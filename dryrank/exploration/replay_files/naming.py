"""Programs and functions as a replay file names them: by paths from the file's own folder."""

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

from dryrank.exploration.replay_files.schema import Named, Program
from dryrank.inputs.targets import find_entry
from dryrank.inputs.trials import Trial
from emulator.errors import InputError
from emulator.model.job import Entry, Script


def relative(path: str | os.PathLike[str], home: Path) -> str:
    """Left absolute if the two have nothing in common, and so cannot be moved together."""
    path = os.path.realpath(path)
    is_apart = os.path.commonpath([path, home]) == home.anchor
    return path if is_apart else os.path.relpath(path, home)


def is_plain_data(value: object) -> bool:
    try:
        return repr(json.loads(json.dumps(value, allow_nan=False))) == repr(value)
    except (TypeError, ValueError):
        return False


def name_program(trial: Trial, home: Path) -> Program:
    program, loaded = trial.job.program, trial.loaded
    if loaded is not None and loaded.is_a_file:
        return Program(scenario=relative(loaded.file, home))
    if loaded is not None:
        if not is_plain_data(loaded.data):
            raise InputError("a scenario that holds more than plain data cannot be saved")
        return Program(scenario=loaded.data)
    if isinstance(program, Script) and program.module:
        return Program(module=program.module, args=list(program.args))
    if isinstance(program, Script):
        return Program(script=relative(program.path, home), args=list(program.args))
    named = name_function(program.call, home)
    if is_plain_data(args := list(program.args)):
        return Program(function=named, args=args)
    return Program(function=Named(name=named.name))


def name_function(function: Any, home: Path) -> Named:
    if isinstance(function, Entry):
        return Named(
            name=f"{function.module}:{function.name}", path=relative(function.folder, home)
        )
    name = getattr(function, "__qualname__", type(function).__qualname__)
    namespace = getattr(function, "__globals__", {})
    file = Path(namespace.get("__file__") or "")
    if namespace.get(name) is not function or file.suffix != ".py":
        return Named(name=name)
    modules, place = namespace["__name__"].split("."), file.resolve().with_suffix("")
    place = place.parent if place.name == "__init__" else place
    if list(place.parts[-len(modules) :]) != modules:
        modules = [place.name]  # it was run as __main__, or loaded under a name of its own
    folder = place.parents[len(modules) - 1]
    return Named(name=f"{'.'.join(modules)}:{name}", path=relative(folder, home))


def load_function(text: str, folder: Path) -> Callable[..., Any]:
    """`module:function`, for this process to call. Its module is executed now."""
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
def _importing(entry: Entry, module: Any) -> Iterator[None]:
    """It does not keep its name, which another file's module may have."""
    is_free = sys.modules.setdefault(entry.module, module) is module
    sys.path.insert(0, entry.folder)
    try:
        yield
    finally:
        sys.path.remove(entry.folder)
        if is_free:
            del sys.modules[entry.module]
