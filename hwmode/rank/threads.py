"""Making every thread of a real rank's process a thread of the rank."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.thread import _WorkItem
from typing import Any

from emulator.model.source import Frame
from emulator.model.trace.rank_events import ThreadFailed
from emulator.runtime.call_sites import capture_site, describe
from emulator.runtime.patches import Patches, hide_own_frames
from emulator.runtime.rank_base import RankBase, name_of, this_thread
from hwmode.rank.recording import RecordingRank
from hwmode.record import entries


def _start(rank: RankBase, start: Callable[[Any], None], thread: Any) -> None:
    if thread.ident is None:
        thread.run = functools.partial(_run, rank, thread, thread.run, capture_site().frames)
    start(thread)


def _run(rank: RankBase, thread: Any, run: Callable[[], None], origin: tuple[Frame, ...]) -> None:
    del thread.run
    rank.adopt_this_thread()
    this_thread.origin = origin
    try:
        run()
    except BaseException as error:
        if not isinstance(error, SystemExit):
            failure = describe(error)
            failure = failure._replace(frames=failure.frames or origin)
            rank.tell(ThreadFailed(name_of(thread), failure, thread.daemon))
        hide_own_frames(error)
        raise


def _submit(init: Callable[..., None], item: Any, future: Any, /, *args: Any, **kw: Any) -> None:
    init(item, future, *args, **kw)
    future.dryrank_origin = capture_site().frames


def _begin_work(begin: Callable[[Any], bool], future: Any) -> bool:
    """A pool's worker that runs none of the user's code is shown at the line that gave it work."""
    this_thread.origin = getattr(future, "dryrank_origin", this_thread.origin)
    return begin(future)


def _wait(rank: RecordingRank, wait: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not rank.is_on_main_thread:
        return wait(*args, **kwargs)
    with rank.blocked(entries.WaitForThread(capture_site())):
        return wait(*args, **kwargs)


def install(patches: Patches, rank: RecordingRank) -> None:
    rank.adopt_this_thread()
    patches.wrap(threading.Thread, "start", functools.partial(_start, rank))
    patches.wrap(_WorkItem, "__init__", _submit)
    patches.wrap(Future, "set_running_or_notify_cancel", _begin_work)
    # For the threads that C++ starts: autograd's, and the backend's, which run futures' callbacks.
    patches.set(type(this_thread), "rank", rank)
    waits = (threading.Thread, "join"), (threading.Condition, "wait"), (threading, "_shutdown")
    for owner, name in waits:
        patches.wrap(owner, name, functools.partial(_wait, rank))
