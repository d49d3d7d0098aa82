"""Learning how a program has ended, in a process that dryrank did not start."""

import subprocess
import sys

import pytest

WATCH = """
import sys
from emulator.hosts.hooked.ending import Ending
from emulator.runtime.patches import Patches
Ending(Patches(), lambda error: print(repr(error)))
"""


@pytest.mark.parametrize(
    ("program", "seen", "status"),
    [
        ("pass", "None", 0),
        ("try: sys.exit(2)\nexcept SystemExit as caught: caught.code", "None", 0),
        ("sys.exit(3)", "SystemExit(3)", 3),
        ("raise SystemExit('why')", "SystemExit('why')", 1),
        ("{}['key']", "KeyError('key')", 1),
    ],
)
def test_the_end_is_seen_and_the_status_stays(program, seen, status):
    done = subprocess.run([sys.executable, "-c", WATCH + program], capture_output=True, text=True)
    assert (done.stdout.strip(), done.returncode) == (seen, status)
