"""Asking a process for its stack."""

import contextlib
import os
import subprocess
import sys

import pytest

from emulator.hosts.process import stacks

PROGRAM = """
import os, sys, threading, time
from emulator.hosts.process.stacks import dump_stacks_to

def in_python():
    while True:
        list(map(lambda x: x, range(1000)))

def in_native_code():
    sum(range(10**12))

def asleep():
    time.sleep(100)

def begin(native_id):
    print(native_id, flush=True)
    globals()[sys.argv[2]]()

dump_stacks_to(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND))
if sys.argv[3] == "main":
    begin(os.getpid())
(thread := threading.Thread(target=lambda: begin(threading.get_native_id()))).start()
thread.join()
"""


@contextlib.contextmanager
def process_in(dump, function, thread="main"):
    """Yields the functions in one sample of the thread's stack after another."""
    words = [sys.executable, "-c", PROGRAM, dump, function, thread]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        try:
            native_id = int(process.stdout.readline())
            samples = (stacks.stack_of(process.pid, native_id, dump) for _ in range(20))
            yield (frame.function for sample in samples for frame in sample)
        finally:
            process.kill()


@pytest.mark.parametrize("thread", ["main", "other"] if sys.platform == "linux" else ["main"])
def test_faulthandler_is_not_used_on_a_thread_that_runs_python(tmp_path, monkeypatch, thread):
    """It would now and then crash the process."""
    sent, kill = [], os.kill
    monkeypatch.setattr(os, "kill", lambda pid, number: (sent.append(number), kill(pid, number)))
    monkeypatch.setitem(stacks._TIMEOUTS, stacks._BETWEEN_INSTRUCTIONS, 30)
    with process_in(tmp_path / "stack", "in_python", thread) as functions:
        assert "in_python" in functions
        assert sent[-1] != stacks.STACK_SIGNAL


@pytest.mark.parametrize("function", ["in_native_code", "asleep"])
def test_a_thread_that_runs_no_python_answers_too(tmp_path, function):
    with process_in(tmp_path / "stack", function) as functions:
        assert function in functions
