"""How long the bytes of an operation take, once its members have matched."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from emulator.backends import ordered_delivery
from emulator.backends.gloo import rules as gloo
from emulator.comm.links.faults import LinkFault
from emulator.kernel.clock import Clock
from emulator.model.trace.calls import Call
from emulator.model.trace.injections import Injection


class Traffic:
    """With no cluster, every operation has a nominal link to itself."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def add_fault(self, injection: Injection) -> LinkFault:
        return LinkFault(injection)

    def can_outlast_timeout(self, call: Call) -> bool:
        """Whether the deadline still holds once the operation is under way."""
        return False

    def slowest(self, calls: Iterator[Call]) -> Call:
        """Returns the one of an operation's calls that decides how long the operation takes."""
        return next(calls)

    def duration(self, call: Call) -> int:
        """Returns the time that the call takes if it has its links to itself."""
        if call.group.traits.uses_sockets:
            return gloo.duration(call.signature)
        return ordered_delivery.duration(call.signature)

    def carry(self, call: Call, jitter: int, done: Callable[[], None]) -> None:
        """Calls `done` once, when the bytes are across. One call stands for its whole operation."""
        self._clock.after(self.duration(call) + jitter, done)
