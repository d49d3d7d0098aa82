"""One Gloo collective as its members start it: who has all that it needs, and who is stuck."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping

from emulator.backends.gloo import rules
from emulator.backends.gloo.delivery import Exchange
from emulator.backends.gloo.members import GlooOperation
from emulator.backends.gloo.schedules import ALGORITHMS
from emulator.backends.in_flight import AnyOperation, MatchedCollective
from emulator.model.operations import OpKind, Signature
from emulator.model.trace.calls import Call
from emulator.network.patterns import Pattern


def match_key(call: Call) -> Hashable:
    """Only a group's calls that agree on all of this meet on the wire."""
    return call.seq, rules.wire_kind(call.signature.kind), call.signature.root


def start_times(operation: AnyOperation) -> Mapping[int, int]:
    """Returns when the members of a Gloo operation started it, by position."""
    call, collective = operation.call, operation.collective
    if isinstance(collective, GlooCollective):
        return collective.started
    if call.partner is None or call.group.traits.uses_streams:
        return {}
    return {each.position: each.posted for each in (call, call.partner)}


class GlooCollective(MatchedCollective):
    def __init__(self, key: Hashable, size: int) -> None:
        super().__init__(key, size)
        self.exchange = Exchange(size)
        self.started: dict[int, int] = {}  # when, by position
        self._arrivals: Arrivals | None = None
        self._need_all: list[GlooOperation] = []
        self._lacking: dict[GlooOperation, set[int]] = {}  # the members that it still needs
        self._needed_by: dict[int, list[GlooOperation]] = {}

    def arrive(self, operation: GlooOperation, now: int) -> list[GlooOperation]:
        """Returns the operations that no longer lack anything."""
        position, signature = operation.call.position, operation.call.signature
        self.present[position], self.started[position], self._arrivals = operation, now, None
        self.exchange.add(position, signature, operation.post.payload)
        if signature.root is None:  # then none has one, since the root is part of the match key
            self._need_all.append(operation)
            ready = []
        else:
            ready = self._arrive_with_root(operation)
        if len(self.present) == self.size:
            ready += self._need_all
        return ready and [other for other in ready if other.call.ended is None]

    def _arrive_with_root(self, operation: GlooOperation) -> list[GlooOperation]:
        position, signature, ready = operation.call.position, operation.call.signature, []
        needed = rules.needs(signature, position, self.size)
        if needed is None:
            self._need_all.append(operation)
        elif lacking := {member for member in needed if member not in self.present}:
            self._lacking[operation] = lacking
            for member in lacking:
                self._needed_by.setdefault(member, []).append(operation)
        else:
            ready.append(operation)
        for waiter in self._needed_by.pop(position, ()):
            self._lacking[waiter].remove(position)
            if not self._lacking[waiter]:
                ready.append(waiter)
        if ALGORITHMS[signature.kind] is Pattern.REDUCE and not self.exchange.is_uniform:
            # What goes wrong in a ring whose members disagree is only known once all have come.
            self._need_all += ready
            return []
        return ready

    def has_served(self, position: int) -> bool:
        """Whether this member has already sent all that the others need of it."""
        operation = self.present.get(position)
        return operation is not None and operation.is_under_way

    @property
    def arrivals(self) -> Arrivals:
        if self._arrivals is None:
            self._arrivals = Arrivals(self.started, self.size)
        return self._arrivals


class Arrivals:
    """Who has started a collective so far, and when. All the members that fail share one."""

    def __init__(self, started: dict[int, int], size: int) -> None:
        self._started, self._size = started, size
        self._latest_upstream: dict[int, int] = {}

    @functools.cached_property
    def positions(self) -> frozenset[int]:
        return frozenset(self._started)

    @functools.cached_property
    def missing(self) -> tuple[int, ...]:
        return tuple(position for position in range(self._size) if position not in self._started)

    def last_progress(self, signature: Signature, position: int) -> int:
        """Returns when this member last got a step further, which starts its timeout anew."""
        started = self._started
        if offsets := rules.RINGS.get(ALGORITHMS[signature.kind]):
            return self._last_progress_in_ring(position, *offsets)
        if signature.kind is OpKind.MONITORED_BARRIER:
            return max(started[position], started.get(0, 0))
        peers = rules.neighbours(signature, position, self._size)
        if len(peers) == self._size and isinstance(peers, range):
            return next(reversed(started.values()))
        return max(started.get(member, 0) for member in (position, *peers))

    def _last_progress_in_ring(self, position: int, first: int, upstream: int) -> int:
        """A member hears from one neighbour, then the other, then from ever further upstream."""
        started, size = self._started, self._size
        if len(started) == size:
            return next(reversed(started.values()))
        latest = started[position]
        for neighbour in ((position + first) % size, (position - first) % size):
            if neighbour not in started:
                return latest
            latest = max(latest, started[neighbour])
        return max(latest, self._latest_before_gap(position, upstream))

    def _latest_before_gap(self, position: int, step: int) -> int:
        """Returns the latest start from this member round to the first that has not started."""
        known, path = self._latest_upstream, []
        while position in self._started and position not in known:
            path.append(position)
            position = (position + step) % self._size
        latest = known.get(position, 0)
        for member in reversed(path):
            latest = known[member] = max(latest, self._started[member])
        return latest
