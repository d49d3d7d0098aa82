"""Making every thread of a real rank's process a thread of the rank."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase, this_thread


def _start(rank: RankBase, start: Callable[[Any], None], thread: Any) -> None:
    if thread.ident is None:
        thread.run = functools.partial(_run, rank, thread, thread.run)
    start(thread)


def _run(rank: RankBase, thread: Any, run: Callable[[], None]) -> None:
    del thread.run
    rank.adopt_this_thread()
    run()


def install(patches: Patches, rank: RankBase) -> None:
    rank.adopt_this_thread()
    patches.wrap(threading.Thread, "start", functools.partial(_start, rank))
    # For the threads that C++ starts: autograd's, and the backend's, which run futures' callbacks.
    patches.set(type(this_thread), "rank", rank)
