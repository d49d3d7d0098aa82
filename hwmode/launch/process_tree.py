"""Killing a process together with its descendants."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import monotonic, sleep

import psutil

from emulator.temp_folders import make_folder, remove_abandoned_folders

_KILL_TIMEOUT = 10
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keeps them among this process's descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A second Ctrl-C, or the launcher's SIGTERM, must not cut the cleaning up short."""
    signals = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def make_process_folder() -> str:
    """The name holds this process's id, so that `kill_descendants` can remove the folder."""
    return make_folder(f"{os.getpid()}-")


def kill_descendants(pid: int, including_root: bool = False) -> None:
    """Stops them all first, so that none can start another process unnoticed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        stopped: set[psutil.Process] = set()
        roots = [root] if including_root else []
        while found := {*roots, *root.children(recursive=True)} - stopped:
            stopped |= found
            for process in found:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
        for process in stopped:
            with contextlib.suppress(psutil.Error):
                process.kill()
        deadline = monotonic() + _KILL_TIMEOUT
        while any(map(_is_alive, stopped)) and monotonic() < deadline:
            sleep(0.002)
        for process in stopped:
            for folder in Path(tempfile.gettempdir()).glob(f"dryrank-{process.pid}-*"):
                shutil.rmtree(folder, ignore_errors=True)
    remove_abandoned_folders(tempfile.gettempdir())  # of those that someone else killed


def terminate(pid: int) -> None:
    """A stopped process acts on SIGTERM only once it goes on, so one that will die of it must."""
    os.kill(pid, signal.SIGTERM)
    if not _survives_sigterm(pid):
        os.kill(pid, signal.SIGCONT)


def _survives_sigterm(pid: int) -> bool:
    with contextlib.suppress(OSError):  # only Linux says so
        masks = re.findall(r"Sig(?:Cgt|Ign):\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
        return any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)
    return False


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
