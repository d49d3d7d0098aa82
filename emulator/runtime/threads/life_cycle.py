"""Starting and joining threads, and the work that executors give them."""

from __future__ import annotations

import concurrent.futures
import concurrent.futures.thread
import functools
import math
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from emulator.comm.host import RankEnded
from emulator.comm.protocol import Releaser
from emulator.kernel.real_time import monotonic
from emulator.model.job import Isolation
from emulator.model.source import Frame, Origin, origin
from emulator.model.trace.rank_events import ThreadFailed
from emulator.runtime.blocking_calls import block_outside, in_real_time
from emulator.runtime.call_sites import capture_site, describe
from emulator.runtime.current_rank import current, driving, is_ready_to_emulate, summon
from emulator.runtime.patches import Patches, hide_own_frames
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import name_of, this_thread
from emulator.runtime.rank_thread import RankThread
from emulator.runtime.thread_order import Ordering
from emulator.runtime.thread_tasks import Threads
from emulator.runtime.threads.relays import belongs_to_a_pool, is_relay
from emulator.runtime.threads.waits import Awaited, let_others_run, note_a_poll, wait

Call = Callable[..., Any]
_threading: Any = threading
_is_alive = threading.Thread.is_alive
_STEP = 0.02  # real seconds


def _start(start: Callable[[Any], None], thread: Any) -> None:
    if (owner := current()) is None or thread.ident is not None:
        return start(thread)
    thread.dryrank_owner, threads = owner, owner.part(Threads)
    threads.started = [*filter(_is_alive, threads.started), thread]
    if (rank := driving()) is None or is_relay(thread):
        with in_real_time():
            return start(thread)
    task, site = threads.add(thread), capture_site()
    task.part(Ordering).comes_after(rank.thread.part(Ordering).clock)
    thread.run = functools.partial(_run, task, site.frames, vars(thread).get("run"))
    is_daemon = thread.daemon
    # In the caller's process, a thread that can't be ended must not keep that process alive.
    thread.daemon |= rank.job.isolation is Isolation.THREAD
    try:
        with in_real_time():
            start(thread)
    except Exception:
        del rank.threads[task.number]
        raise
    finally:
        thread._daemonic = is_daemon
    rank.tell(threads.announce(task))
    let_others_run(rank, goes_first=False)  # in CPython, the new thread has the GIL at first
    return None


def _run(task: RankThread, started_at: tuple[Frame, ...], own_run: Call | None) -> None:
    thread: Any = task.thread
    del thread.run
    try:
        task.rank.part(Threads).begin(task, started_at)
        (own_run or thread.run)()
    except RankEnded:
        this_thread.task = None
    except BaseException as error:
        if not isinstance(error, SystemExit) and (rank := driving()):
            failure = describe(error)
            failure = failure._replace(frames=failure.frames or started_at)
            rank.tell(ThreadFailed(name_of(thread), failure, thread.daemon))
        hide_own_frames(error)
        raise


def _bootstrap(run: Call, thread: Any) -> None:
    """The task ends only here, after `threading.excepthook` has had its turn."""
    try:
        run(thread)
    finally:
        if (task := this_thread.task) is not None and task.thread is thread:
            try:
                if driving():
                    task.rank.part(Threads).end(task)
            except RankEnded:
                pass


def _becomes_a_task(join: Callable[..., None], thread: Any, timeout: float | None) -> bool:
    """Joins a thread that may begin a run. Returns False if it ends or the time is up first."""
    deadline = math.inf if timeout is None else monotonic() + timeout
    while not {"dryrank_owner", "dryrank_task"} <= vars(thread).keys():
        join(thread, max(min(deadline - monotonic(), _STEP), 0))
        if not _is_alive(thread) or monotonic() >= deadline:
            return False
    return True


def _join(join: Callable[..., None], thread: Any, timeout: float | None = None) -> None:
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and current() is None and is_ready_to_emulate():
        if not _becomes_a_task(join, thread, timeout):
            return None
        summon()  # the wait starts again in virtual time, which a real one would hold still
    rank, task = driving(), getattr(thread, "dryrank_task", None)
    if rank is None or thread is threading.current_thread() or thread.ident is None:
        return join(thread, timeout)
    if task is None:
        return block_outside(rank, lambda: join(thread, timeout), timeout, Releaser.OWN_HELPER)

    def attempt(seconds: float | None) -> bool:
        if task.has_ended or seconds != 0:
            with in_real_time():
                join(thread, None if task.has_ended else seconds)
        return bool(task.has_ended or not _is_alive(thread))

    awaited = Awaited(task, f"for the thread {name_of(thread)!r} to end", task)
    if attempt(0) or wait(awaited, attempt, timeout and max(timeout, 0)):
        rank.thread.part(Ordering).comes_after(task.part(Ordering).clock)
        rank.count_background_time()
    return None


def join_all(rank: Rank) -> None:
    """Waits for the threads that Python waits for at exit. A pool's may only run out of work."""
    while busy := [task for task in rank.threads.values() if _holds_up_the_exit(task)]:
        task = busy[0]
        assert task.thread is not None
        awaited = Awaited(task, f"for the thread {name_of(task.thread)!r}, to exit", task)
        wait(awaited, functools.partial(_is_done, task), None)


def _holds_up_the_exit(task: RankThread) -> bool:
    return not (task.has_ended or task.is_idle or (task.thread and task.thread.daemon))


def _is_done(task: RankThread, seconds: float | None) -> bool:
    return not _holds_up_the_exit(task)


def threads_to_end(rank: Rank) -> list[threading.Thread]:
    """Leaves out the threads of pools and queues, which may belong to the caller's objects."""
    started = rank.part(Threads).started
    for thread in filter(belongs_to_a_pool, started):
        thread.dryrank_owner = None  # type: ignore[attr-defined]
    return [thread for thread in started if not belongs_to_a_pool(thread)]


def _shut_down(shut_down: Call) -> None:
    """Python would wait for the threads in C. The hooks of executors must run before that."""
    if rank := driving():
        _threading._threading_atexits.insert(0, functools.partial(join_all, rank))
    shut_down()


def _submit(init: Call, item: Any, future: Any, /, *args: Any, **kwargs: Any) -> None:
    init(item, future, *args, **kwargs)
    if driving():
        future.dryrank_origin = capture_site().frames


def _begin_work(begin: Call, future: Any) -> Any:
    if (task := this_thread.task) is not None and hasattr(future, "dryrank_origin"):
        future.dryrank_runner, this_thread.origin = task, future.dryrank_origin
    return begin(future)


def _result(result: Call, future: Any, timeout: float | None = None) -> Any:
    if rank := driving():
        rank.count_background_time()
    return result(future, timeout)


def _polling(succeeds_with: bool) -> Call:
    def around(ask: Call, subject: object) -> object:
        answer = ask(subject)
        if this_thread.task and origin(sys._getframe(2).f_code.co_filename) in _PROGRAM:
            note_a_poll(answer == succeeds_with)
        return answer

    return around


_PROGRAM = Origin.USER, Origin.LIBRARY
_POLLS = [
    (threading.Event, "is_set", _polling(succeeds_with=True)),
    (threading.Thread, "is_alive", _polling(succeeds_with=False)),
    (concurrent.futures.Future, "done", _polling(succeeds_with=True)),
    (queue.Queue, "empty", _polling(succeeds_with=False)),
]


def install(patches: Patches) -> None:
    patches.wrap(threading.Thread, "start", _start)
    patches.wrap(threading.Thread, "_bootstrap_inner", _bootstrap)
    patches.wrap(threading.Thread, "join", _join)
    patches.wrap(threading, "_shutdown", _shut_down)
    patches.wrap(concurrent.futures.thread._WorkItem, "__init__", _submit)
    patches.wrap(concurrent.futures.Future, "set_running_or_notify_cancel", _begin_work)
    patches.wrap(concurrent.futures.Future, "result", _result)
    for owner, name, around in _POLLS:
        patches.wrap(owner, name, around)
