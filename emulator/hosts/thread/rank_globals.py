"""Process-wide state that each rank on a thread has to itself, swapped whenever ranks switch."""

from __future__ import annotations

import copy
import sys
import warnings
from typing import Any

import numpy as np
import torch

from emulator.hosts.thread import fx_tracing
from emulator.hosts.thread.random_generators import NumpyState, PythonStream
from emulator.model.job import Job

_warnings: Any = warnings


class RankGlobals:
    """The globals of one rank, or of the run's caller, while another rank is running."""

    def __init__(self) -> None:
        """Only the caller's globals are built this way, and `save` fills in the rest."""
        self.python_stream = PythonStream()

    def save(self) -> None:
        """Disturbs NumPy's generator, so `restore` or `start_rank` must follow."""
        self.python_stream.save()
        self._numpy_state = NumpyState.take()
        self._torch_state = torch.default_generator.get_state()
        self._dtype = torch.get_default_dtype()
        self._sys = sys.stdout, sys.stderr, sys.argv, sys.path, sys.modules["__main__"]
        self._filters = warnings.filters
        # `warnings.catch_warnings` replaces these two.
        self._warning_hooks = _warnings.showwarning, _warnings._showwarnmsg_impl
        self._tracing = fx_tracing.suspend()

    def restore(self) -> None:
        self.python_stream.restore()
        self._numpy_state.restore()
        torch.default_generator.set_state(self._torch_state)
        if self._dtype is not torch.get_default_dtype():
            torch.set_default_dtype(self._dtype)
        sys.stdout, sys.stderr, sys.argv, sys.path, sys.modules["__main__"] = self._sys
        _warnings.filters = self._filters
        if self._warning_hooks != (_warnings.showwarning, _warnings._showwarnmsg_impl):
            _warnings.showwarning, _warnings._showwarnmsg_impl = self._warning_hooks
            _warnings._filters_mutated()  # or one rank's warning would suppress the next rank's
        if self._tracing is not None:
            self._tracing.resume()

    def start_rank(self, job: Job, index: int) -> RankGlobals:
        """Installs and returns a copy of these globals, with generators seeded for one rank."""
        own = copy.copy(self)
        own.python_stream = PythonStream(job.seed_for("python", index))
        own.restore()
        np.random.seed(job.seed_for("numpy", index))
        torch.default_generator.manual_seed(job.seed_for("torch", index))
        return own
