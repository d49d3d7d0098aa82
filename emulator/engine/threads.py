"""Starting, parking, waking and ending the tasks of a rank's threads."""

from __future__ import annotations

from typing import Any

from emulator.comm.protocol import AwaitThread, Exit, FromThread, Request, ThreadStarted, Wake
from emulator.comm.rank_tasks import BackgroundThread, RankTask
from emulator.comm.world import World
from emulator.kernel.tasks import Process, Steps
from emulator.model.trace.waits import NoProgress, RankWait


def receive(task: RankTask, seconds: float) -> list[Any]:
    """Returns the rank's notes, and this thread's request. Another thread's request is kept."""
    if task.process is None:
        return task.host.receive(seconds)
    if task.early_request is not None:
        request, task.early_request = task.early_request, None
        return [request]
    messages: list[Any] = task.host.receive(seconds)
    if messages and isinstance(messages[-1], Request):
        last = messages.pop()
        thread, request = last if type(last) is FromThread else (0, last)
        if thread == task.thread or type(request) is Exit:
            messages.append(request)
        elif sender := task.process.tasks.get(thread):
            sender.early_request = request
    return messages


def start(world: World, starter: RankTask, note: ThreadStarted) -> None:
    main, world.has_threads = starter.main, True
    if not main.alive:
        return
    process = main.process = main.process or Process({0: main})
    task = RankTask(main.index, host=main.host, background=BackgroundThread(note), process=process)
    task.frozen_until, process.tasks[note.thread] = main.frozen_until, task
    world.proceed(task)


def end(task: RankTask) -> None:
    assert task.process is not None
    task.alive = False
    del task.process.tasks[task.thread]


def wait(world: World, task: RankTask, request: AwaitThread) -> Steps[None]:
    if task.main.completions or task.is_woken:
        task.is_woken = False
        return
    world.thread_waits[task], task.is_polling = request.releaser, False
    try:
        locked = RankWait(task.index, NoProgress.LOCKED, request.site, world.now, request.on)
        yield from world.block(task, locked, is_interruptible=True)
    finally:
        del world.thread_waits[task]


def wake(world: World, waker: RankTask, note: Wake) -> None:
    rank = waker.main if note.rank is None else world.ranks[note.rank]
    task = rank if rank.process is None else rank.process.tasks.get(note.thread)
    if task is None:
        return
    if task.is_parked and task.is_interruptible:
        world.interrupt(task)
    elif not task.was_interrupted:
        task.is_woken = True
