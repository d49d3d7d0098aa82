"""`pytest --dryrank`: emulating the ranks that tests start by themselves."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from dryrank.inputs import options
from dryrank.inputs.trials import Trial
from dryrank.pytest_plugin import progress, reporting
from dryrank.pytest_plugin.name_clash import stop_at_a_name_clash
from dryrank.result import Result, trace_of
from dryrank.running.results import result_of_generations
from emulator.diagnosis.findings import CODES
from emulator.errors import FindingWarning, InputError
from emulator.hosts.process.preload.modules import find_preloads, import_quietly
from emulator.launch.caller import Caller
from emulator.model.job import DEFAULT_SPAWNED, Function, Isolation, Job, Script, Spawning

Wrapper = Generator[None, Any, None]

_REAL_WORKERS = (
    "note: The workers of a Pool or an executor are real processes. They are not emulated, and "
    "have no virtual GPUs."
)


def _echo(stream: str, text: str) -> None:
    getattr(sys, stream).write(text)


def _fail_at_an_impasse() -> NoReturn:
    __tracebackhide__ = True
    pytest.fail("the test would wait for ever: nothing is left that could wake it", pytrace=False)


class SpawningPlugin:
    def __init__(self, seed: int | None, gpus: int | None) -> None:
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
        )
        self._trial = Trial(job, "", frozenset())
        self._caller = Caller(job, _echo, _fail_at_an_impasse)
        self._told: set[tuple[str, ...]] = set()  # of ranks that serve several tests
        self._caller.open()

    def close(self) -> None:
        self._caller.close()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Imports what each rank would otherwise import for itself, in seconds."""
        stop_at_a_name_clash()  # collecting has added the tests' folders to the path
        with self._caller.away():
            for file in dict.fromkeys(str(item.path) for item in session.items):
                for module in find_preloads(Script(file)).torch if file.endswith(".py") else ():
                    import_quietly(module)
        self._caller.account(has_failed=False)  # what a module tried on import is no test's doing

    def _on_duty(self, item: pytest.Item) -> Wrapper:
        with progress.on_the_terminal(item.config), self._caller.on_duty():
            yield

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        yield from self._on_duty(item)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        yield from self._on_duty(item)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Wrapper:
        yield from self._on_duty(item)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Wrapper:
        report = (yield).get_result()
        if report.when == "setup" and report.passed:
            return
        if report.when == "teardown":
            with self._caller.on_duty():
                self._caller.let_the_ranks_finish()
        executions = self._caller.account(report.failed)
        results = [result_of_generations(self._trial, each) for each in executions]
        if report.when == "teardown":
            for notice in self._caller.end_if_unused():
                with warnings.catch_warnings():  # an error in this hook would end the session
                    warnings.simplefilter("always")
                    warnings.warn(pytest.PytestWarning(notice), stacklevel=1)
        if report.failed and self._caller.has_used_a_pool:
            reporting.remark(item, _REAL_WORKERS)
        for result in filter(self._is_news, results):
            is_undecided = result.outcome == "undecided"
            if report.passed and (is_undecided or not trace_of(result).was_heeded):
                _point_out(item, report, result)
            elif report.failed:
                reporting.remark(item, str(result))

    def _is_news(self, result: Result) -> bool:
        told = tuple(finding.text for finding in result.findings)
        is_new = bool(told) and (told not in self._told or not result.ranks)
        self._told.add(told)
        return is_new

    def pytest_runtest_logstart(self) -> None:
        self._caller.begin_a_test()
        if not self._caller.has_a_run:
            self._told.clear()


def _point_out(item: pytest.Item, report: pytest.TestReport, result: Result) -> None:
    """What went wrong in a test that passed without looking."""
    if result.outcome in ("hang", "undecided"):
        report.outcome, report.longrepr = "failed", str(result)
        return
    file, line, _ = item.reportinfo()
    try:
        for finding in result.findings:
            if finding.kind == CODES[finding.code].value:  # else a rank caught it, on purpose
                text = finding.text.removeprefix("warning: ")
                warnings.warn_explicit(text, FindingWarning, str(file), (line or 0) + 1)
    except FindingWarning:  # a filter has made it an error
        report.outcome, report.longrepr = "failed", str(result)
