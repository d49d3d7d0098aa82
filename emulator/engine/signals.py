"""Sending signals to ranks, from their parent, their launcher or a fault."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, runtime_checkable

from emulator.comm.protocol import SignalHandlerSet
from emulator.comm.world import RankTask, World
from emulator.model.trace.calls import Call
from emulator.model.trace.waits import NoProgress
from emulator.model.units import SECOND

Kill = Callable[[Sequence[RankTask], int], None]  # ends living ranks, as by the given signal

_OUTSIDE_THE_ENGINE = (NoProgress.OUTSIDE, NoProgress.LOCKED, NoProgress.SPINNING)
_MOST_REAL_SECONDS = 30  # that a rank outside the engine gets of a grace period


@runtime_checkable
class _IsAProcess(Protocol):
    def send_signal(self, number: int) -> None: ...


class Signals:
    """A rank is given by the task of its main thread, which alone runs handlers."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._handled: defaultdict[RankTask, set[int]] = defaultdict(set)

    def on_handler_set(self, rank: RankTask, note: SignalHandlerSet) -> None:
        if note.is_handled:
            self._handled[rank].add(note.number)
        else:
            self._handled[rank].discard(note.number)

    def is_handled(self, rank: RankTask, number: int) -> bool:
        """A signal that the rank ignores counts as handled."""
        return number in self._handled.get(rank, ())

    def deliver(self, rank: RankTask, number: int) -> None:
        """Sends a signal that the rank handles. It wakes the rank from a wait of Python's own."""
        subject = rank.wait and rank.wait.subject
        is_outside = rank.is_parked and not rank.is_interruptible and subject in _OUTSIDE_THE_ENGINE
        self._world.note_progress()
        if is_outside and isinstance(rank.host, _IsAProcess):
            rank.host.send_signal(number)
            return
        rank.signals += (number,)
        if not isinstance(subject, Call):
            self._world.interrupt(rank)

    def terminate(self, ranks: Sequence[RankTask], grace: int, kill: Kill) -> None:
        """Sends SIGTERM, and SIGKILL to those that are left after the grace period."""
        if unprepared := [rank for rank in ranks if not self.is_handled(rank, signal.SIGTERM)]:
            kill(unprepared, signal.SIGTERM)
        for rank in ranks:
            if rank.alive:
                self.deliver(rank, signal.SIGTERM)
        self._count_down(ranks, grace, kill)

    def _count_down(self, ranks: Sequence[RankTask], left: int, kill: Kill) -> None:
        """Counts in seconds, since a rank outside the engine gets one real second at each step."""
        if not (living := [rank for rank in ranks if rank.alive]):
            return
        if left == 0:
            kill(living, signal.SIGKILL)
            return
        step = max(left - _MOST_REAL_SECONDS * SECOND, min(left, SECOND))
        self._world.after(step, partial(self._count_down, living, left - step, kill))
