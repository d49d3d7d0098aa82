"""`pytest --dryrank`: emulating the ranks that tests start by themselves."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from dryrank.inputs import options
from dryrank.inputs.trials import Trial
from dryrank.pytest_plugin import progress
from dryrank.pytest_plugin.failure_notes import add_note
from dryrank.pytest_plugin.name_clash import exit_on_name_clash
from dryrank.result import Result, trace_of
from dryrank.running.results import result_of_generations
from emulator.diagnosis.findings import CODES
from emulator.errors import FindingWarning, InputError
from emulator.hosts.process.preload.modules import find_preloads, import_quietly
from emulator.launch.in_process_parent import InProcessParent
from emulator.launch.restarts import Execution
from emulator.model.job import (
    DEFAULT_SPAWNED,
    Function,
    Isolation,
    Job,
    JobOptions,
    Script,
    Spawning,
)

HookWrapper = Generator[None, Any, None]

_POOL_NOTE = (
    "note: The workers of a Pool or an executor are real processes. They are not emulated, and "
    "have no virtual GPUs."
)


def _echo(stream: str, text: str) -> None:
    getattr(sys, stream).write(text)


def _fail_on_deadlock(is_overdue: bool) -> NoReturn:
    __tracebackhide__ = True
    if is_overdue:
        pytest.fail(
            "the run reached its wall limit, which --dryrank-wall-limit sets", pytrace=False
        )
    pytest.fail("the test would wait for ever: nothing is left that could wake it", pytrace=False)


class SpawningPlugin:
    def __init__(self, seed: int | None, gpus: int | None, wall_limit: float | None) -> None:
        try:
            options.check_gpus(gpus or 0)
        except InputError as error:
            raise pytest.UsageError(f"--dryrank-gpus: {error}") from None
        job = Job(
            Function(print),  # never called: the program is pytest
            DEFAULT_SPAWNED,
            Isolation.PROCESS,
            gpus=options.default_gpus(DEFAULT_SPAWNED) if gpus is None else gpus,
            seed=seed or 0,
            spawning=Spawning(adds_gpus=gpus is None),
            options=JobOptions() if wall_limit is None else JobOptions(wall_limit=wall_limit),
        )
        self._trial = Trial(job, "", frozenset())
        self._parent = InProcessParent(job, _echo, _fail_on_deadlock)
        # Ranks and their findings may outlive a test. A set of ranks is known by its first output.
        self._reported: set[tuple[object, str]] = set()
        self._is_interrupted = False
        self._parent.open()

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._is_interrupted = excinfo.type is KeyboardInterrupt  # and not `pytest.exit`

    def close(self) -> None:
        self._parent.close()
        if self._is_interrupted:  # or multiprocessing would wait at the exit for one that is stuck
            self._parent.real_children.end()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Imports the tests' torch modules once, which saves seconds in each forked rank."""
        exit_on_name_clash()  # collecting has added the tests' folders to the path
        with self._parent.suspended():
            for file in dict.fromkeys(str(item.path) for item in session.items):
                for module in find_preloads(Script(file)).torch if file.endswith(".py") else ():
                    import_quietly(module)
        self._parent.take_executions(has_failed=False)  # discards runs that were started on import

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> HookWrapper:
        with progress.progress_on_terminal(item.config), self._parent.active():
            yield

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> HookWrapper:
        report = (yield).get_result()
        if report.when == "setup" and report.passed:
            return
        if report.when == "teardown":
            with self._parent.active():
                self._parent.let_ranks_finish()
        executions = self._parent.take_executions(report.failed)
        results = list(filter(None, map(self._unreported_part, executions)))
        if report.when == "teardown":
            for notice in self._parent.end_if_unused():
                with warnings.catch_warnings():  # an error in this hook would end the session
                    warnings.simplefilter("always")
                    warnings.warn(pytest.PytestWarning(notice), stacklevel=1)
        if report.failed and self._parent.has_used_a_pool:
            add_note(item, _POOL_NOTE)
        for result in results:
            is_undecided = result.outcome == "undecided"
            if report.passed and (is_undecided or not trace_of(result).parent_saw_failure):
                _report_unnoticed_failure(item, report, result)
            elif report.failed:
                add_note(item, str(result))

    def _unreported_part(self, execution: Execution) -> Result | None:
        """A test is not judged by what an earlier test was told about the same ranks."""
        result = result_of_generations(self._trial, execution)
        ranks = next(iter(execution.outputs), object())
        new = [it for it in result.findings if (ranks, it.text) not in self._reported]
        self._reported.update((ranks, finding.text) for finding in new)
        if not new:
            return None
        outcome = next((it.kind for it in new if it.kind != "warning"), "ok")
        return dataclasses.replace(result, findings=new, outcome=outcome)

    def pytest_runtest_logstart(self) -> None:
        self._parent.begin_test()
        if not self._parent.has_a_run:
            self._reported.clear()


def _report_unnoticed_failure(item: pytest.Item, report: pytest.TestReport, result: Result) -> None:
    """Fails or warns a test that passed although its ranks hung or failed."""
    if result.outcome in ("hang", "undecided"):
        report.outcome, report.longrepr = "failed", str(result)
        return
    file, line, _ = item.reportinfo()
    try:
        for finding in result.findings:
            if finding.kind == CODES[finding.code].value:  # otherwise a rank caught the error
                text = finding.text.removeprefix("warning: ")
                warnings.warn_explicit(text, FindingWarning, str(file), (line or 0) + 1)
    except FindingWarning:  # a filter has made it an error
        report.outcome, report.longrepr = "failed", str(result)
