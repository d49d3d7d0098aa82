"""Noticing what a module's code does that would differ between ranks, or that a rank would lose."""

from __future__ import annotations

import builtins
import collections
import cProfile
import io
import os
import pickle
import random
import re
import sys
import threading
import types
from collections.abc import Collection
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch

from emulator.runtime.patches import Patches

# Built-in functions, as the profiler names them. uuid, secrets, tempfile and unseeded generators
# all end up in one of these, whatever a library calls them. Signal and exit handlers are listed
# because a rank drops those that it inherits.
_PROCESS_SPECIFIC_CALLS = re.compile(
    r"posix\.(getpid|getcwd|urandom|getrandom)>|_uuid\.|_ssl\.RAND_bytes"
    r"|atexit\.register|_signal\.signal>|torch\._C\._(cuda_|accelerator_|get_accelerator)"
    r"|'(initial_)?seed' of '(_random\.Random|torch\._C\.Generator)'|Random\.seed "
)
_GPU_QUERIES = re.compile(r"/(torch/(cuda|accelerator)/__init__|emulator/cuda/stand_ins)\.py$")
_PID_PATHS = re.compile(r"/proc/(thread-)?self(/stat|/status)?")


class Reach(IntEnum):
    """Which modules each rank must import itself, because of what one module has done."""

    NONE = 0
    IMPORTERS = 1  # the module, and those that import it
    ALL_LATER = 2  # these, and every later one, whose import may now go another way


class _State(NamedTuple):
    surroundings: object  # what later imports depend on
    process: object
    patched: dict[tuple[int, str], object]


class EffectWatcher:
    """Judges one stretch of code after another."""

    def __init__(self, patches: Patches, variables: Collection[str], seams: Patches) -> None:
        self._variables, self._seams = variables, seams
        self._argv = _WatchedArgv(sys.argv)
        self._argv.was_read = False
        self._reach = Reach.NONE
        self._profile: cProfile.Profile | None = None
        patches.set(sys, "argv", self._argv)
        patches.wrap(type(os.environ), "__getitem__", self._read_variable)
        for owner, name in ((os, "readlink"), (builtins, "open"), (io, "open")):
            patches.stand_in(owner, name, self._read_path)
        self._state = self._take_state()

    def begin(self, is_trusted: bool) -> None:
        """Trusted code may make any call, and is judged only by what it reads and leaves behind."""
        if not is_trusted:
            self._profile = cProfile.Profile(subcalls=False)
            self._profile.enable()

    def end(self) -> Reach:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.disable()
        before, self._state = self._state, self._take_state()
        # torch's compiler notes its cache folder in the environment, and finds it again without.
        if profile is not None and before.surroundings != self._state.surroundings:
            self._reach = Reach.ALL_LATER
        if self._argv.was_read or before.process != self._state.process:
            self._reach = max(self._reach, Reach.IMPORTERS)
        if profile is not None and (
            any(_is_process_specific(entry.code) for entry in profile.getstats())
            # The server takes dryrank's patches off again, and with them any that lie on top.
            or any(self._state.patched.get(key) is not old for key, old in before.patched.items())
        ):
            self._reach = max(self._reach, Reach.IMPORTERS)
        reach, self._reach, self._argv.was_read = self._reach, Reach.NONE, False
        return reach

    def _take_state(self) -> _State:
        # Not `torch.get_rng_state`, which would be a call of the rank's torch function mode.
        generators = pickle.dumps(np.random.get_state()), torch.default_generator.get_state()
        process = os.fstat(1).st_size, threading.active_count(), sorted(os.listdir("/dev/fd"))
        return _State(
            (dict(vars(os.environ)["_data"]), list(sys.path)),
            (*process, random.getstate(), generators[0], generators[1].numpy().tobytes()),
            self._seams.current_values(),
        )

    def _read_variable(self, real: Any, environ: object, name: str) -> Any:
        if name in self._variables:
            self._reach = Reach.ALL_LATER
        return real(environ, name)

    def _read_path(self, real: Any, *args: Any, **options: Any) -> Any:
        if args and _PID_PATHS.fullmatch(str(args[0])):
            self._reach = max(self._reach, Reach.IMPORTERS)
        return real(*args, **options)


def _is_process_specific(code: str | types.CodeType) -> bool:
    if isinstance(code, str):
        return bool(_PROCESS_SPECIFIC_CALLS.search(code))
    return bool(_GPU_QUERIES.search(code.co_filename))


class _WatchedArgv(collections.UserList[str]):
    was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "data":
            self.was_read = True
        return super().__getattribute__(name)
