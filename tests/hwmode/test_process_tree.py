import subprocess
import sys
from pathlib import Path

from hwmode.launch import process_tree

KEEPS_A_FOLDER = (
    "from hwmode.launch.process_tree import *; print(make_process_folder(), flush=True); input()"
)


def test_a_process_that_has_to_be_killed_leaves_no_folder():
    command = [sys.executable, "-c", KEEPS_A_FOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        folder = Path(process.stdout.readline().decode().strip())
        assert folder.is_dir()
        process_tree.kill_descendants(process.pid, including_root=True)
    assert not folder.exists()
