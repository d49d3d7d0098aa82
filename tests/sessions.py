"""Running pytest within a test. pytester would unload the parts of torch that this imports."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest

HOSTS = ("thread", "process")
each_host = pytest.mark.parametrize(
    "host", [pytest.param(host, marks=pytest.mark.ranks(isolation=host)) for host in HOSTS]
)

# The first two would act on the whole process, and the last collects garbage for a second.
_LEFT_OUT = ("cacheprovider", "faulthandler", "unraisableexception")


@dataclass(eq=False)
class Session:
    """Each test's report is that of its call, unless another phase did not pass."""

    reports: dict = field(default_factory=dict)
    warnings: list = field(default_factory=list)
    status: int | None = None
    out: str = ""

    def pytest_runtest_logreport(self, report):
        name = report.nodeid.rpartition("::")[2]
        if (
            name not in self.reports
            or (self.reports[name].passed and report.when == "call")
            or not report.passed
        ):
            self.reports[name] = report

    def pytest_warning_recorded(self, warning_message):
        self.warnings.append(warning_message)

    @property
    def outcomes(self):
        return {
            name: "xfailed" if hasattr(report, "wasxfail") else report.outcome
            for name, report in self.reports.items()
        }

    def text(self, name):
        return self.reports[name].longreprtext


def run_pytest(*args, capture=None):
    session, before = Session(), set(sys.modules)
    options = [f"-pno:{name}" for name in _LEFT_OUT] + ["-pdryrank.pytest_plugin"]
    with mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"):
        session.status = pytest.main([*options, "--import-mode=importlib", *args], [session])
    for name in sys.modules.keys() - before:
        file = Path(vars(sys.modules[name]).get("__file__") or "/")
        if file.parent == Path.cwd():
            del sys.modules[name]
    if capture is not None:
        session.out = "".join(capture.readouterr())
    return session
