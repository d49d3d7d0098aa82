"""Enumerating schedules by dynamic partial-order reduction (DPOR), with sleep sets.

Collectives, and messages between named ranks, give the same results in any order. A run therefore
has backtrack points only where two ranks access the same resource, such as a store key. In the
branch from such a point, the earlier turn sleeps until a conflicting turn has gone first.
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
from emulator.model.operations import OpKind
from emulator.model.trace.trace import Trace


class AccessKind(enum.Enum):
    READ = enum.auto()
    AWAIT = enum.auto()  # a read that first waits until there is a value
    COMMUTE = enum.auto()  # a write that commutes with others of this kind
    WRITE = enum.auto()

    def conflicts_with(self, other: AccessKind) -> bool:
        are_reads = {self, other} <= {AccessKind.READ, AccessKind.AWAIT}
        return not are_reads and (self is not other or self is AccessKind.WRITE)


Access = tuple[Hashable, AccessKind]  # a resource, and how a turn uses it

_STORE_ACCESSES = {
    **dict.fromkeys(["check", "queue_len"], AccessKind.READ),
    **dict.fromkeys(["get", "wait"], AccessKind.AWAIT),
    "barrier": AccessKind.COMMUTE,
}
_ALL_KEYS, _GROUPS, _PORTS = "all keys", "groups", "ports"
_WILDCARDS, _OVERLAPS = "wildcard receives", "calls beside a pending operation"


class Branch(NamedTuple):
    """A backtrack point: a rank's turn is put to sleep, or a choice takes another option."""

    step: int  # the number of turns and other choices before it
    rank: int = 0
    accesses: frozenset[Access] = frozenset()  # of the turn that sleeps
    pick: int = 0  # the option, for a choice that is not a turn


BranchPath = tuple[Branch, ...]


class BacktrackSet(NamedTuple):
    branches: list[Branch]
    gap: str | None  # why these branches may miss a behaviour of the program


class DporScheduler(RecordingScheduler):
    """Follows a path of branches, and collects the backtrack points of the run."""

    def __init__(self, lag: int, path: BranchPath) -> None:
        super().__init__(lag)
        self.add_observer(self._on_turn)
        self._planned_sleeps = {(b.step, b.rank): b.accesses for b in path if b.accesses}
        self._planned_picks = {branch.step: branch.pick for branch in path if branch.pick}
        self._sleep_set: dict[int, frozenset[Access]] = {}  # by rank
        self._step = 0
        # Set once a sleeping rank had to run first after all: another path covers the rest.
        self._is_redundant = False
        self._turns: list[tuple[Branch, bool]] = []  # each with whether it was redundant
        self._other_options: list[Branch] = []
        self._contention: Counter[Hashable] = Counter()  # uses that can make an order matter
        self._pending_ops: Counter[int] = Counter()  # by rank
        self._servers: set[int] = set()  # the ranks that serve a store
        self._now = 0
        self._last_store_use: dict[int, int] = {}  # a time, by rank
        self._first_store_close: dict[int, int] = {}  # a time, by serving rank
        self._gap: str | None = None

    def choose_rank(self, ready: list[int], may_wait: bool) -> int:
        for rank in ready:
            if accesses := self._planned_sleeps.pop((self._step, rank), None):
                self._sleep_set[rank] = accesses
        awake = next((i for i, rank in enumerate(ready) if rank not in self._sleep_set), None)
        if awake is None and may_wait:
            return len(ready)
        if awake is None:
            self._is_redundant = True
            self._sleep_set.clear()
        self._step += 1
        return awake or 0

    def choose_option(self, point: ChoicePoint, options: int) -> int:
        if point[0] is Topic.DELAY:
            return 0
        if point[0] is Topic.THREAD:
            self._gap = "a rank's threads are switched only at calls, waits and locks"
        step, self._step = self._step, self._step + 1
        if not self._is_redundant:
            self._other_options += [Branch(step, pick=pick) for pick in range(1, options)]
        return self._planned_picks.get(step, 0)

    def _on_turn(self, rank: int, reply: Reply, messages: Sequence[Message]) -> None:
        self._pending_ops[rank] -= sum(not done.is_interim for done in reply.completions)
        self._now = reply.now
        accesses = frozenset(a for message in messages for a in self._accesses(rank, message))
        if accesses:
            self._turns.append((Branch(self._step - 1, rank, accesses), self._is_redundant))
        for sleeper, own in list(self._sleep_set.items()):
            if any(a == b and kind.conflicts_with(k) for a, kind in own for b, k in accesses):
                del self._sleep_set[sleeper]

    def _accesses(self, rank: int, message: Message) -> Iterator[Access]:
        if isinstance(message, protocol.Post | protocol.StoreCall):
            self._contention[_OVERLAPS] += self._pending_ops[rank] > 0
        match message:
            case protocol.Post(signature=signature):
                self._pending_ops[rank] += 1
                if signature.kind is OpKind.SEND:
                    yield ("inbox", signature.peer, signature.tag), AccessKind.WRITE
                elif signature.kind is OpKind.RECV and signature.peer is None:
                    self._contention.update([("wildcards", signature.tag), _WILDCARDS])
            case protocol.StoreCall():
                if message.handle != protocol.RUN_STORE:
                    self._last_store_use[rank] = self._now
                yield from self._key_accesses(message)
            case protocol.JoinGroup(spec) | protocol.RegisterGroup(spec):
                self._contention[member := ("member", spec.prefix, spec.position)] += 1
                self._contention[_GROUPS] += self._contention[member] > 1
                yield _GROUPS, AccessKind.WRITE
            case protocol.Connect():
                yield _GROUPS, AccessKind.WRITE
            case protocol.OpenStore(is_server=True):
                yield _PORTS, AccessKind.WRITE if rank in self._servers else AccessKind.READ
                self._servers.add(rank)
            case protocol.OpenStore():
                yield _PORTS, AccessKind.READ
            case protocol.CloseStore() | protocol.Exit() if rank in self._servers:
                self._first_store_close.setdefault(rank, self._now)
                yield _PORTS, AccessKind.COMMUTE
            case protocol.Sleep() | protocol.Drop() if self._pending_ops[rank]:
                self._gap = "a rank polls, sleeps or lets go while an operation is in flight"

    def _key_accesses(self, call: protocol.StoreCall) -> Iterator[Access]:
        if not call.keys:
            yield _ALL_KEYS, AccessKind.READ
            return
        kind = _STORE_ACCESSES.get(call.verb, AccessKind.WRITE)
        for key in call.keys:
            self._contention["key", key] += kind is AccessKind.WRITE
            yield ("key", key), kind
        if kind in (AccessKind.WRITE, AccessKind.COMMUTE):
            yield _ALL_KEYS, AccessKind.COMMUTE

    def _order_matters(self, access: Access) -> bool:
        match access:
            case ("inbox", _, tag), _:
                return self._contention["wildcards", tag] > 0
            case ("key", _) as key, AccessKind.AWAIT:
                return self._contention[key] > 1  # a key that is written once has only one value
        return access[0] != _GROUPS or self._contention[_GROUPS] > 0

    def backtrack_set(self, trace: Trace) -> BacktrackSet:
        """Call it after the run. A turn is a backtrack point if a later turn conflicts with it."""
        later: defaultdict[Hashable, set[tuple[int, AccessKind]]] = defaultdict(set)
        branches = list(self._other_options)
        for turn, is_redundant in reversed(self._turns):
            accesses = frozenset(filter(self._order_matters, turn.accesses))
            if not is_redundant and any(
                rank != turn.rank and kind.conflicts_with(other)
                for resource, kind in accesses
                for rank, other in later[resource]
            ):
                branches.append(turn)
            for resource, kind in accesses:
                later[resource].add((turn.rank, kind))
        branches.sort(key=lambda branch: (branch.step, branch.pick))
        return BacktrackSet(branches, self._coverage_gap(trace))

    def _coverage_gap(self, trace: Trace) -> str | None:
        gaps = {
            "ranks block on each other outside torch.distributed": not trace.deterministic,
            "a wait fails or a fault fires": bool(trace.failures or trace.injections),
            "a rank would have to be held back for longer than the lag": self.ran_out_of_lag,
            # A turn is never split, though a real message can be overtaken by what follows it.
            "ranks go on while messages for a wildcard receive may be under way": (
                self._contention[_WILDCARDS] > 0 and self._contention[_OVERLAPS] > 0
            ),
            "a rank that falls behind could find a store's server gone": any(
                user != server and used + self._lag >= closed + LINGER
                for server, closed in self._first_store_close.items()
                for user, used in self._last_store_use.items()
            ),
        }
        return next((reason for reason, holds in gaps.items() if holds), self._gap)


class DporFrontier:
    """The paths that are still to be run, breadth first."""

    def __init__(self, max_paths: float, root: BacktrackSet) -> None:
        self.waiting: deque[BranchPath] = deque()
        self.gap: str | None = None
        self.is_too_large = False
        self._max_paths = max_paths
        self._seen: set[BranchPath] = {()}
        self.expand((), root)

    def expand(self, path: BranchPath, backtracks: BacktrackSet) -> None:
        """Queues a new path for each backtrack point of the run that followed `path`."""
        self.gap = self.gap or backtracks.gap
        for branch in backtracks.branches:
            # Several ranks may sleep at one step, but a choice has only one option.
            end = branch.step + 1 if branch.accesses else branch.step
            prefix = (earlier for earlier in path if earlier.step < end)
            child = tuple(sorted([*prefix, branch], key=lambda b: (b.step, b.rank)))
            if child in self._seen:
                continue
            if len(self._seen) >= self._max_paths:
                self.is_too_large = True
                return
            self._seen.add(child)
            self.waiting.append(child)
