"""Whether other ranks order two uses of a tensor that a rank's own streams do not.

A receive writes its tensor only once the peer sends, and the peer may first need what this rank
queues later. A rank can't know that when it reports a race, so the report is checked afterwards.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from emulator.model.operations import OPERATIONS, POINT_TO_POINT, OpKind, Role
from emulator.model.trace.calls import Call, QueuePlace
from emulator.model.trace.rank_events import StreamRace
from emulator.model.trace.trace import Trace


def drop_ordered_races(trace: Trace, is_final: bool) -> None:
    """Call it before old calls are trimmed, and at the end of the run."""
    if any(type(each.event) is StreamRace for each in trace.events):
        order = _Order(trace.calls)
        trace.events[:] = [
            each
            for each in trace.events
            if not (
                type(each.event) is StreamRace and order.excuses(each.rank, each.event, is_final)
            )
        ]


class _Order:
    def __init__(self, calls: Iterable[Call]) -> None:
        self._by_queue: defaultdict[tuple[int, int], list[Call]] = defaultdict(list)
        self._rounds: defaultdict[tuple[int, int], list[Call]] = defaultdict(list)
        for call in calls:
            if call.place is not None:
                self._by_queue[call.rank, call.place.queue].append(call)
                if call.signature.kind not in POINT_TO_POINT:
                    self._rounds[call.group.id, call.seq].append(call)

    def excuses(self, rank: int, race: StreamRace, is_final: bool) -> bool:
        """A use that waited for a call which never ended has not taken place."""
        first, second = race.places
        for call in self._ended_before(rank, second, race.since, first):
            if call is None or (is_final and call.ended is None):
                return True
        calls = self._by_queue[rank, first.queue] if race.first.is_write else ()
        writers = [call.place for call in calls if call.place and call.place.count == first.count]
        if not writers:
            return False
        ended = writers[0]._replace(clock=(*writers[0].clock, (first.queue, first.count)))
        return None in self._ended_before(rank, ended, race.since, second)

    def _ended_before(
        self, rank: int, place: QueuePlace, since: int, goal: QueuePlace
    ) -> Iterator[Call | None]:
        """Yields the calls that end before the place, and None if the goal comes before it too."""
        known: dict[tuple[int, int], int] = {}
        unvisited = [(rank, entry) for entry in place.clock]
        rounds: set[tuple[int, int]] = set()
        while unvisited:
            owner, (queue, count) = unvisited.pop()
            if (before := known.get((owner, queue), 0)) >= count:
                continue
            known[owner, queue] = count
            if (owner, queue) == (rank, goal.queue) and count >= goal.count:
                yield None
            for call in reversed(self._by_queue[owner, queue]):
                assert call.place is not None
                if call.place.count <= before or (call.ended is not None and call.ended < since):
                    break
                if call.place.count <= count:
                    yield call
                    unvisited += self._needed_by(call, rounds)

    def _needed_by(
        self, call: Call, rounds: set[tuple[int, int]]
    ) -> Iterator[tuple[int, tuple[int, int]]]:
        """Yields the clocks of the calls whose data this one needs."""
        signature, key = call.signature, (call.group.id, call.seq)
        if signature.kind in POINT_TO_POINT:
            send = call.partner if signature.kind is OpKind.RECV else None
            if send is not None and send.place is not None:  # which has read its tensor by then
                yield from ((send.rank, entry) for entry in (*send.place.clock, send.place[:2]))
            return
        role, others = OPERATIONS[signature.kind].root, self._rounds[key]
        if role is Role.SOURCE:
            others = [other for other in others if other.position == signature.root]
        elif key in rounds or (role is Role.DESTINATION and call.position != signature.root):
            return
        else:
            rounds.add(key)
        for other in others:
            assert other.place is not None
            yield from ((other.rank, entry) for entry in other.place.clock)
