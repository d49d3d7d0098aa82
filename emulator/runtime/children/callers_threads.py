"""Coping with the caller's threads, which a rank that is forked from the caller does not have."""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from typing import Any

from emulator.runtime.current_rank import driving
from emulator.runtime.patches import Patches


def _submit(submit: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Resets an executor that the caller has used, whose worker threads are gone."""
    if driving() and executor._threads and not any(map(Thread.is_alive, executor._threads)):
        executor._threads = set()
        executor._work_queue = queue.SimpleQueue()
        executor._idle_semaphore = threading.Semaphore(0)
    return submit(executor, *args, **kwargs)


def _wait(
    names: str, wait: Callable[..., bool], condition: object, timeout: float | None = None
) -> bool:
    """Refuses an endless wait, since one of the caller's threads might have ended it."""
    if timeout is None and threading.active_count() == 1 and (rank := driving()):
        rank.refuse(
            f"a wait that only a thread of the calling process ({names}) could end; "
            "start that thread in the rank"
        )
    return wait(condition, timeout)


def install(patches: Patches) -> None:
    """Must be called before the fork."""
    others = [
        thread.name for thread in threading.enumerate() if thread is not threading.current_thread()
    ]
    if others:
        patches.wrap(ThreadPoolExecutor, "submit", _submit)
        patches.wrap(threading.Condition, "wait", functools.partial(_wait, ", ".join(others)))
