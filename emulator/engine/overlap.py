"""Using every core: while one rank has the turn, those that are next start their own turns early.

The engine still takes their messages in their turns, and their hosts stop them before anything
that another rank could notice. So the run is the same as if they had taken turns.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Sized
from typing import cast

from emulator.comm.host import OPEN_TO_ALL, StartsEarly
from emulator.comm.protocol import UNKNOWN_HORIZON, Reply
from emulator.comm.world import RankTask, World

# Real seconds into a turn. An early start costs a few milliseconds, so the first waits for a turn
# that is longer than those in which a small test sets itself up.
_FIRST_DELAY, _LATER_DELAY = 0.015, 0.003


def spare_cores(world: World) -> int:
    """There are none if a fault or a choice could come between a ready rank and its turn."""
    if sys.platform != "linux" or world.trace.faults or not world.choices.is_plain:
        return 0
    ranks = world.ranks  # none yet, if the program spawns them
    can_start_early = ranks and all(isinstance(rank.host, StartsEarly) for rank in ranks)
    return len(os.sched_getaffinity(0)) - 1 if can_start_early else 0


class Overlap:
    def __init__(self, world: World, aside: Sized) -> None:
        self._world, self._aside, self.cores = world, aside, spare_cores(world)
        self.early_replies: dict[RankTask, Reply] = {}
        self.delay = _FIRST_DELAY
        self._shared: dict[RankTask, frozenset[str]] = {}  # each rank's memory
        self._shared_at = -1

    def start_ranks_after(self, running: RankTask) -> None:
        world, self.delay = self._world, _LATER_DELAY
        if self._aside:  # such a task could act at any moment
            return
        ready = (task for task in reversed(world.ready.last_first) if task.index != running.index)
        for task in itertools.islice(ready, self.cores):
            if task in self.early_replies or not self._is_reply_certain(task):
                continue
            if isinstance(task.host, StartsEarly) and not self._shares_memory(task):
                completions = tuple(task.completions or ())
                reply = Reply(world.now, UNKNOWN_HORIZON, completions, task.result)
                if task.host.start_early(reply, len(task.tasks)):
                    self.early_replies[task] = reply

    def give_turn(self, task: RankTask, reply: Reply) -> None:
        """Should `reply` hold more than the early one after all, that is kept for the next."""
        told = len(self.early_replies.pop(task).completions)
        task.completions, task.signals = list(reply.completions[told:]) or None, (*reply.signals,)
        cast(StartsEarly, task.host).give_turn(reply)
        self.start_ranks_after(task)

    def _is_reply_certain(self, task: RankTask) -> bool:
        """Earlier turns add no completion, since what one rank does takes time to reach another."""
        is_main_thread_next = task.process is None or task.process.ready == [task]
        has_more_to_do = task.steps or task.signals or task.failed_at == self._world.now
        return is_main_thread_next and not has_more_to_do

    def _shares_memory(self, task: RankTask) -> bool:
        """Memory that only a DataLoader's workers have does not count."""
        if self._shared_at != self._world.now:
            self._shared_at, self._shared = self._world.now, {}
        if OPEN_TO_ALL in (own := self._memory_of(task)):
            return True
        others = (it for it in self._world.ranks if it is not task)
        return bool(own) and any(own & self._memory_of(other) for other in others)

    def _memory_of(self, task: RankTask) -> frozenset[str]:
        if task not in self._shared:
            self._shared[task] = cast(StartsEarly, task.host).shared_memory()
        return self._shared[task]
