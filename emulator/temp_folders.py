"""dryrank's temporary folders. They go with their run, or at the next start if that was killed."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import glob
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "dryrank-"
_MARK = ".dryrank-temporary"  # a folder of the user's may have a name like ours
_ENDINGS = (signal.SIGTERM, signal.SIGHUP)

_locks: dict[str, int] = {}  # by folder. The system lets go of one when its process dies.


def make_folder(label: str = "") -> str:
    _remove_abandoned_folders(tempfile.gettempdir())
    folder = tempfile.mkdtemp(prefix=_PREFIX + label)
    _locks[folder] = lock = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # where there are no locks, it never counts as abandoned
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        Path(folder, _MARK).touch()
    return folder


def remove_folder(folder: str) -> None:
    if folder in _locks:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(_locks.pop(folder))


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    _replace_handlers(signal.SIG_DFL, _remove_all_and_end)
    folder = make_folder()
    try:
        yield folder
    finally:
        remove_folder(folder)
        if not _locks:
            _replace_handlers(_remove_all_and_end, signal.SIG_DFL)


def _replace_handlers(old: object, new: signal._HANDLER) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _ENDINGS:
            if signal.getsignal(number) is old:
                signal.signal(number, new)


def _remove_all_and_end(number: int, frame: object) -> None:
    for folder in list(_locks):
        remove_folder(folder)
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_kill(threading.get_ident(), number)


def _leave_them_to_the_parent() -> None:
    while _locks:
        with contextlib.suppress(OSError):
            os.close(_locks.popitem()[1])
    _replace_handlers(_remove_all_and_end, signal.SIG_DFL)


os.register_at_fork(after_in_child=_leave_them_to_the_parent)


@functools.cache
def _remove_abandoned_folders(parent: str) -> None:
    for mark in glob.glob(os.path.join(glob.escape(parent), f"{_PREFIX}*", _MARK)):
        with contextlib.suppress(OSError):
            lock = os.open(folder := os.path.dirname(mark), os.O_RDONLY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.getuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(lock)
