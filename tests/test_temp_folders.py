import os
import signal
import subprocess
import sys

import pytest

HOLD = """
import sys, time
from emulator.temp_folders import temporary_folder
with temporary_folder() as folder:
    print(folder, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def start(tmp_path):
    def call():
        process = subprocess.Popen(
            [sys.executable, "-c", HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": str(tmp_path)},
        )
        return process, process.stdout.readline().strip()

    return call


def test_a_folder_goes_after_sigterm_which_still_ends_the_process(start):
    process, folder = start()
    process.terminate()
    process.communicate()
    assert (process.returncode, os.path.exists(folder)) == (-signal.SIGTERM, False)


def test_the_next_start_removes_what_a_killed_run_left_and_nothing_else(start, tmp_path):
    (users := tmp_path / "dryrank-results").mkdir()
    (killed, left), (living, in_use) = start(), start()
    killed.kill()
    killed.communicate()
    assert os.path.exists(left)
    start()[0].communicate()
    assert sorted(map(str, tmp_path.iterdir())) == sorted([in_use, str(users)])
    living.communicate()
