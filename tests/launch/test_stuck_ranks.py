"""A rank that is stuck in native code ends at the wall limit, or with whatever runs it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from emulator.runtime.children.descendants import is_running
from tests.running import run

PYTEST = "-m pytest -q -p no:cacheprovider"
SPAWNING = f"{PYTEST} --dryrank --dryrank-wall-limit={{}} stuck_ranks.py"
COMMANDS = {
    "script": "-m dryrank run -n2 --hash-seeds=1 --wall-limit={} train.py",
    "spawning script": "-m dryrank run --wall-limit={} stuck_ranks.py",
    "function": "call.py",
    "marker": f"{PYTEST} stuck_ranks.py::test_marked",
    "spawning test": f"{SPAWNING}::test_spawning",
    "thread of a test": f"{SPAWNING}::test_spawning_from_a_thread",
    "test that does not join": f"{SPAWNING}::test_not_joining",
    "parent": "-m dryrank run --wall-limit={} parent.py",
    "thread of a rank": "-m dryrank run -n2 --hash-seeds=1 --wall-limit={} threaded.py",
    "import": "-m dryrank run -n1 --wall-limit={} imports.py",
}
FILES = {
    "train.py": """
        import stuck_ranks, torch.distributed as dist
        dist.init_process_group("gloo")
        stuck_ranks.get_stuck(dist.get_rank())
    """,
    "parent.py": """
        import stuck_ranks, torch.multiprocessing as mp
        if __name__ == "__main__":
            mp.spawn(print, nprocs=2)
            stuck_ranks.get_stuck(1)
    """,
    "threaded.py": """
        import stuck_ranks, threading, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            threading.Timer(1, stuck_ranks.get_stuck, [1]).start()
        else:
            time.sleep(1.5)
        dist.broadcast(torch.ones(1 << 20), 0)  # more than the pipe to a rank holds
    """,
    "call.py": "import stuck_ranks; stuck_ranks.call_run()",
    "imports.py": "import stuck_library  # for ever",
    "site-packages/stuck_library.py": """
        import ctypes, os
        os.makedirs("stuck", exist_ok=True)
        while True: ctypes.PyDLL(None).pause()
    """,
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def working_in(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(folder) and is_running(process):
                found.append(process)
    return found


def wait_until(is_done):
    until = time.monotonic() + 60
    while not is_done() and time.monotonic() < until:
        time.sleep(0.05)


@pytest.fixture
def start(script, tmp_path):
    shutil.copy(Path(__file__).with_name("stuck_ranks.py"), tmp_path)
    for name, source in FILES.items():
        script(source, name)

    def call(how, wall_limit=600, holds_gil=True):
        path = os.pathsep.join([str(tmp_path / "site-packages"), *sys.path])
        variables = {"WALL_LIMIT": str(wall_limit), "HOLDS_GIL": str(int(holds_gil))}
        with open("printed", "w") as printed:
            return subprocess.Popen(
                [sys.executable, *COMMANDS[how].format(wall_limit).split()],
                env=os.environ | variables | {"TMPDIR": str(tmp_path), "PYTHONPATH": path},
                stdout=printed,
                stderr=printed,
            )

    yield call
    for process in working_in(tmp_path):
        process.kill()


@pytest.mark.parametrize(
    ("how", "holds_gil"),
    [
        ("spawning test", True),
        slow("spawning test", False),
        slow("script", True),
        slow("spawning script", False),
        slow("test that does not join", True),
        slow("function", False),
        slow("marker", True),
        slow("import", True),
        slow("parent", False),
        slow("thread of a rank", False),
        slow("thread of a test", True),
    ],
)
def test_the_wall_limit_ends_the_run_and_names_the_line(start, tmp_path, how, holds_gil):
    assert start(how, 2, holds_gil).wait(120) != 0
    printed = Path("printed").read_text()
    assert all(words in printed for words in ("undecided: ", "[wall-limit]", "# for ever")), printed
    assert "INTERNALERROR" not in printed
    assert "would wait for ever" not in printed
    assert working_in(tmp_path) == []


@pytest.mark.parametrize(
    ("how", "number"),
    [
        ("spawning test", signal.SIGTERM),
        ("function", signal.SIGKILL),
        slow("spawning test", signal.SIGINT),
        slow("script", signal.SIGKILL),
        slow("spawning script", signal.SIGKILL),
        slow("marker", signal.SIGTERM),
        slow("thread of a test", signal.SIGINT),
        slow("thread of a test", signal.SIGKILL),
        slow("import", signal.SIGKILL),
    ],
)
def test_a_signal_leaves_no_rank_server_or_descendant(start, tmp_path, how, number):
    process = start(how)
    wait_until(Path("stuck").exists)
    assert len(working_in(tmp_path)) > 2
    process.send_signal(number)
    process.wait(60)
    wait_until(lambda: not working_in(tmp_path))
    assert working_in(tmp_path) == []


@pytest.mark.slow
def test_a_thread_that_keeps_the_gil_does_not_block_a_long_reply_to_its_rank(start):
    assert start("thread of a rank", 2).wait(120) == 3


def test_a_run_that_ends_in_order_leaves_no_sweeper():
    before = set(psutil.Process().children())
    run(lambda rank: None, isolation="process")
    assert set(psutil.Process().children()) <= before
