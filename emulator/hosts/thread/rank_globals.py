"""Global state that each rank has to itself when ranks are threads: swapped at each hand-over."""

from __future__ import annotations

import random
import sys
import warnings
from typing import Any

import numpy as np
import torch

from emulator.hosts.thread import torch_state, tracing
from emulator.model.job import Job
from emulator.runtime.memory import at_address
from emulator.runtime.random_state import seed_global_generators

_MOST_SEEDED = 64
_IN_FULL = 3  # among the generators
_TWISTER_BYTES = 624 * 4 + 4
_python: Any = random._inst
_numpy: Any = np.random
_warnings: Any = warnings
_torch = torch_state.state_of(torch.default_generator)


# Plain tuples, which are quickest to make and to take apart.
# Python's twister and spare normal; NumPy's twister, and its whole state if that is more; torch's.
Generators = tuple[bytes, float | None, bytes, Any, Any]
# The generators, the default dtype, things of `sys` and `warnings`, and what torch is tracing.
Snapshot = tuple[Generators, torch.dtype, tuple[Any, ...], tuple[Any, Any], tracing.Tracing | None]


class Globals:
    """The generators are copied as memory.

    Their own getstate and setstate would take longer than all the rest of a hand-over.
    """

    def __init__(self) -> None:
        self._python = at_address(id(_python) + object.__basicsize__, _TWISTER_BYTES)
        self._generator: Any = _numpy.get_bit_generator()
        self._is_twister = type(self._generator) is np.random.MT19937
        length = _TWISTER_BYTES if self._is_twister else 0
        self._numpy = at_address(self._generator.ctypes.state_address, length)
        # As they were last saved or restored.
        self._plain_twister: bytes | None = None  # NumPy's, if that was all of its state
        self._dtype = torch.get_default_dtype()
        self._hooks: tuple[Any, Any] = None, None

    def save(self) -> Snapshot:
        numpy, in_full = self._numpy.tobytes(), None
        if _numpy.get_bit_generator() is not self._generator or not self._is_twister:
            in_full = _numpy.get_bit_generator(), np.random.get_state(legacy=False)
        elif numpy != self._plain_twister:
            in_full = self._with_spare_normal(numpy)
        self._plain_twister = numpy if in_full is None else None
        self._dtype = torch.get_default_dtype()
        self._hooks = _warnings.showwarning, _warnings._showwarnmsg_impl  # catch_warnings sets them
        return (
            (self._python.tobytes(), _python.gauss_next, numpy, in_full, _torch.tobytes()),
            self._dtype,
            (sys.stdout, sys.stderr, sys.argv, sys.path, sys.modules["__main__"], warnings.filters),
            self._hooks,
            tracing.suspend(),
        )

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
        generators, dtype, system, hooks, traced = snapshot
        self._python[:], _python.gauss_next, numpy, in_full, _torch[:] = generators
        self._numpy[:] = numpy
        if in_full is not None:
            _numpy.set_bit_generator(in_full[0])
            np.random.set_state(in_full[1])
        elif self._plain_twister is None:
            _numpy.set_bit_generator(self._generator)
        self._plain_twister = numpy if in_full is None else None
        if dtype is not self._dtype:
            torch.set_default_dtype(dtype)
        sys.stdout, sys.stderr, sys.argv, sys.path, sys.modules["__main__"], _warnings.filters = (
            system
        )
        if hooks != self._hooks:
            _warnings.showwarning, _warnings._showwarnmsg_impl = hooks
            _warnings._filters_mutated()  # or one rank's warning would count as the next one's
        if traced is not None:
            traced.resume()

    def start(self, callers: Snapshot, job: Job, index: int) -> None:
        """The caller's globals, with the generators seeded for this rank."""
        key = job.seed, job.attempt * job.world + index
        if (seeded := _seeded.get(key)) and callers[0][_IN_FULL] is None:
            self.restore((seeded, *callers[1:]))
            return
        self.restore(callers)
        seed_global_generators(job, index)
        self.restore(snapshot := self.save())
        if len(_seeded) < _MOST_SEEDED and snapshot[0][_IN_FULL] is None:
            _seeded[key] = snapshot[0]


# Seeding takes as long as several collectives, and a test suite uses the same seed throughout.
_seeded: dict[tuple[int, int], Generators] = {}
