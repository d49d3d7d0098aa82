"""dryrank's temporary folders, removed with their run, or at the next start if that was killed."""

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
_TERMINATING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)

# By folder. The system releases a lock when its process dies, which marks the folder as abandoned.
_locks: dict[str, int] = {}


def make_folder(label: str = "") -> str:
    _remove_abandoned_folders_once(tempfile.gettempdir())
    folder = tempfile.mkdtemp(prefix=_PREFIX + label)
    _locks[folder] = lock = os.open(folder, os.O_RDONLY)
    # without locks the folder is never marked, or removed as abandoned
    with contextlib.suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        Path(folder, _MARK).touch()
    return folder


def remove_folder(folder: str) -> None:
    if folder in _locks:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(_locks.pop(folder))


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    _replace_handlers(signal.SIG_DFL, _remove_all_and_exit)
    folder = make_folder()
    try:
        yield folder
    finally:
        remove_folder(folder)
        if not _locks:
            _replace_handlers(_remove_all_and_exit, signal.SIG_DFL)


def _replace_handlers(old: object, new: signal._HANDLER) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _TERMINATING_SIGNALS:
            if signal.getsignal(number) is old:
                signal.signal(number, new)


def _remove_all_and_exit(number: int, frame: object) -> None:
    for folder in list(_locks):
        remove_folder(folder)
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_kill(threading.get_ident(), number)


def _forget_folders() -> None:
    """A fork leaves the removal of the folders to its parent."""
    while _locks:
        with contextlib.suppress(OSError):
            os.close(_locks.popitem()[1])
    _replace_handlers(_remove_all_and_exit, signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget_folders)


def _folders_in(parent: str) -> list[str]:
    marks = glob.glob(os.path.join(glob.escape(parent), f"{_PREFIX}*", _MARK))
    return list(map(os.path.dirname, marks))


def folders_beside(folder: str) -> list[str]:
    """Returns one of dryrank's folders and the others next to it, with no links in their paths."""
    return list(map(os.path.realpath, [folder, *_folders_in(os.path.dirname(folder))]))


def remove_abandoned_folders(parent: str) -> None:
    for folder in _folders_in(parent):
        with contextlib.suppress(OSError):
            lock = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.getuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(lock)


_remove_abandoned_folders_once = functools.cache(remove_abandoned_folders)
