"""Nothing that `dryrank exec` has started outlives it."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from emulator.runtime.children.descendants import is_running

# The second child has a session of its own, an empty environment, and no parent.
STUBBORN = """
    trap '' INT TERM HUP
    sleep 600 & echo $$ $! > pids
    {python} -I -c "import os, time
    if os.fork() == 0:
        os.setsid()
        print(os.getpid(), file=open('pids', 'a'), flush=True)
        open('ready', 'w').close()
        os.execve('/bin/sleep', ['sleep', '600'], {{}})"
    wait
"""
RANKS = """
    import os, threading, torch.distributed as dist
    dist.init_process_group("gloo")
    print(os.getpid(), os.getppid(), file=open("pids", "a"), flush=True)
    dist.barrier()
    open("ready", "w").close()
    while True:
        pass
"""


def interrupt(words, number):
    """Returns dryrank's status and stderr. Fails if a process in the file `pids` lives on."""
    argv = [sys.executable, "-m", "dryrank", "exec", "--", *words]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        while not Path("ready").exists():
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.05)
        processes = [psutil.Process(int(pid)) for pid in Path("pids").read_text().split()]
        processes += psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, number)
        try:
            said = run.communicate(timeout=60)[1]  # they all hold this pipe
            until = time.monotonic() + 10  # the sweeper may still be at work
            while any(map(is_running, processes)) and time.monotonic() < until:
                time.sleep(0.05)
            assert not list(filter(is_running, processes))
        finally:
            for process in filter(is_running, processes):
                process.kill()
    return run.returncode, said


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere an orphan is found by its variables")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_process_is_left_after_a_signal(script, number, status):
    name = script(STUBBORN.format(python=sys.executable), "job.sh")
    assert interrupt(["sh", name], number)[0] == status


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_rank_or_launcher_is_left_after_a_signal(script, number):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    _, said = interrupt([*launcher, script(RANKS)], number)
    assert ("this is where the ranks were" in said) == (number != signal.SIGKILL)
    assert "Traceback" not in said
