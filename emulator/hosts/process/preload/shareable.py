"""Deciding whether ranks can share a library's import, or whether it would differ between them."""

from __future__ import annotations

import builtins
import collections
import contextlib
import cProfile
import importlib._bootstrap
import io
import itertools
import os
import pickle
import random
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any, NamedTuple, NoReturn

from emulator.hosts.process.preload.modules import import_quietly, is_always_shared
from emulator.hosts.process.preload.outside_effects import reaches_outside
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
_GPU_QUERIES = re.compile(r"/(torch/(cuda|accelerator)/__init__|emulator/cuda/stand_ins)\.py$")
_PID_PATHS = re.compile(r"/proc/(thread-)?self(/stat|/status)?")


class Shareable(NamedTuple):
    """What ranks can share of a script's libraries."""

    libraries: list[str]
    torch_modules: list[str]  # those that the other libraries import
    sources: dict[str, str]  # the path of each module that was imported


class ImportTrial:
    """Imports libraries in order, in a process that is thrown away, and watches what they do.

    An import cannot be shared if it fails, has a side effect, sets a handler, draws a random
    number, or reads a rank's `variables`, arguments, working folder, process id or GPUs. No later
    one is shared either, since it would then run first, and libraries depend on that order.

    The trial finishes before a library changes anything outside the process, or sleeps.
    """

    def __init__(self, variables: Collection[str], finish: Callable[[Shareable], NoReturn]):
        self._variables, self._finish = variables, finish
        self._found = Shareable([], [], {})
        self._environment = _environment()  # as no library has changed it
        self._argv = _WatchedArgv(sys.argv)
        self._profile: cProfile.Profile | None = None
        self._is_in_trusted_code = self._has_read_pid = False

    def run(self, libraries: Sequence[str]) -> NoReturn:
        tempfile.gettempdir()  # its first call writes a file
        sys.dont_write_bytecode, self._argv.was_read = True, False
        patches = Patches()
        patches.set(sys, "argv", self._argv)
        patches.stand_in(time, "sleep", self._stop)
        patches.wrap(sys.modules["torch.serialization"], "_open_zipfile_writer", self._stop)
        patches.wrap(type(os.environ), "__getitem__", self._read_variable)
        patches.wrap(importlib._bootstrap, "_load_unlocked", self._load)
        for owner, name in ((os, "readlink"), (builtins, "open"), (io, "open")):
            patches.stand_in(owner, name, self._read_path)
        sys.addaudithook(self._audit)
        remaining = iter(libraries)
        self._found.libraries.extend(itertools.takewhile(self._is_harmless, remaining))
        for later in remaining:
            self._import(later)
        self._finish(self._found)

    def _import(self, library: str) -> None:
        if not import_quietly(library):
            self._finish(self._found)

    def _is_harmless(self, library: str) -> bool:
        before = _side_effects()
        with cProfile.Profile(subcalls=False) as self._profile:
            self._import(library)
        calls, self._profile = self._profile.getstats(), None
        return not (
            any(_is_process_specific(call.code) for call in calls)
            or self._has_read_pid
            or self._argv.was_read
            or before != _side_effects()
        )

    def _load(self, load: Any, spec: ModuleSpec) -> Any:
        if type(spec.loader) is SourceFileLoader:
            self._found.sources[spec.name] = spec.loader.path
        if self._is_in_trusted_code or not is_always_shared(spec.name):
            return load(spec)
        has_own_settings = self._environment != _environment()
        with self._trusting():
            module = load(spec)
        if not has_own_settings:  # torch reads its settings on import
            self._environment = _environment()
            if spec.name.startswith("torch."):
                self._found.torch_modules.append(spec.name)
        return module

    @contextlib.contextmanager
    def _trusting(self) -> Iterator[None]:
        self._is_in_trusted_code = True
        if self._profile:
            self._profile.disable()
        try:
            yield
        finally:
            self._is_in_trusted_code = False
            if self._profile:
                self._profile.enable()

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if not self._is_in_trusted_code and reaches_outside(event, args):
            self._finish(self._found)

    def _stop(self, *call: object) -> None:
        self._finish(self._found)

    def _read_variable(self, real: Any, environ: object, name: str) -> Any:
        if name in self._variables:  # it may go on to do, in native code, what only rank 0 should
            self._finish(self._found)
        return real(environ, name)

    def _read_path(self, real: Any, *args: Any, **options: Any) -> Any:
        self._has_read_pid |= bool(args and _PID_PATHS.fullmatch(str(args[0])))
        return real(*args, **options)


def _environment() -> dict[bytes, bytes]:
    """Unlike `dict(os.environ)`, this does not count as a reading of each variable."""
    return dict(vars(os.environ)["_data"])


def _is_process_specific(code: str | CodeType) -> bool:
    if isinstance(code, str):
        return bool(_PROCESS_SPECIFIC_CALLS.search(code))
    return bool(_GPU_QUERIES.search(code.co_filename))


def _side_effects() -> tuple[object, ...]:
    """Returns the output's size, the threads, open files, variables and global random state."""
    numpy, torch = sys.modules["numpy"], sys.modules["torch"]
    generators = pickle.dumps(numpy.random.get_state()), torch.get_rng_state().numpy().tobytes()
    process = os.fstat(1).st_size, threading.active_count(), sorted(os.listdir("/dev/fd"))
    return *process, _environment(), random.getstate(), *generators


class _WatchedArgv(collections.UserList[str]):
    was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "data":
            self.was_read = True
        return super().__getattribute__(name)
