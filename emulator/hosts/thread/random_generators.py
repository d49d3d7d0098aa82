"""The global random generators of Python and NumPy, with a separate stream for each rank.

To copy either state costs more than a whole switch between ranks, so it is copied only for a rank
that has used the generator.
"""

from __future__ import annotations

import _random
import contextlib
import ctypes
import functools
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np

from emulator.runtime.patches import Aliases, Patches

_global_random: Any = random._inst
_numpy: Any = np.random
# Every other function of `random` reaches the generator's state through one of these.
_PRIMITIVES = ("random", "getrandbits", "seed", "getstate", "setstate")
_MT19937_WORDS = 624


@dataclass(slots=True)
class PythonStream:
    """One rank's position in the `random` module's generator."""

    seed: int | None = None
    state: tuple[int, ...] | None = None  # None until the stream has been loaded and saved
    spare_normal: float | None = None

    def save(self) -> None:
        self.spare_normal = _global_random.gauss_next

    def restore(self) -> None:
        _global_random.gauss_next = self.spare_normal
        PYTHON_GENERATOR.select(self)


class _PythonGenerator:
    """Loads the selected stream into the `random` module's generator when it is first used."""

    def __init__(self) -> None:
        self._selected = self._loaded = PythonStream()
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._is_eager = False
        self._traps = {name: self._trap(name) for name in _PRIMITIVES}
        self._originals: list[object] = []
        self._aliases = Aliases(())

    def _find_originals(self) -> None:
        """Finds none while the caller has mocked one of them."""
        functions = {name: getattr(random, name) for name in _PRIMITIVES}
        if all(function == getattr(_global_random, name) for name, function in functions.items()):
            # No module holds the last one, so its reference count shows how many are our own.
            self._originals = [*functions.values(), random.Random(0).random]
            traps = [*self._traps.values(), self._trap("random")]
            self._aliases = Aliases(zip(self._originals, traps, strict=True))

    def _trap(self, name: str) -> Callable[..., Any]:
        method = getattr(random.Random, name)

        @functools.wraps(method)
        def trap(generator: random.Random, /, *args: Any, **kwargs: Any) -> Any:
            if self._loaded is not self._selected:
                self._load()
            return method(generator, *args, **kwargs)

        return MethodType(trap, _global_random)

    @contextlib.contextmanager
    def shared_by_ranks(self, callers_stream: PythonStream) -> Iterator[None]:
        """Intercepts the generator for one run, and leaves the caller's stream loaded after it."""
        self._selected = self._loaded = callers_stream
        self._lock, self._pid = threading.Lock(), os.getpid()
        if not self._originals:
            self._find_originals()
        with self._aliases.swapped(()), Patches() as patches:
            for name, trap in self._traps.items():
                patches.set(_global_random, name, trap)
            # A default argument, say, may hold an original function, whose use would go unnoticed.
            counts = list(map(sys.getrefcount, self._originals))
            self._is_eager = not counts or max(counts) > counts[-1]
            try:
                yield
            finally:
                self._selected = callers_stream
                self._load()

    def select(self, stream: PythonStream) -> None:
        self._selected = stream
        if self._is_eager:
            self._load()

    def _load(self) -> None:
        if os.getpid() != self._pid:  # Python has reseeded the generator in this fork
            self._loaded = self._selected
            return
        with self._lock:
            if (stream := self._selected) is not self._loaded:
                self._loaded.state = _random.Random.getstate(_global_random)
                if stream.state is None:
                    _random.Random.seed(_global_random, stream.seed)
                else:
                    _random.Random.setstate(_global_random, stream.state)
                self._loaded = stream


PYTHON_GENERATOR = _PythonGenerator()


class _BlankSeed(np.random.bit_generator.ISeedSequence):
    """Makes a bit generator cheap to construct. `numpy.random.seed` overwrites its state."""

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return [1] * n_words


class NumpyStream:
    """One rank's bit generator behind the functions of `numpy.random`.

    NumPy draws normals in pairs, and drops the spare one when the bit generator is replaced. Only
    the slow `get_state` shows the spare, so it is called only if the rank has drawn something.
    """

    def __init__(self, generator: Any) -> None:
        self._own = self._current = generator
        self._read_position = _position_reader(generator)
        self._position: bytes | None = None
        self._state: Any = None  # all of it, if the bit generator alone does not hold it

    @staticmethod
    @functools.lru_cache(maxsize=1)
    def of_caller(generator: object) -> NumpyStream:
        """Cached, so that a series of runs reads an unchanged state only once."""
        return NumpyStream(generator)

    def fork(self, seed: int) -> NumpyStream:
        """Installs and returns a new stream with the same kind of bit generator."""
        kind = type(self._own)
        stream = NumpyStream(kind(_BlankSeed()) if kind is np.random.MT19937 else kind())
        stream.restore()
        np.random.seed(seed)
        stream._position = stream._read_position()
        return stream

    def save(self) -> None:
        """May change the global generator, so a `restore` or a `fork` must follow."""
        self._current = _numpy.get_bit_generator()
        position = self._read_position() if self._current is self._own else None
        if position is None or position != self._position:
            state = _numpy.get_state(legacy=False)
            self._position = position
            self._state = state if position is None or state["has_gauss"] else None
            if position and self._state:  # `set_state` reads a list ten times as fast as an array
                state["state"]["key"] = state["state"]["key"].tolist()
        elif self._state is not None:
            self._check_spare_normal()

    def _check_spare_normal(self) -> None:
        """A draw that moves the bit generator shows that the rank has used up its spare normal."""
        np.random.standard_normal()
        if self._read_position() != self._position:
            np.random.set_state(self._state)
            self._state = None

    def restore(self) -> None:
        _numpy.set_bit_generator(self._current)
        if self._state is not None:
            np.random.set_state(self._state)


def _position_reader(generator: Any) -> Callable[[], bytes | None]:
    """Returns a function that copies an MT19937's words and index, to tell whether it was used.

    It only reads, at the address that NumPy publishes. Other kinds of generator give None.
    """
    if type(generator) is not np.random.MT19937:
        return lambda: None
    memory = (ctypes.c_uint32 * (_MT19937_WORDS + 1)).from_address(generator.ctypes.state_address)
    return memoryview(memory).toreadonly().tobytes
