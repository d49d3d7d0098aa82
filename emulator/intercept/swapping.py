"""Global state that each rank has to itself when ranks are threads: swapped at each hand-over."""

from __future__ import annotations

import random
import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from emulator.intercept import tracing
from emulator.intercept.entropy import seed_global_generators
from emulator.intercept.memory import at_address
from emulator.job import Job

_MOST_SEEDED = 64
_TWISTER_BYTES = 624 * 4 + 4
_python: Any = random._inst
_numpy: Any = np.random
_warnings: Any = warnings
_torch = torch.default_generator


class Snapshot(NamedTuple):
    python: bytes
    python_spare: float | None
    numpy: bytes
    numpy_in_full: Any  # only where the twister's state is not all of it
    torch: torch.Tensor
    dtype: torch.dtype
    system: tuple[Any, ...]
    warning_filters: Any
    warning_hooks: tuple[Any, Any]  # which `catch_warnings` replaces to record them
    tracing: tracing.Tracing | None


class Globals:
    """Python's and NumPy's generators are copied as memory.

    Their own getstate and setstate would take longer than all the rest of a hand-over.
    """

    def __init__(self) -> None:
        self._python = at_address(id(_python) + object.__basicsize__, _TWISTER_BYTES)
        self._generator: Any = _numpy.get_bit_generator()
        self._is_twister = type(self._generator) is np.random.MT19937
        length = _TWISTER_BYTES if self._is_twister else 0
        self._numpy = at_address(self._generator.ctypes.state_address, length)
        self._current: Snapshot | None = None

    def save(self) -> Snapshot:
        numpy, before = self._numpy.tobytes(), self._current
        in_full = None
        if not self._is_twister or _numpy.get_bit_generator() is not self._generator:
            in_full = _numpy.get_bit_generator(), np.random.get_state(legacy=False)
        elif before is None or before.numpy != numpy or before.numpy_in_full is not None:
            in_full = self._with_spare_normal(numpy)
        self._current = Snapshot(
            self._python.tobytes(),
            _python.gauss_next,
            numpy,
            in_full,
            _torch.get_state(),
            torch.get_default_dtype(),
            (sys.stdout, sys.stderr, sys.argv, sys.path, sys.modules["__main__"]),
            warnings.filters,
            (_warnings.showwarning, _warnings._showwarnmsg_impl),
            tracing.suspend(),
        )
        return self._current

    def _with_spare_normal(self, twister: bytes) -> Any:
        """NumPy draws normals in pairs. One that leaves the twister as it was is the spare."""
        normal = np.random.standard_normal()
        if self._numpy == twister:
            state: Any = np.random.get_state(legacy=False)
            return self._generator, state | {"has_gauss": 1, "gauss": normal}
        _numpy.set_bit_generator(self._generator)  # which drops the new spare
        return None

    def restore(self, snapshot: Snapshot) -> None:
        """Must follow `save`, which leaves NumPy's generator in no state to use."""
        left, self._current = self._current, snapshot
        assert left is not None
        self._python[:], _python.gauss_next, self._numpy[:], in_full = snapshot[:4]
        if in_full is not None:
            _numpy.set_bit_generator(in_full[0])
            np.random.set_state(in_full[1])
        elif left.numpy_in_full is not None:
            _numpy.set_bit_generator(self._generator)
        _torch.set_state(snapshot.torch)
        if snapshot.dtype is not left.dtype:
            torch.set_default_dtype(snapshot.dtype)
        sys.stdout, sys.stderr, sys.argv, sys.path, sys.modules["__main__"] = snapshot.system
        warnings.filters = snapshot.warning_filters
        if snapshot.warning_hooks != left.warning_hooks:
            _warnings.showwarning, _warnings._showwarnmsg_impl = snapshot.warning_hooks
            _warnings._filters_mutated()  # or one rank's warning would count as the next one's
        if snapshot.tracing is not None:
            snapshot.tracing.resume()

    def start(self, callers: Snapshot, job: Job, index: int) -> None:
        """The caller's globals, with the generators seeded for this rank."""
        key = job.seed, job.attempt * job.world + index
        if (seeded := _seeded.get(key)) and callers.numpy_in_full is None:
            python, _, numpy, _, generator, *_ = seeded
            self.restore(Snapshot(python, None, numpy, None, generator, *callers[5:]))
            return
        self.restore(callers)
        seed_global_generators(job, index)
        self.restore(seeded := self.save())
        if len(_seeded) < _MOST_SEEDED and seeded.numpy_in_full is None:
            _seeded[key] = seeded._replace(
                system=(), warning_filters=None, warning_hooks=(None, None)
            )


# Seeding takes as long as several collectives, and a test suite uses the same seed throughout.
_seeded: dict[tuple[int, int], Snapshot] = {}
