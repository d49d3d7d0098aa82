"""A test that is marked `ranks`, as the pytest process sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
import warnings
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
from _pytest import debugging

from dryrank.inputs.trials import Trial
from dryrank.pytest_plugin import reporting, seeds
from dryrank.pytest_plugin.marker import check_test_function, read_marker, reporting_marker_errors
from dryrank.pytest_plugin.rank.body import RankTest
from dryrank.pytest_plugin.rank.fixture_plan import FixtureSplit
from dryrank.pytest_plugin.runner import SessionRunner
from dryrank.pytest_plugin.tmp_paths import FolderSnapshot
from dryrank.pytest_plugin.verdicts import PytestVerdict, judge
from emulator.kernel.choices import Choices
from emulator.model.job import Function, Isolation
from emulator.runtime.seeding import inherited_seeds

_IN_EACH_RANK = "<set up in each rank>"
_SEEDED = pytest.StashKey[set[str]]()
# Is called in place of pytest's `post_mortem` function, and takes that function as its argument.
_POST_MORTEM = pytest.StashKey[Callable[[Callable[[Any], None]], None]]()


def prepare_marked_test(item: pytest.Function) -> None:
    """Call it before the test's fixtures are set up."""
    __tracebackhide__ = True
    with reporting_marker_errors(item):
        check_test_function(item)
        test = MarkedTest(item)
    for name in filter(test.split.is_in_ranks, item.fixturenames):
        item.funcargs[name] = _IN_EACH_RANK  # pytest skips the fixtures that have a value
    item.stash[_SEEDED] = set()
    if not item.config.pluginmanager.has_plugin(__name__):
        item.config.pluginmanager.register(sys.modules[__name__], __name__)
    # No hook can replace the call of both a test function and a TestCase.
    vars(item)["runtest"] = test.run


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> Generator[None, Any, None]:
    """Notes seeds set by function-scoped fixtures. A wider one would seed only the first test."""
    seeded = request.node.stash.get(_SEEDED, None)
    with contextlib.nullcontext() if seeded is None else inherited_seeds.recording_seeded(seeded):
        yield


@pytest.hookimpl(hookwrapper=True)
def pytest_exception_interact(node: pytest.Item) -> Generator[None, Any, None]:
    """Serves --pdb. `breakpoint()` and --trace need no help from the plugin."""
    if _POST_MORTEM not in node.stash:
        yield
        return
    replacement, original = node.stash[_POST_MORTEM], debugging.post_mortem
    del node.stash[_POST_MORTEM]
    with mock.patch.object(debugging, "post_mortem", side_effect=lambda _: replacement(original)):
        yield


class MarkedTest:
    def __init__(self, item: pytest.Function) -> None:
        self._item, self._runner = item, SessionRunner.of(item.config)
        marker = self._marker = read_marker(item)
        self.split = FixtureSplit(item, marker.world)
        self._hardware = marker.hardware()
        overrides = self._runner.overrides(has_backend=marker.backend is not None)
        settings = dataclasses.replace(marker.settings(), **overrides)
        expects_success = not settings.faults and marker.expect is None
        if self._runner.is_real and expects_success and marker.teardown is None:
            # Real ranks would sit out their timeouts after the test has failed.
            settings = dataclasses.replace(settings, teardown=True)
        self._trial = marker.trial(Function(item.function), settings)
        self._runner.skip_unless_available(self._trial.job.backend, marker.gpus or 0)
        self._seeds = seeds.seeds_for(item.config, self._trial.job.seed, marker.seeds)
        self._tmp_path: FolderSnapshot | None = None
        self._random_states: dict[str, Any] = {}

    def run(self) -> None:
        __tracebackhide__ = True
        self._random_states = inherited_seeds.states_of(self._item.stash[_SEEDED])
        with reporting_marker_errors(self._item):
            preloads = ("dryrank.pytest_plugin.rank.body",)
            program = Function(self._rank_test(), preloads=preloads, packs_module_state=True)
            trial = self._trial.with_job(program=program)
            self._tmp_path = self._snapshot_tmp_path()
            verdict = seeds.try_seeds(self._item, trial, self._seeds, self._run_once)
        if self._item.config.getoption("usepdb", False) and verdict.exceptions:
            self._item.stash[_POST_MORTEM] = lambda debug: self._post_mortem(verdict, debug)
        reporting.report_verdict(self._item, verdict)
        if trial.expect is None and any(value is not None for value in verdict.result.values):
            message = f"{self._item.nodeid} returned a value. Did you mean to use `assert`?"
            warnings.warn(pytest.PytestWarning(message), stacklevel=1)

    def _rank_test(self) -> RankTest:
        item = self._item
        is_method = inspect.ismethod(item.obj) and item.obj.__self__ is item.instance
        return RankTest(
            item.obj.__func__ if is_method else item.obj,
            is_method,
            item.instance,
            item._fixtureinfo.argnames,
            self.split.plan(),
            self._marker.world,
            item._request,
            self.split,
            random_states=self._random_states,
            shows_locals=item.config.getoption("showlocals", False),
            is_traced=item.config.getoption("trace", False) and not self._runner.is_real,
        )

    def _post_mortem(self, verdict: PytestVerdict, debug: Callable[[Any], None]) -> None:
        """A rank's process is gone by now, so the run is repeated up to its exception."""
        first = verdict.exceptions[0]
        if verdict.trial.job.isolation is Isolation.THREAD or self._runner.is_real:
            debug(first.error.__traceback__)
            return
        test = dataclasses.replace(self._rank_test(), post_mortem_rank=first.rank, is_traced=False)
        self._run_once(verdict.trial.with_job(program=Function(test)), verdict.make_scheduler())

    def _run_once(self, trial: Trial, choices: Choices | None) -> PytestVerdict:
        __tracebackhide__ = True
        if self._tmp_path is not None:
            self._tmp_path.restore()
        return judge(trial, self._runner.run(trial, self._hardware, choices))

    def _snapshot_tmp_path(self) -> FolderSnapshot | None:
        """Only pytest's own `tmp_path` is restored: a project's override may be a real folder."""
        option, request = self._item.config.option, self._item._request
        may_run_again = len(self._seeds) > 1 or option.dryrank_replay or vars(option).get("usepdb")
        if not (may_run_again and "tmp_path" in request._fixture_defs):
            return None
        path, factory = map(request.getfixturevalue, ("tmp_path", "tmp_path_factory"))
        is_builtin = isinstance(path, Path) and path.is_relative_to(factory.getbasetemp())
        return FolderSnapshot(path, factory.mktemp("dryrank")) if is_builtin else None
