"""The order that streams impose on calls, and the deadlocks that only buffered sends avoid."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.calls import Call
from emulator.model.trace.cycles import cycles, reached
from emulator.model.trace.matching import operation_key


class LatentDeadlock(NamedTuple):
    """Operations that would wait for each other if their sends had not been buffered."""

    operations: set[Hashable]  # by `operation_key`
    sends: list[Call]  # the buffered ones among them

    def sort_key(self) -> tuple[int, int, int, int]:
        """Returns the time of the first send, followed by numbers that break ties."""
        first = self.sends[0]
        return min(send.posted for send in self.sends), first.rank, first.group.id, first.seq

    def lines(self) -> Hashable:
        return frozenset(send.site.frames[:1] for send in self.sends)


class StreamOrder:
    """A graph from each operation to those that queue behind it on some stream."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._followers: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        buffered = [call for call in calls if call.was_buffered and call.ended is not None]
        self._unreceived = [send for send in buffered if send.partner is None]
        # A send that ended after its receive had started behaved as if it were unbuffered.
        did_any_end_early = self._unreceived or any(
            (send.partner.started or 0) >= (send.ended or 0) for send in buffered if send.partner
        )
        if did_any_end_early:
            for call in _stuck_without_buffers(calls):
                key = operation_key(call)
                for earlier in call.after:
                    self._followers[operation_key(earlier)].append(key)

    def latent_deadlocks(self) -> Iterator[LatentDeadlock]:
        for cycle in cycles(self._followers):
            messages = (key for key in cycle if isinstance(key, Call))
            sends = [send for send in messages if send.was_buffered and send.partner]
            if sends and len(cycle) > 1:
                sends.sort(key=lambda send: (send.rank, send.group.id, send.seq))
                yield LatentDeadlock(cycle, sends)

    def undecided(self) -> set[Hashable]:
        """Returns the operations that a future receive could still make part of a cycle."""
        return reached(self._followers, self._unreceived)


def _stuck_without_buffers(calls: Sequence[Call]) -> list[Call]:
    """Replays the calls as if no send were buffered, and returns those that never finish.

    This costs a fraction of a graph of all calls, and usually leaves none to put in the graph.
    """
    finished: set[Call] = set()
    started_messages: set[Call] = set()
    rounds: defaultdict[Hashable, list[Call]] = defaultdict(list)
    blocked_by: dict[Call, list[Call]] = {}
    for first in calls:
        ready = [first]
        for call in ready:
            if not finished.issuperset(call.after):
                ahead = [c for c in call.after if c not in finished and not c.is_trimmed]
                if ahead:
                    blocked_by.setdefault(ahead[-1], []).append(call)
                    continue
            if call.signature.kind in POINT_TO_POINT:
                started_messages.add(call)
                if call.partner is None or call.partner not in started_messages:
                    continue
                matched = [call, call.partner]
            else:
                matched = rounds[call.group, call.seq]
                matched.append(call)
                if len(matched) < len(call.group.members):
                    continue
            finished.update(matched)
            if blocked_by:
                for done in matched:
                    ready += blocked_by.pop(done, ())
    return [call for call in calls if call not in finished] if blocked_by else []
