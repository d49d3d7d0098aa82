"""Making every thread of a real rank's process a thread of the rank."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase, this_thread
from hwmode.rank.recording import RecordingRank
from hwmode.record import entries


def _start(rank: RankBase, start: Callable[[Any], None], thread: Any) -> None:
    if thread.ident is None:
        thread.run = functools.partial(_run, rank, thread, thread.run)
    start(thread)


def _run(rank: RankBase, thread: Any, run: Callable[[], None]) -> None:
    del thread.run
    rank.adopt_this_thread()
    run()


def _wait(rank: RecordingRank, wait: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not rank.is_on_main_thread:
        return wait(*args, **kwargs)
    with rank.blocked(entries.WaitForThread(capture_site())):
        return wait(*args, **kwargs)


def install(patches: Patches, rank: RecordingRank) -> None:
    rank.adopt_this_thread()
    patches.wrap(threading.Thread, "start", functools.partial(_start, rank))
    # For the threads that C++ starts: autograd's, and the backend's, which run futures' callbacks.
    patches.set(type(this_thread), "rank", rank)
    waits = (threading.Thread, "join"), (threading.Condition, "wait"), (threading, "_shutdown")
    for owner, name in waits:
        patches.wrap(owner, name, functools.partial(_wait, rank))
