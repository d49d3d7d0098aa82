"""The global random generators of Python and NumPy, with a separate stream for each rank.

To copy either state through its own methods costs more than a whole switch between ranks.
"""

from __future__ import annotations

import _random
import contextlib
import functools
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from emulator.runtime.memory import at_address
from emulator.runtime.patches import Aliases, Patches

_global_random: Any = random._inst
_numpy: Any = np.random
# Every other function of `random` reaches the generator's state through one of these.
_PRIMITIVES = ("random", "getrandbits", "seed", "getstate", "setstate")
_MT19937_BYTES = 4 * (624 + 1)  # its words and its index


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
        """Finds the module's own functions, unless the caller has mocked one of them."""
        functions = {name: getattr(random, name) for name in _PRIMITIVES}
        if all(function == getattr(_global_random, name) for name, function in functions.items()):
            # The extra function has only this class's references, which the others have too.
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
            # If anything else, such as a default argument, holds an original function, its use
            # would go unnoticed. Every switch must then load the stream.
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


class NumpyState(NamedTuple):
    """One rank's state of the generator behind the functions of `numpy.random`.

    Ranks take turns with one bit generator, since a program may hold it in a `Generator`.
    """

    bit_generator: Any
    contents: bytes | dict[str, Any]  # an MT19937's memory, or the slow `get_state`'s result

    @staticmethod
    def take() -> NumpyState:
        """Disturbs the generator, so a `restore` must follow."""
        bit_generator = _numpy.get_bit_generator()
        if type(bit_generator) is not np.random.MT19937:
            return NumpyState(bit_generator, _numpy.get_state(legacy=False))
        memory = _memory_of(bit_generator)
        before, normal = memory.tobytes(), _numpy.standard_normal()
        if memory.tobytes() != before:
            return NumpyState(bit_generator, before)
        # NumPy draws normals in pairs. A draw that changes no memory has used up the spare one.
        spare = {"has_gauss": 1, "gauss": normal}
        return NumpyState(bit_generator, _numpy.get_state(legacy=False) | spare)

    def restore(self) -> None:
        _numpy.set_bit_generator(self.bit_generator)  # this also drops the spare normal
        if isinstance(self.contents, bytes):
            with self.bit_generator.lock:  # a rank's background thread may be drawing
                _memory_of(self.bit_generator)[:] = self.contents
        else:
            _numpy.set_state(self.contents)


@functools.lru_cache(maxsize=16)
def _memory_of(bit_generator: Any) -> memoryview:
    """Returns a view of an MT19937's state, at the address that NumPy publishes."""
    return at_address(bit_generator.ctypes.state_address, _MT19937_BYTES)
