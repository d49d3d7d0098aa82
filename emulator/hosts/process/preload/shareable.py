"""Watching a library's import for anything that would have gone another way on each rank."""

from __future__ import annotations

import builtins
import collections
import contextlib
import cProfile
import functools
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
from typing import Any, cast

from emulator.hosts.process.preload.modules import import_quietly

# Built-in functions, as the profiler names them. uuid, secrets, tempfile and unseeded generators
# all end in one of these, under whatever name a library has for it. A fork drops the handlers.
_OF_THIS_PROCESS = re.compile(
    r"posix\.(getpid|getcwd|urandom|getrandom)>|_uuid\.|_ssl\.RAND_bytes"
    r"|atexit\.register|_signal\.signal>"
    r"|'(initial_)?seed' of '(_random\.Random|torch\._C\.Generator)'|Random\.seed "
)
_OWN_ID = re.compile(r"/proc/(thread-)?self(/stat|/status)?")
_ALWAYS_SHARED = sys.stdlib_module_names | {"torch", "numpy"}


def first_unshareable(modules: Sequence[str], variables: Collection[str]) -> int | None:
    """Imports them, up to one that cannot be shared.

    That is one which fails, leaves a trace, reads a rank's variables, arguments, folder or process
    id, sets a handler, or draws a random number, itself or through another that it imports.
    """
    with _noting_variables() as asked, _noting_arguments() as arguments, _noting_proc() as paths:
        for index, module in enumerate(modules):
            before = _traces()
            with _noting_calls() as profile:
                imported = import_quietly(module)
            calls = (it.code for it in profile.getstats() if isinstance(it.code, str))
            is_its_own = any(map(_OF_THIS_PROCESS.search, calls)) or not asked.isdisjoint(variables)
            if is_its_own or paths or arguments.were_read or not imported or before != _traces():
                return index
    return None


def _traces() -> tuple[object, ...]:
    """What has been printed, the threads, open files, variables, and the global generators."""
    numpy, torch = sys.modules["numpy"], sys.modules["torch"]
    generators = pickle.dumps(numpy.random.get_state()), torch.get_rng_state().numpy().tobytes()
    process = os.fstat(1).st_size, threading.active_count(), sorted(os.listdir("/dev/fd"))
    return *process, dict(vars(os.environ)["_data"]), random.getstate(), *generators


class _Arguments(collections.UserList[str]):
    were_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "data":
            self.were_read = True
        return super().__getattribute__(name)


@contextlib.contextmanager
def _noting_arguments() -> Iterator[_Arguments]:
    real, spy = sys.argv, _Arguments()
    spy.data, spy.were_read = real, False
    sys.argv = cast(list[str], spy)
    try:
        yield spy
    finally:
        sys.argv = real


@contextlib.contextmanager
def _noting_variables() -> Iterator[set[str]]:
    environ: Any = type(os.environ)
    original, asked = environ.__getitem__, set[str]()

    def spy(self: object, name: str) -> Any:
        asked.add(name)
        return original(self, name)

    environ.__getitem__ = spy
    try:
        yield asked
    finally:
        environ.__getitem__ = original


@contextlib.contextmanager
def _noting_proc() -> Iterator[list[object]]:
    """The paths read that give the process id away."""
    paths: list[object] = []

    def spy(real: Any, *args: Any, **options: Any) -> Any:
        if args and _OWN_ID.fullmatch(str(args[0])):
            paths.append(args[0])
        return real(*args, **options)

    with contextlib.ExitStack() as stack:
        for module, name in ((os, "readlink"), (builtins, "open"), (io, "open")):
            stack.callback(setattr, module, name, real := getattr(module, name))
            setattr(module, name, functools.partial(spy, real))
        yield paths


@contextlib.contextmanager
def _noting_calls() -> Iterator[cProfile.Profile]:
    """But not those made while a part of torch, NumPy or the standard library is imported."""
    bootstrap: Any = importlib._bootstrap
    profile, load, is_paused = cProfile.Profile(subcalls=False), bootstrap._load_unlocked, False

    def load_unless_shared(spec: ModuleSpec) -> Any:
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

    bootstrap._load_unlocked = load_unless_shared
    profile.enable()
    try:
        yield profile
    finally:
        profile.disable()
        bootstrap._load_unlocked = load
