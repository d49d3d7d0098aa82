"""Running one schedule of every kind, by partial-order reduction.

Collectives, and messages between named ranks, give the same results in any order. So a run leads
to further ones only where two ranks touch the same thing: in each, the earlier of the two turns
sleeps until a turn that it conflicts with has gone first.
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from dryrank.exploration.schedules.departures import ChoicePoint, RecordingScheduler
from emulator.backends.stores import LINGER
from emulator.comm import protocol
from emulator.comm.protocol import Message, Reply
from emulator.kernel.choices import Topic
from emulator.model.operations import Kind
from emulator.model.trace.records import Trace


class AccessKind(enum.Enum):
    READ = enum.auto()
    AWAIT = enum.auto()  # a read that first waits for there to be a value
    JOIN = enum.auto()  # a change whose order among its like nobody can tell
    WRITE = enum.auto()

    def conflicts_with(self, other: AccessKind) -> bool:
        are_reads = {self, other} <= {AccessKind.READ, AccessKind.AWAIT}
        return not are_reads and (self is not other or self is AccessKind.WRITE)


Access = tuple[Hashable, AccessKind]

_STORE_USES = {
    **dict.fromkeys(["check", "queue_len"], AccessKind.READ),
    **dict.fromkeys(["get", "wait"], AccessKind.AWAIT),
    "barrier": AccessKind.JOIN,
}
_ALL_KEYS, _GROUPS, _PORTS = "all keys", "groups", "ports"
_WILDCARDS, _OVERLAPS = "wildcard receives", "calls beside an operation in flight"


class Branch(NamedTuple):
    step: int  # turns and other decisions before it
    rank: int = 0
    touches: frozenset[Access] = frozenset()  # of a turn that is to sleep
    pick: int = 0  # of any other decision


BranchPath = tuple[Branch, ...]


class BacktrackSet(NamedTuple):
    branches: list[Branch]
    gap: str | None  # why order alone does not decide this run


class DporScheduler(RecordingScheduler):
    """Follows a path, and notes where else it could have gone."""

    def __init__(self, lag: int, path: BranchPath) -> None:
        super().__init__(lag)
        self.witness = self._note
        self._sleeps = {(it.step, it.rank): it.touches for it in path if it.touches}
        self._other_picks = {it.step: it.pick for it in path if it.pick}
        self._asleep: dict[int, frozenset[Access]] = {}
        self._step = 0
        self._is_redundant = False  # from here on: a sleeper had to go first after all
        self._turns: list[tuple[Branch, bool]] = []
        self._alternatives: list[Branch] = []
        self._counts: Counter[Hashable] = Counter()  # of what makes a thing contested
        self._in_flight: Counter[int] = Counter()
        self._servers: set[int] = set()
        self._now = 0
        self._last_uses: dict[int, int] = {}  # by rank, of a store that another may be serving
        self._closings: dict[int, int] = {}  # when a rank that serves one first closed any
        self._gap: str | None = None

    def choose_a_rank(self, ready: list[int], may_wait: bool) -> int:
        for rank in ready:
            if touches := self._sleeps.pop((self._step, rank), None):
                self._asleep[rank] = touches
        awake = next((at for at, rank in enumerate(ready) if rank not in self._asleep), None)
        if awake is None and may_wait:
            return len(ready)
        if awake is None:
            self._is_redundant = True
            self._asleep.clear()
        self._step += 1
        return awake or 0

    def choose(self, place: ChoicePoint, options: int) -> int:
        if place[0] is Topic.DELAY:
            return 0
        step, self._step = self._step, self._step + 1
        if not self._is_redundant:
            self._alternatives += [Branch(step, pick=pick) for pick in range(1, options)]
        return self._other_picks.get(step, 0)

    def _note(self, rank: int, reply: Reply, said: Sequence[Message]) -> None:
        self._in_flight[rank] -= sum(not it.is_interim for it in reply.completions)
        self._now = reply.now
        touches = frozenset(touch for message in said for touch in self._touches(rank, message))
        if touches:
            self._turns.append((Branch(self._step - 1, rank, touches), self._is_redundant))
        for sleeper, own in list(self._asleep.items()):
            if any(a == b and use.conflicts_with(other) for a, use in own for b, other in touches):
                del self._asleep[sleeper]

    def _touches(self, rank: int, message: Message) -> Iterator[Access]:
        if isinstance(message, protocol.Post | protocol.StoreCall):
            self._counts[_OVERLAPS] += self._in_flight[rank] > 0
        match message:
            case protocol.Post(signature=signature):
                self._in_flight[rank] += 1
                if signature.kind is Kind.SEND:
                    yield ("inbox", signature.peer, signature.tag), AccessKind.WRITE
                elif signature.kind is Kind.RECV and signature.peer is None:
                    self._counts.update([("wildcards", signature.tag), _WILDCARDS])
            case protocol.StoreCall():
                if message.handle != protocol.RUN_STORE:
                    self._last_uses[rank] = self._now
                yield from self._keys(message)
            case protocol.JoinGroup(enrolment) | protocol.RegisterGroup(enrolment):
                self._counts[seat := ("seat", enrolment.prefix, enrolment.position)] += 1
                self._counts[_GROUPS] += self._counts[seat] > 1
                yield _GROUPS, AccessKind.WRITE
            case protocol.Connect():
                yield _GROUPS, AccessKind.WRITE
            case protocol.OpenStore(is_server=True):
                yield _PORTS, AccessKind.WRITE if rank in self._servers else AccessKind.READ
                self._servers.add(rank)
            case protocol.OpenStore():
                yield _PORTS, AccessKind.READ
            case protocol.CloseStore() | protocol.Exit() if rank in self._servers:
                self._closings.setdefault(rank, self._now)
                yield _PORTS, AccessKind.JOIN
            case protocol.Sleep() | protocol.Drop() if self._in_flight[rank]:
                self._gap = "a rank polls, sleeps or lets go while an operation is in flight"

    def _keys(self, call: protocol.StoreCall) -> Iterator[Access]:
        use = _STORE_USES.get(call.verb, AccessKind.WRITE) if call.keys else AccessKind.READ
        for key in call.keys:
            self._counts["key", key] += use is AccessKind.WRITE
            yield ("key", key), use
        if use in (AccessKind.WRITE, AccessKind.JOIN) or not call.keys:
            yield _ALL_KEYS, AccessKind.JOIN if call.keys else AccessKind.READ

    def _matters(self, touch: Access) -> bool:
        match touch:
            case ("inbox", _, tag), _:
                return self._counts["wildcards", tag] > 0
            case ("key", _) as key, AccessKind.AWAIT:
                return self._counts[key] > 1  # else there is only one value to be had
        return touch[0] != _GROUPS or self._counts[_GROUPS] > 0

    def lesson(self, trace: Trace) -> BacktrackSet:
        later: defaultdict[Hashable, set[tuple[int, AccessKind]]] = defaultdict(set)
        branches = list(self._alternatives)
        for turn, is_redundant in reversed(self._turns):
            touches = frozenset(filter(self._matters, turn.touches))
            if not is_redundant and any(
                rank != turn.rank and use.conflicts_with(other)
                for thing, use in touches
                for rank, other in later[thing]
            ):
                branches.append(turn)
            for thing, use in touches:
                later[thing].add((turn.rank, use))
        gaps = {
            "ranks block on each other outside torch.distributed": not trace.deterministic,
            "a wait fails or a fault fires": bool(trace.failures or trace.injections),
            "a rank would have to be held back for longer than the lag": self.ran_out_of_lag,
            # A turn is never split, though a real message can be overtaken by what follows it.
            "ranks go on while messages for a wildcard receive may be under way": (
                self._counts[_WILDCARDS] > 0 and self._counts[_OVERLAPS] > 0
            ),
            "a rank that falls behind could find a store's server gone": any(
                user != server and used + self._lag >= closed + LINGER
                for server, closed in self._closings.items()
                for user, used in self._last_uses.items()
            ),
        }
        gap = next((why for why, holds in gaps.items() if holds), self._gap)
        return BacktrackSet(sorted(branches, key=lambda branch: (branch.step, branch.pick)), gap)


class DporFrontier:
    """The paths that are still to be run, those with the fewest branches first."""

    def __init__(self, most: float) -> None:
        self.waiting: deque[BranchPath] = deque([()])
        self.gap: str | None = None
        self.is_too_large = False
        self._most = most
        self._seen: set[BranchPath] = {()}

    def grow(self, path: BranchPath, lesson: BacktrackSet) -> None:
        self.gap = self.gap or lesson.gap
        for branch in lesson.branches:
            kept = (it for it in path if it.step < branch.step + bool(branch.touches))
            child = tuple(sorted([*kept, branch], key=lambda it: it[:2]))
            if child in self._seen:
                continue
            if len(self._seen) >= self._most:
                self.is_too_large = True
                return
            self._seen.add(child)
            self.waiting.append(child)
