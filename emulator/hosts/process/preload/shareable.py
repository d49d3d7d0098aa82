"""Deciding whether ranks can share a library's import, or whether it would differ between them."""

from __future__ import annotations

import builtins
import collections
import contextlib
import cProfile
import importlib._bootstrap
import io
import os
import pickle
import random
import re
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType
from typing import Any

from emulator.hosts.process.preload.modules import import_quietly
from emulator.runtime.patches import Patches

# Built-in functions, as the profiler names them. uuid, secrets, tempfile and unseeded generators
# all end up in one of these, whatever a library calls them. Signal and exit handlers are listed
# because a rank drops those that it inherits.
_PROCESS_SPECIFIC_CALLS = re.compile(
    r"posix\.(getpid|getcwd|urandom|getrandom)>|_uuid\.|_ssl\.RAND_bytes"
    r"|atexit\.register|_signal\.signal>"
    r"|'(initial_)?seed' of '(_random\.Random|torch\._C\.Generator)'|Random\.seed "
)
# A server has no virtual GPUs, so it would get other answers than a rank.
_GPU_QUERIES = re.compile(r"/torch/(cuda|accelerator)/__init__\.py$")
_PID_PATHS = re.compile(r"/proc/(thread-)?self(/stat|/status)?")
_ALWAYS_SHARED = sys.stdlib_module_names | {"torch", "numpy"}


def first_unshareable(modules: Sequence[str], variables: Collection[str]) -> int | None:
    """Imports the modules in order, and returns the index of the first that cannot be shared.

    Such an import fails, has a side effect, sets a handler, draws a random number, or reads a
    rank's `variables`, arguments, working folder, process id or GPUs. No later import is shared
    either, since it would then run first, and libraries depend on the order of their imports.
    """
    argv, variables_read, pid_paths_read = _WatchedArgv(sys.argv), set[str](), list[object]()

    def read_variable(real: Any, environ: object, name: str) -> Any:
        variables_read.add(name)
        return real(environ, name)

    def read_path(real: Any, *args: Any, **options: Any) -> Any:
        if args and _PID_PATHS.fullmatch(str(args[0])):
            pid_paths_read.append(args[0])
        return real(*args, **options)

    with Patches() as patches:
        argv.was_read = False
        patches.set(sys, "argv", argv)
        patches.wrap(type(os.environ), "__getitem__", read_variable)
        for owner, name in ((os, "readlink"), (builtins, "open"), (io, "open")):
            patches.stand_in(owner, name, read_path)
        for index, module in enumerate(modules):
            before = _side_effects()
            with _profiling_calls() as profile:
                imported = import_quietly(module)
            if (
                not imported
                or any(_is_process_specific(entry.code) for entry in profile.getstats())
                or not variables_read.isdisjoint(variables)
                or pid_paths_read
                or argv.was_read
                or before != _side_effects()
            ):
                return index
    return None


def _is_process_specific(code: str | CodeType) -> bool:
    if isinstance(code, str):
        return bool(_PROCESS_SPECIFIC_CALLS.search(code))
    return bool(_GPU_QUERIES.search(code.co_filename))


def _side_effects() -> tuple[object, ...]:
    """Returns the output's size, the threads, open files, variables and global random state."""
    numpy, torch = sys.modules["numpy"], sys.modules["torch"]
    generators = pickle.dumps(numpy.random.get_state()), torch.get_rng_state().numpy().tobytes()
    process = os.fstat(1).st_size, threading.active_count(), sorted(os.listdir("/dev/fd"))
    return *process, dict(vars(os.environ)["_data"]), random.getstate(), *generators


class _WatchedArgv(collections.UserList[str]):
    was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "data":
            self.was_read = True
        return super().__getattribute__(name)


@contextlib.contextmanager
def _profiling_calls() -> Iterator[cProfile.Profile]:
    """Records calls, except while a part of torch, NumPy or the standard library is imported."""
    profile, is_paused = cProfile.Profile(subcalls=False), False

    def load_module(load: Any, spec: ModuleSpec) -> Any:
        nonlocal is_paused
        if is_paused or spec.name.partition(".")[0] not in _ALWAYS_SHARED:
            return load(spec)
        profile.disable()
        is_paused = True
        try:
            return load(spec)
        finally:
            is_paused = False
            profile.enable()

    with Patches() as patches:
        patches.wrap(importlib._bootstrap, "_load_unlocked", load_module)
        with profile:
            yield profile
