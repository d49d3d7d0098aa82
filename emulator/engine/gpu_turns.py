"""A turn for a rank's GPUs, which go on while its host waits for a store, a peer or a thaw.

The rank's process does the GPUs' arithmetic. So a parked thread does that much, and waits on.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from emulator.comm.protocol import BackToWaiting, Exit, GpuTurn, Reply
from emulator.comm.world import RankTask, World
from emulator.engine import threads
from emulator.engine.long_turns import CHECK_INTERVAL
from emulator.model.trace.waits import NoProgress


def parked_task(rank: RankTask, aside: Container[RankTask]) -> RankTask | None:
    """Returns None while the main thread is busy beside the engine, and may launch kernels."""
    if rank.wait is not None and rank.wait.subject is NoProgress.SPINNING:
        return None
    return next((task for task in rank.tasks if task.is_parked and task not in aside), None)


def take_turn(world: World, task: RankTask) -> list[Any]:
    """Returns the rank's notes, followed by its exit if it has died."""
    rank, messages = task.main, list[Any]()
    completions, rank.completions = rank.completions or (), None
    task.host.resume(Reply(world.now, world.now, completions, GpuTurn(), task.thread))
    while not (messages and type(messages[-1]) in (BackToWaiting, Exit)):
        messages += threads.receive(task, CHECK_INTERVAL)
    return [message for message in messages if type(message) is not BackToWaiting]
