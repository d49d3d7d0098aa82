"""A test that is marked `ranks`, as the pytest process sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

from dryrank.inputs.trials import Trial
from dryrank.pytest_plugin import reporting, seeds
from dryrank.pytest_plugin.debugging import redirect_post_mortem
from dryrank.pytest_plugin.marker import blaming_the_marker, check_body, read_marker
from dryrank.pytest_plugin.rank.body import Body
from dryrank.pytest_plugin.rank.fixture_plan import Division
from dryrank.pytest_plugin.runner import Runner
from dryrank.pytest_plugin.tmp_paths import Folder
from dryrank.pytest_plugin.verdicts import Verdict, judge
from emulator.kernel.choices import Choices
from emulator.model.job import Function, Isolation
from emulator.runtime import inherited_seeds

_IN_EACH_RANK = "<set up in each rank>"
_SEEDED = pytest.StashKey[set[str]]()


def take_over(item: pytest.Function) -> None:
    """Before the test's fixtures are set up."""
    __tracebackhide__ = True
    with blaming_the_marker(item):
        check_body(item)
        test = MarkedTest(item)
    for name in filter(test.division.is_in_ranks, item.fixturenames):
        item.funcargs[name] = _IN_EACH_RANK  # pytest sets up only what is missing here
    item.stash[_SEEDED] = set()
    if not item.config.pluginmanager.has_plugin(__name__):
        item.config.pluginmanager.register(sys.modules[__name__], __name__)
    # No hook can take the place of both a function's call and a TestCase's.
    vars(item)["runtest"] = test.run


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> Generator[None, Any, None]:
    """A wider fixture's seed does not count: it would reach only the test that comes first."""
    seeded = request.node.stash.get(_SEEDED, None)
    with contextlib.nullcontext() if seeded is None else inherited_seeds.noting_seeds(seeded):
        yield


class MarkedTest:
    def __init__(self, item: pytest.Function) -> None:
        self._item, self._runner = item, Runner.of(item.config)
        marker = self._marker = read_marker(item)
        self.division = Division(item, marker.world)
        self._hardware = marker.hardware()
        overrides = self._runner.overrides(takes_a_backend=marker.backend is not None)
        settings = dataclasses.replace(marker.settings(), **overrides)
        is_plain = not settings.faults and marker.expect is None
        if self._runner.is_real and is_plain and marker.teardown is None:
            # Real ranks would sit out their timeouts after the test has failed.
            settings = dataclasses.replace(settings, teardown=True)
        self._trial = marker.trial(Function(item.function), settings)
        self._runner.require(self._trial.job.backend, marker.gpus or 0)
        self._seeds = seeds.seeds_for(item.config, self._trial.job.seed, marker.seeds)
        self._tmp_path: Folder | None = None
        self._random_states: dict[str, Any] = {}

    def run(self) -> None:
        __tracebackhide__ = True
        self._random_states = inherited_seeds.states_of(self._item.stash[_SEEDED])
        with blaming_the_marker(self._item):
            preloads = ("dryrank.pytest_plugin.rank.pickling",)
            program = Function(self._body(), preloads=preloads, packs_module_state=True)
            job = dataclasses.replace(self._trial.job, program=program)
            trial = dataclasses.replace(self._trial, job=job)
            self._tmp_path = self._note_tmp_path()
            verdict = seeds.try_seeds(self._item, trial, self._seeds, self._attempt)
        if self._item.config.getoption("usepdb", False) and verdict.mishaps:
            redirect_post_mortem(self._item, functools.partial(self._post_mortem, verdict))
        reporting.conclude(self._item, verdict)
        if trial.expect is None and any(value is not None for value in verdict.result.values):
            message = f"{self._item.nodeid} returned a value. Did you mean to use `assert`?"
            warnings.warn(pytest.PytestWarning(message), stacklevel=1)

    def _body(self) -> Body:
        item = self._item
        is_a_method = inspect.ismethod(item.obj) and item.obj.__self__ is item.instance
        return Body(
            item.obj.__func__ if is_a_method else item.obj,
            is_a_method,
            item.instance,
            item._fixtureinfo.argnames,
            self.division.menu(),
            self._marker.world,
            item._request,
            self.division,
            random_states=self._random_states,
            shows_locals=item.config.getoption("showlocals", False),
            is_traced=item.config.getoption("trace", False) and not self._runner.is_real,
        )

    def _post_mortem(self, verdict: Verdict, debug: Callable[[Any], None]) -> None:
        """A rank's process is gone by now, so the run is repeated up to its exception."""
        mishap, job = verdict.mishaps[0], verdict.trial.job
        if job.isolation is Isolation.THREAD or self._runner.is_real:
            debug(mishap.error.__traceback__)
            return
        body = dataclasses.replace(self._body(), post_mortem_on=mishap.rank, is_traced=False)
        again = dataclasses.replace(job, program=Function(body))
        self._attempt(dataclasses.replace(verdict.trial, job=again), verdict.schedule())

    def _attempt(self, trial: Trial, choices: Choices | None) -> Verdict:
        __tracebackhide__ = True
        if self._tmp_path is not None:
            self._tmp_path.restore()
        return judge(trial, self._runner.run(trial, self._hardware, choices))

    def _note_tmp_path(self) -> Folder | None:
        """If the test may run again. A project's own fixture of that name may be a real folder."""
        option, request = self._item.config.option, self._item._request
        may_run_again = len(self._seeds) > 1 or option.dryrank_replay or vars(option).get("usepdb")
        if not (may_run_again and "tmp_path" in request._fixture_defs):
            return None
        path, factory = map(request.getfixturevalue, ("tmp_path", "tmp_path_factory"))
        is_pytests = isinstance(path, Path) and path.is_relative_to(factory.getbasetemp())
        return Folder(path, factory.mktemp("dryrank")) if is_pytests else None
