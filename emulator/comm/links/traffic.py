"""How long the bytes of an operation take, once its members have met."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from emulator.backends import ordered_delivery
from emulator.backends.gloo import rules as gloo
from emulator.comm.links.faults import LinkFault
from emulator.kernel.clock import Timeline
from emulator.model.trace.records import Call, Injection


class Traffic:
    """With no cluster, every operation has a nominal link to itself."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

    def strike(self, injection: Injection) -> LinkFault:
        return LinkFault(injection)

    def can_outlast_a_timeout(self, call: Call) -> bool:
        """Whether the deadline still holds once the operation is under way."""
        return False

    def representative(self, calls: Iterator[Call]) -> Call:
        """The one that stands for an operation's calls, which come in order of position."""
        return next(calls)

    def duration(self, call: Call) -> int:
        """With the links to itself."""
        if call.group.backend == "gloo":
            return gloo.duration(call.signature)
        return ordered_delivery.duration(call.signature)

    def carry(self, call: Call, extra: int, done: Callable[[], None]) -> None:
        """Calls `done` once, when the bytes are across. One call stands for its whole operation."""
        self._timeline.after(self.duration(call) + extra, done)
