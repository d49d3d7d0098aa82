import textwrap

import pytest

from tests.sessions import run_pytest

HEADER = """\
import logging, os, time, unittest, warnings
import pytest, torch, torch.distributed as dist
pytestmark = pytest.mark.ranks({world}, backend="gloo", isolation={isolation!r})
"""


@pytest.fixture
def session(script, capfd, tmp_path):
    """Runs pytest on a module whose tests have ranks on Gloo. Its text starts at line 4."""

    def run(source, *args, world=3, isolation="thread"):
        header = HEADER.format(world=world, isolation=isolation)
        name = script(header + textwrap.dedent(source).lstrip("\n"), "test_inner.py")
        return run_pytest(name, f"--basetemp={tmp_path / 'temp'}", *args, capture=capfd)

    return run
