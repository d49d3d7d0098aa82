"""The one source of every decision that could have gone another way."""

from __future__ import annotations

import enum
import random
from collections.abc import Callable, Sequence
from typing import Any

from emulator.kernel.clock import Clock
from emulator.kernel.ready_queue import Indexed
from emulator.model.trace.choice_log import ChoiceLog


class Topic(str, enum.Enum):
    """What a decision is about. Replay files hold these names."""

    TURN = "turn"  # which ready rank runs
    THREAD = "thread"  # which of that rank's ready threads runs
    DELAY = "delay"  # how long a transfer takes
    SENDER = "sender"  # whose message a receive from any source takes
    BUFFER = "buffer"  # how much NCCL or UCC sends ahead of the receive
    REACH = "reach"  # how many peers finish an operation that a fault cuts short
    STALE = "stale"  # whether a rank reads an old group's address before it is replaced
    OTHER = "other"


class Choices:
    """Picks among options, and keeps the list of picks. Option 0 is always the default.

    Seed 0 takes the default every time. `recorded` picks are taken first, so a run's list of picks
    repeats that run. An exploration's strategies are subclasses.
    """

    # Is called after each turn with the rank, the reply that resumed it, and the messages it sent.
    on_turn: Callable[[int, Any, Sequence[Any]], None] | None = None

    def __init__(self, seed: int, recorded: Sequence[int] = ()) -> None:
        self.made = ChoiceLog()
        self._recorded = list(reversed(recorded))
        self._random = random.Random(str(seed)) if seed else None

    @property
    def is_plain(self) -> bool:
        """Whether every decision from here on takes the default."""
        return type(self) is Choices and not (self._recorded or self._random)

    def turn(self, last_first: Sequence[Indexed], clock: Clock) -> int | None:
        """Picks one of the ready tasks, counting from the end of the list, where the first is.

        None holds them all back until the next event.
        """
        return self.pick(len(last_first))

    def pick(self, options: int, topic: Topic = Topic.OTHER, about: Any = None) -> int:
        """`about` is the trace's record that the decision concerns, if there is one."""
        if options < 2:
            return 0
        if self._recorded:
            choice = self._recorded.pop() % options
        else:
            choice = self._random.randrange(options) if self._random else 0
        self.made.append(choice)
        return choice
