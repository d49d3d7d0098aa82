"""A pytest plugin that holds a run of torch's suite to `expected.yaml`."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
from ruamel.yaml import YAML

from emulator.errors import FindingWarning

EXPECTED = YAML(typ="safe", pure=True).load(Path(__file__).with_name("expected.yaml"))


def why_skipped(message):
    """torch's message, if it is of no known kind."""
    kinds = EXPECTED["reasons to skip"].items()
    return next((kind for kind, pattern in kinds if re.search(pattern, message, re.I)), message)


def name_of(nodeid):
    return nodeid.rpartition("::")[2]


class Ledger:
    def __init__(self):
        self.expected = {}
        self.outcomes = {}
        self.findings = defaultdict(set)
        self.differences = []

    def pytest_collection_modifyitems(self, items):
        run = os.environ["BACKEND"] + ("" if torch.cuda.is_available() else " without GPUs")
        self.expected = EXPECTED["runs"].get(run, {})
        for item in items:
            if item.name in self.expected.get("failing", ()):
                item.add_marker(pytest.mark.xfail(strict=True, **EXPECTED["failing"][item.name]))

    def pytest_runtest_logreport(self, report):
        if hasattr(report, "wasxfail") or report.failed:
            self.outcomes[name_of(report.nodeid)] = "failed"
        elif report.skipped:
            self.outcomes[name_of(report.nodeid)] = why_skipped(report.longrepr[2])
        elif report.when == "call":
            self.outcomes[name_of(report.nodeid)] = "passed"

    def pytest_warning_recorded(self, warning_message, nodeid):
        if issubclass(warning_message.category, FindingWarning):
            headline = str(warning_message.message).partition("\n")[0]
            self.findings[name_of(nodeid)].add(re.search(r"\[([a-z-]+)\]$", headline)[1])

    def pytest_sessionfinish(self, session):
        if session.config.getoption("dryrank"):
            self.differences = [*self.other_findings(), *self.other_counts()]
        if self.differences and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def other_findings(self):
        for name in (name for name, outcome in self.outcomes.items() if outcome == "passed"):
            listed = (EXPECTED["findings"] | self.expected.get("findings", {})).get(name, [])
            found = sorted(self.findings[name])
            if found != listed:
                yield f"{name} has the findings {found}, where {listed} are listed"

    def other_counts(self):
        """They hold for the whole suite, at one size, in one version of torch."""
        is_alike = os.environ["WORLD_SIZE"] == str(EXPECTED["world size"])
        is_alike &= torch.__version__.startswith(EXPECTED["torch"])
        if is_alike and len(self.outcomes) == EXPECTED["tests"]:
            counts, listed = Counter(self.outcomes.values()), self.expected.get("counts", {})
            for outcome in sorted({*counts, *listed}):
                if counts[outcome] != listed.get(outcome, 0):
                    yield f"{outcome}: {counts[outcome]}, where {listed.get(outcome, 0)} are listed"

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section("torch's suite")
        for outcome, count in Counter(self.outcomes.values()).most_common():
            terminalreporter.line(f"{count:4}  {outcome}")
        for difference in self.differences:
            terminalreporter.line(difference, red=True)


def pytest_configure(config):
    config.pluginmanager.register(Ledger())
