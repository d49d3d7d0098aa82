"""A session's runs: the command line's say in them, and the interpreters that they share."""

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
from dryrank.cli.terminal import echo_here
from dryrank.inputs import trials
from dryrank.pytest_plugin import progress, reporting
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

_RUNNER = pytest.StashKey["Runner"]()
_NO_SUCH_GPU = re.compile(
    "not compiled with CUDA|no attribute '_cuda_|No CUDA GPUs|no NVIDIA driver"
    "|invalid device ordinal|Cannot access accelerator device|not linked with support for cuda"
)


class Runner:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._option = config, config.option
        self.is_real = self._option.dryrank_hardware is not None
        # Lent to one run at a time, so that other tests' calls of dryrank.run are as ever.
        self._pool = pool.Pool()
        self._crew: WorkerPool | None = None
        config.add_cleanup(self._close)

    @staticmethod
    def of(config: pytest.Config) -> Runner:
        if _RUNNER not in config.stash:
            config.stash[_RUNNER] = Runner(config)
        return config.stash[_RUNNER]

    def _close(self) -> None:
        self._pool.trim(keep=0)
        if self._crew is not None:
            self._crew.close()

    def overrides(self, takes_a_backend: bool) -> dict[str, Any]:
        """To give a backend to a function that has none would set up its default group."""
        backend = self._option.dryrank_hardware if takes_a_backend else None
        given = {"seed": self._option.dryrank_seed, "gpus": self._option.dryrank_gpus}
        return {k: v for k, v in (given | {"backend": backend or None}).items() if v is not None}

    def require(self, backend: str | None, gpus: int = 0) -> None:
        """Skips the test before any worker has started, where it is plain that it cannot run."""
        if self.is_real:
            from hwmode.rank.groups import lack_here

            if lack := lack_here(
                backend, min(gpus, 1) if self._option.dryrank_share_gpus else gpus
            ):
                _skip(lack)

    def run(
        self, trial: trials.Trial, hardware: Hardware, choices: Choices | None = None
    ) -> Result:
        """Emulated, unless the command line asks for hardware."""
        __tracebackhide__ = True
        hardware = dataclasses.replace(hardware, share_gpus=self._option.dryrank_share_gpus)
        with self.hosting(self.is_real), rank_events.diverting_logs():
            echo = echo_here() if self._is_live else None
            result = run_trial(trial, hardware if self.is_real else None, echo, choices)
        return _skip_if_it_lacked_a_gpu(result) if self.is_real else result

    def call(self, item: pytest.Item, *args: Any, **options: Any) -> Result:
        """`dryrank.run`, for a test that judges the result itself."""
        __tracebackhide__ = True
        given = inspect.signature(api.run).bind(*args, **options).arguments
        given |= self.overrides(not callable(given["target"]) or bool(given.get("backend")))
        given.setdefault("hardware", self.is_real)
        given.setdefault("share_gpus", self._option.dryrank_share_gpus)
        with self.hosting(given["hardware"]):
            result = api.run(**given)
        reporting.show_output(item, result)
        reporting.warn_of_ended_children(result)
        for name in STREAMS if self._is_live else ():
            getattr(sys, name).write("".join(rank[name] for rank in result.ranks))
        reporting.remark(item, str(result))
        return _skip_if_it_lacked_a_gpu(result) if given["hardware"] else result

    @property
    def _is_live(self) -> bool:
        return self._config.getoption("capture", "no") not in ("fd", "sys")

    @contextlib.contextmanager
    def hosting(self, is_real: bool) -> Iterator[None]:
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(pool.lending(self._pool))
                stack.enter_context(progress.on_the_terminal(self._config))
                if is_real:
                    stack.enter_context(self._lend_the_crew())
                yield
        except MachineError as error:
            _skip(str(error))

    def _lend_the_crew(self) -> contextlib.AbstractContextManager[None]:
        from hwmode.launch import worker_pool

        if torchrun_rank() is not None:
            reason = "dryrank starts the real ranks itself: run pytest without torchrun"
            pytest.exit(reason, pytest.ExitCode.USAGE_ERROR)
        self._crew = self._crew or worker_pool.WorkerPool(0)
        return worker_pool.use_worker_pool(self._crew)


def _skip(reason: str) -> NoReturn:
    raise pytest.skip.Exception(reason, _use_item_location=True) from None


def _skip_if_it_lacked_a_gpu(result: Result) -> Result:
    """Only a run shows that a program on Gloo or UCC puts its tensors on GPUs."""
    from hwmode.rank.groups import lack_here

    errors = (rank.error.message for rank in result.ranks if rank.error)
    if any(map(_NO_SUCH_GPU.search, errors)) and (lack := lack_here(None, len(result.ranks))):
        _skip(lack)
    return result
