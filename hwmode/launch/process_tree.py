"""Ending a process together with all that it started."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import monotonic, sleep

import psutil

from emulator.temp_folders import make_folder

_TIME_TO_DIE = 10


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A second Ctrl-C, or the launcher's SIGTERM, must not cut the cleaning up short."""
    endings = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, endings)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def make_a_folder() -> str:
    """Named so that whoever has to kill this process can remove it."""
    return make_folder(f"{os.getpid()}-")


def kill_descendants(pid: int, and_itself: bool = False) -> None:
    """They are stopped first, so that none can start another unseen."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        doomed: set[psutil.Process] = set()
        while fresh := {*[root] * and_itself, *root.children(recursive=True)} - doomed:
            doomed |= fresh
            for process in fresh:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        until = monotonic() + _TIME_TO_DIE
        while any(map(_is_alive, doomed)) and monotonic() < until:
            sleep(0.002)
        for process in doomed:
            for folder in Path(tempfile.gettempdir()).glob(f"dryrank-{process.pid}-*"):
                shutil.rmtree(folder, ignore_errors=True)


def _is_alive(process: psutil.Process) -> bool:
    try:
        # It shows as a zombie once its main thread is gone, but cannot be reaped until all are.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def reap_children() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
