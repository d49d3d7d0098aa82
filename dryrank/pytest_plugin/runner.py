"""Making a session's runs, with the --dryrank options applied and the processes shared."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from dryrank import api
from dryrank.files.streams import echo_to_current_streams
from dryrank.inputs import trials
from dryrank.pytest_plugin import progress, reporting
from dryrank.pytest_plugin.failure_notes import add_note
from dryrank.pytest_plugin.rank import rank_events
from dryrank.result import Result
from dryrank.running.execution import run_trial
from emulator.errors import MachineError
from emulator.hosts.process.servers import pool
from emulator.runtime.output import STREAMS
from hwmode.settings import Hardware, torchrun_rank

if TYPE_CHECKING:
    from emulator.kernel.choices import Choices
    from hwmode.launch.worker_pool import WorkerPool

_RUNNER = pytest.StashKey["SessionRunner"]()
_NO_SUCH_GPU = re.compile(
    "not compiled with CUDA|no attribute '_cuda_|No CUDA GPUs|no NVIDIA driver"
    "|invalid device ordinal|Cannot access accelerator device|not linked with support for cuda"
)


class SessionRunner:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._option = config, config.option
        self.is_real = self._option.dryrank_hardware is not None
        # The pools are in use only during a run, so other tests' calls of dryrank.run ignore them.
        self._server_pool = pool.Pool()
        self._worker_pool: WorkerPool | None = None
        config.add_cleanup(self._close)

    @staticmethod
    def of(config: pytest.Config) -> SessionRunner:
        if _RUNNER not in config.stash:
            config.stash[_RUNNER] = SessionRunner(config)
        return config.stash[_RUNNER]

    def _close(self) -> None:
        self._server_pool.trim(keep=0)
        if self._worker_pool is not None:
            self._worker_pool.close()

    def overrides(self, has_backend: bool) -> dict[str, Any]:
        """A function with no backend is not given one, as that would create its default group."""
        backend = self._option.dryrank_hardware if has_backend else None
        given = {"seed": self._option.dryrank_seed, "gpus": self._option.dryrank_gpus}
        return {k: v for k, v in (given | {"backend": backend or None}).items() if v is not None}

    def skip_unless_available(self, backend: str | None, gpus: int = 0) -> None:
        """Skips a test on hardware that lacks the backend or the GPUs, before starting workers."""
        if self.is_real:
            from hwmode.rank.groups import lack_here

            needed = min(gpus, 1) if self._option.dryrank_share_gpus else gpus
            if reason := lack_here(backend, needed):
                _skip(reason)

    def run(
        self, trial: trials.Trial, hardware: Hardware, choices: Choices | None = None
    ) -> Result:
        """Runs the trial emulated, unless the command line asks for hardware."""
        __tracebackhide__ = True
        hardware = dataclasses.replace(hardware, share_gpus=self._option.dryrank_share_gpus)
        with self.session_context(self.is_real), rank_events.diverting_logs():
            echo = None if reporting.is_capturing(self._config) else echo_to_current_streams()
            result = run_trial(trial, hardware if self.is_real else None, echo, choices)
        return _skip_if_gpu_missing(result) if self.is_real else result

    def run_for_fixture(self, item: pytest.Item, *args: Any, **options: Any) -> Result:
        """`dryrank.run`, for a test that judges the result itself."""
        __tracebackhide__ = True
        given = inspect.signature(api.run).bind(*args, **options).arguments
        given |= self.overrides(not callable(given["target"]) or bool(given.get("backend")))
        given.setdefault("hardware", self.is_real)
        given.setdefault("share_gpus", self._option.dryrank_share_gpus)
        with self.session_context(given["hardware"]):
            result = api.run(**given)
        reporting.show_output(item, result)
        reporting.warn_of_ended_children(result)
        if not reporting.is_capturing(self._config):
            for name in STREAMS:
                getattr(sys, name).write("".join(rank[name] for rank in result.ranks))
        add_note(item, str(result))
        return _skip_if_gpu_missing(result) if given["hardware"] else result

    @contextlib.contextmanager
    def session_context(self, is_real: bool) -> Iterator[None]:
        """Runs in this block use the session's pools. A MachineError skips the test."""
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(pool.using_pool(self._server_pool))
                stack.enter_context(progress.progress_on_terminal(self._config))
                if is_real:
                    stack.enter_context(self._use_worker_pool())
                yield
        except MachineError as error:
            _skip(str(error))

    def _use_worker_pool(self) -> contextlib.AbstractContextManager[None]:
        from hwmode.launch import worker_pool

        if torchrun_rank() is not None:
            reason = "dryrank starts the real ranks itself: run pytest without torchrun"
            pytest.exit(reason, pytest.ExitCode.USAGE_ERROR)
        self._worker_pool = self._worker_pool or worker_pool.WorkerPool(0)
        return worker_pool.use_worker_pool(self._worker_pool)


def _skip(reason: str) -> NoReturn:
    raise pytest.skip.Exception(reason, _use_item_location=True) from None


def _skip_if_gpu_missing(result: Result) -> Result:
    """Only a run shows that a program on Gloo or UCC puts its tensors on GPUs."""
    from hwmode.rank.groups import lack_here

    errors = (rank.error.message for rank in result.ranks if rank.error)
    if any(map(_NO_SUCH_GPU.search, errors)) and (reason := lack_here(None, len(result.ranks))):
        _skip(reason)
    return result
