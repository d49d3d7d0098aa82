"""The base of the pytest plugins that hold a run of torch's tests to a list of expected results."""

import abc
import re
from collections import Counter, defaultdict

import pytest

from emulator.errors import FindingWarning


class Ledger(abc.ABC):
    def __init__(self):
        self.outcomes = {}
        self.findings = defaultdict(set)
        self.differences = []

    @abc.abstractmethod
    def name_of(self, nodeid): ...

    @abc.abstractmethod
    def why_failed(self, test):
        """The outcome under which a failure is counted."""

    @abc.abstractmethod
    def why_skipped(self, message):
        """The outcome under which a skip is counted."""

    @abc.abstractmethod
    def listed_findings(self, test): ...

    @abc.abstractmethod
    def listed_counts(self):
        """None if the counts were made for another run than this."""

    def pytest_runtest_logreport(self, report):
        test = self.name_of(report.nodeid)
        if hasattr(report, "wasxfail") or report.failed:
            self.outcomes[test] = self.why_failed(test)
        elif isinstance(report, pytest.SubtestReport):
            return
        elif report.skipped:
            self.outcomes.setdefault(test, self.why_skipped(report.longrepr[2]))
        elif report.when == "call":
            self.outcomes.setdefault(test, "passed")

    def pytest_warning_recorded(self, warning_message, nodeid):
        if issubclass(warning_message.category, FindingWarning):
            headline = str(warning_message.message).partition("\n")[0]
            self.findings[self.name_of(nodeid)].add(re.search(r"\[([a-z-]+)\]$", headline)[1])

    def pytest_sessionfinish(self, session):
        if session.config.getoption("dryrank"):
            self.differences = [*self.other_findings(), *self.other_counts()]
        if self.differences and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def other_findings(self):
        for test in (test for test, outcome in self.outcomes.items() if outcome == "passed"):
            found, listed = sorted(self.findings[test]), self.listed_findings(test)
            if found != listed:
                yield f"{test} has the findings {found}, where {listed} are listed"

    def other_counts(self):
        counts, listed = Counter(self.outcomes.values()), self.listed_counts()
        for outcome in sorted({*counts, *listed}) if listed is not None else ():
            if counts[outcome] != listed.get(outcome, 0):
                yield f"{outcome}: {counts[outcome]}, where {listed.get(outcome, 0)} are listed"

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section("torch's suite")
        for outcome, count in Counter(self.outcomes.values()).most_common():
            terminalreporter.line(f"{count:4}  {outcome}")
        for difference in self.differences:
            terminalreporter.line(difference, red=True)
