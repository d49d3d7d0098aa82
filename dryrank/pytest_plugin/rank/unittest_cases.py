"""Running a unittest.TestCase inside a rank, with its setUp, tearDown and cleanups."""

from __future__ import annotations

import unittest
from typing import Any

import pytest

from dryrank.pytest_plugin.rank.rank_events import ExceptionReporter
from emulator.comm.host import RankEnded


class _ReportingResult(unittest.TestResult):
    """Keeps the exceptions themselves, where TestResult keeps only their text."""

    def __init__(self, reporter: ExceptionReporter) -> None:
        super().__init__()
        self.raised: list[BaseException] = []
        self._reporter = reporter

    def _add(self, error: BaseException) -> None:
        self._reporter.report(error)  # at once, since tearDown may never return
        self.raised.append(error)

    def addError(self, test: object, err: Any) -> None:
        self._add(err[1])

    addFailure = addError

    def addSubTest(self, test: object, subtest: object, err: Any) -> None:
        if err is not None:
            self._add(err[1])

    def addSkip(self, test: object, reason: str) -> None:
        self._add(pytest.skip.Exception(reason, _use_item_location=True))

    def addExpectedFailure(self, test: object, err: object) -> None:
        self._add(pytest.xfail.Exception("expected failure"))


def run_test_case(case: unittest.TestCase, reporter: ExceptionReporter) -> None:
    __tracebackhide__ = True
    case.run(result := _ReportingResult(reporter))
    if result.raised:
        ended = (error for error in result.raised if isinstance(error, RankEnded))
        raise next(ended, result.raised[-1])
