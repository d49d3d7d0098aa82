"""A session's runs: the command line's say in them, and the interpreters that they share."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from dryrank import api, trials
from dryrank.commands.terminal import echo_here
from dryrank.execution import run_trial
from dryrank.plugin import letters, reporting
from dryrank.result import Result
from emulator.errors import MachineError
from emulator.hosts import servers
from emulator.hosts.output import STREAMS
from hwmode.settings import Hardware, torchrun_rank

if TYPE_CHECKING:
    from hwmode.crew import Crew

_RUNNER = pytest.StashKey["Runner"]()


class Runner:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._option = config, config.option
        self.is_real = self._option.dryrank_hardware is not None
        # Lent to one run at a time, so that other tests' calls of dryrank.run are as ever.
        self._pool = servers.Pool()
        self._crew: Crew | None = None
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

    def run(self, trial: trials.Trial, hardware: Hardware) -> Result:
        """Emulated, unless the command line asks for hardware."""
        __tracebackhide__ = True
        hardware = dataclasses.replace(hardware, share_gpus=self._option.dryrank_share_gpus)
        with self._hosting(self.is_real, trial.job.backend), letters.diverting_logs():
            echo = echo_here() if self._is_live else None
            return run_trial(trial, hardware if self.is_real else None, echo)

    def call(self, item: pytest.Item, *args: Any, **options: Any) -> Result:
        """`dryrank.run`, for a test that judges the result itself."""
        __tracebackhide__ = True
        given = inspect.signature(api.run).bind(*args, **options).arguments
        given |= self.overrides(not callable(given["target"]) or bool(given.get("backend")))
        given.setdefault("hardware", self.is_real)
        given.setdefault("share_gpus", self._option.dryrank_share_gpus)
        with self._hosting(given["hardware"], None):
            result = api.run(**given)
        reporting.show_output(item, result)
        for name in STREAMS if self._is_live else ():
            getattr(sys, name).write("".join(rank[name] for rank in result.ranks))
        reporting.remark(item, str(result))
        return result

    @property
    def _is_live(self) -> bool:
        return self._config.getoption("capture", "no") not in ("fd", "sys")

    @contextlib.contextmanager
    def _hosting(self, is_real: bool, backend: str | None) -> Iterator[None]:
        try:
            with servers.lending(self._pool), self._crew_for(backend) if is_real else _NOTHING:
                yield
        except MachineError as error:
            raise pytest.skip.Exception(str(error), _use_item_location=True) from None

    def _crew_for(self, backend: str | None) -> contextlib.AbstractContextManager[None]:
        from hwmode import crew
        from hwmode.rank.groups import lack_here

        if torchrun_rank() is not None:
            pytest.exit("dryrank starts the real ranks itself: run pytest without torchrun", 4)
        if lack := lack_here(backend):  # known before any worker has started
            raise MachineError(lack)
        self._crew = self._crew or crew.Crew(0)
        return crew.lending(self._crew)


_NOTHING = contextlib.nullcontext()
