"""A pytest plugin that holds a run of the suite in torch's wheel to `expected.yaml`."""

import os
import re
from pathlib import Path

import pytest
import torch
from ruamel.yaml import YAML

from tests.torch_suite.ledger import Ledger

EXPECTED = YAML(typ="safe", pure=True).load(Path(__file__).with_name("expected.yaml"))


class SuiteLedger(Ledger):
    def __init__(self):
        super().__init__()
        self.expected = {}

    def name_of(self, nodeid):
        return nodeid.rpartition("::")[2]

    def pytest_collection_modifyitems(self, items):
        run = os.environ["BACKEND"] + ("" if torch.cuda.is_available() else " without GPUs")
        self.expected = EXPECTED["runs"].get(run, {})
        for item in items:
            if item.name in self.expected.get("failing", ()):
                item.add_marker(pytest.mark.xfail(strict=True, **EXPECTED["failing"][item.name]))

    def why_failed(self, test):
        return "failed"

    def why_skipped(self, message):
        """torch's message, if it is of no known kind."""
        kinds = EXPECTED["reasons to skip"].items()
        return next((kind for kind, pattern in kinds if re.search(pattern, message, re.I)), message)

    def listed_findings(self, test):
        return (EXPECTED["findings"] | self.expected.get("findings", {})).get(test, [])

    def listed_counts(self):
        """They hold for the whole suite, at one size, in one version of torch."""
        is_alike = os.environ["WORLD_SIZE"] == str(EXPECTED["world size"])
        is_alike &= torch.__version__.startswith(EXPECTED["torch"])
        is_whole = len(self.outcomes) == EXPECTED["tests"]
        return self.expected.get("counts", {}) if is_alike and is_whole else None


def pytest_configure(config):
    config.pluginmanager.register(SuiteLedger())
