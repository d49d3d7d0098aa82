"""The one source of every decision that could have gone another way."""

from __future__ import annotations

import enum
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from emulator.model.trace.choice_log import ChoiceLog

if TYPE_CHECKING:
    from emulator.comm.protocol import Message, Reply
    from emulator.comm.world import World
    from emulator.model.trace.records import Call, GroupJoin


class Topic(str, enum.Enum):
    """What a decision is about. Replay files hold these names."""

    TURN = "turn"  # which ready rank runs
    DELAY = "delay"  # how long a transfer takes
    SENDER = "sender"  # whose message a receive from any source takes
    BUFFER = "buffer"  # how much NCCL or UCC sends ahead of the receive
    REACH = "reach"  # how many peers finish an operation that a fault cuts short
    STALE = "stale"  # whether a rank reads an old group's address before it is replaced
    OTHER = "other"


class Choices:
    """Picks among options, and keeps the list of picks. Option 0 is always the plainest.

    Seed 0 is the plain schedule. `recorded` picks are taken first, so a run's list repeats it.
    An exploration's strategies are subclasses.
    """

    # Told of each turn: the rank, what it was woken with, and what it said.
    witness: Callable[[int, Reply, Sequence[Message]], None] | None = None

    def __init__(self, seed: int, recorded: Sequence[int] = ()) -> None:
        self.made = ChoiceLog()
        self._recorded = list(reversed(recorded))
        self._random = random.Random(str(seed)) if seed else None

    @property
    def is_steered(self) -> bool:
        """Whether anything but `pick` decides or watches the turns."""
        return self.witness is not None or type(self).turn is not Choices.turn

    def turn(self, world: World, next_event: float) -> int | None:
        """A place in the line of ready ranks. None holds them all back until the next event."""
        return self.pick(len(world.ready), Topic.TURN)

    def pick(
        self, options: int, topic: Topic = Topic.OTHER, about: Call | GroupJoin | None = None
    ) -> int:
        if options < 2:
            return 0
        if self._recorded:
            choice = self._recorded.pop() % options
        else:
            choice = self._random.randrange(options) if self._random else 0
        self.made.append(choice)
        return choice
