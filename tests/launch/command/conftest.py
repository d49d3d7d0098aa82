import json
import os
import sys
from pathlib import Path

import pytest

from dryrank.cli.main import main


@pytest.fixture
def execute(script, capfd, monkeypatch):
    """Runs lines of shell under `dryrank exec`. Gives its status, its result and its stderr."""
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)

    def call(shell, *options):
        result = Path("result.json")
        result.unlink(missing_ok=True)
        limits = ["--wall-limit", "120", "--json", str(result)]
        status = main(["exec", *limits, *options, "--", "sh", script(shell, "job.sh")])
        said = capfd.readouterr().err
        return status, json.loads(result.read_text()) if result.exists() else None, said

    return call
