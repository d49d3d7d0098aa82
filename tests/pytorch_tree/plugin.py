"""A pytest plugin that holds one of PyTorch's test files to its list of expected results."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.pytorch_tree import renames
from tests.pytorch_tree.expectations import LEFT_OUT, Expectations
from tests.torch_suite.ledger import Ledger


class TreeLedger(Ledger):
    def __init__(self, expected, has_counts, counts_path):
        super().__init__()
        self.expected, self.has_counts, self.counts_path = expected, has_counts, counts_path

    def name_of(self, nodeid):
        return nodeid.partition("::")[2]

    def pytest_collection(self):
        renames.restore()

    def pytest_collection_modifyitems(self, items):
        for item in items:
            if exception := self.expected.exception_for(self.name_of(item.nodeid)):
                kind, reason = exception
                item.add_marker(pytest.mark.xfail(strict=True, reason=reason, run=kind != LEFT_OUT))

    def pytest_collection_finish(self):
        """Each rank of an FSDP test does this, which takes seconds of imports the first time."""
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.reset()

    def pytest_deselected(self):
        self.has_counts = False

    def why_failed(self, test):
        return (self.expected.exception_for(test) or ["unexpected"])[0]

    def why_skipped(self, message):
        return "skipped"

    def listed_findings(self, test):
        return self.expected.findings_for(test)

    def listed_counts(self):
        return self.expected.counts if self.has_counts and self.expected.counts else None

    def pytest_unconfigure(self):
        self.counts_path.write_text(json.dumps(Counter(self.outcomes.values())))


def pytest_addoption(parser):
    parser.addoption("--tree-file", help="the test file's path below test/distributed")
    parser.addoption("--tree-counts", type=Path, help="where to write the number of each outcome")
    parser.addoption("--tree-is-listed", action="store_true", help="the listed counts must hold")


def pytest_configure(config):
    option = config.option
    expected = Expectations.of(option.tree_file)
    config.pluginmanager.register(TreeLedger(expected, option.tree_is_listed, option.tree_counts))
