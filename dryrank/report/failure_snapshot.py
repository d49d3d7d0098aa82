"""Where a run went wrong, in a form that can be drawn: who waited for whom, and since when."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.crashes import ending
from emulator.diagnosis.findings import CODES, Finding, Verdict, partition
from emulator.diagnosis.history import History
from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.operations import POINT_TO_POINT
from emulator.model.source import Site
from emulator.model.trace.records import Call, Status, Trace, Wait, WaitSnapshot

MOST_NODES = 16
_OF_CYCLES = ("deadlock", "group-mismatch")
_FARTHEST = 4  # in a graph that must be folded, ranks farther from the cause count as this far


class Node(NamedTuple):
    ranks: list[int]
    text: str
    site: Site
    since: int | None  # None for ranks that are in no wait
    is_in_a_call: bool
    waits_for: list[int]  # indexes of nodes
    is_on_a_cycle: bool = False  # a folded chain of waits can look like one too


class Divergence(NamedTuple):
    time: int
    call: Call | None = None


class FailureSnapshot(NamedTuple):
    time: int
    nodes: list[Node]
    divergence: Divergence
    calls: set[Call]  # those that ranks wait in


def find_standstill(trace: Trace, cause: Finding) -> FailureSnapshot:
    history = History(trace)
    graph = _graph(history, cause)
    divergence = _back_to_a_slip(history, cause, _divergence(trace, graph, cause))
    if graph is None:
        return FailureSnapshot(cause.time, [], divergence, set())
    calls = {wait.subject for wait in graph.waits.values() if isinstance(wait.subject, Call)}
    return FailureSnapshot(graph.time, _nodes(history, graph, cause), divergence, calls)


def _graph(history: History, cause: Finding) -> WaitGraph | None:
    """At the first wait that failed of this cause, or else when the waiting ranks were ended."""
    trace = history.trace
    if CODES[cause.code] is Verdict.RACE:
        return None
    later = [it for it in trace.failures if cause.time <= it.impasse.time <= trace.duration]
    if later:
        impasse = min(later, key=lambda it: it.impasse.time).impasse
        return WaitGraph(history, impasse, [it.wait for it in later if it.impasse is impasse])
    waits = {rank: end.wait for rank, end in trace.ends.items() if end.wait and not end.fault}
    return (
        WaitGraph(history, WaitSnapshot(trace.duration, waits), waits.values()) if waits else None
    )


def _divergence(trace: Trace, graph: WaitGraph | None, cause: Finding) -> Divergence:
    verdict, blamed = CODES[cause.code], set(cause.culprits)
    if verdict is Verdict.MISMATCH and (odd := _odd_call(trace, cause.time, blamed)):
        return Divergence(odd.arrival or odd.posted, odd)
    # Dumps do not say when a rank died, only since when others have waited for it.
    if graph is None or not (trace.is_imported or verdict in (Verdict.HANG, Verdict.TIMEOUT)):
        return Divergence(min(cause.time, trace.duration))
    needs = {need.key: need for need in graph.needs.values()}
    direct = {key for key, need in needs.items() if not blamed.isdisjoint(need.absent)}
    waits = [graph.waits[rank] for rank, need in graph.needs.items() if need.key in direct]
    waits += [graph.waits[rank] for knot in _knots(graph) for rank in knot]
    waits = waits or [graph.waits[rank] for rank in graph.needs] or list(graph.failed.values())
    first = min(waits, key=_beginning)
    return Divergence(_beginning(first), first.subject if isinstance(first.subject, Call) else None)


def _back_to_a_slip(history: History, cause: Finding, noticed: Divergence) -> Divergence:
    """Ranks may have been out of step for a while, and then the finding says so."""
    call = noticed.call
    if call is None or call.signature.kind in POINT_TO_POINT:
        return noticed
    if CODES[cause.code] is not Verdict.MISMATCH and cause.code != "left-early":
        return noticed
    slip = history.slip(call.group, call.seq)
    first = next((it for it in slip if it.rank in cause.culprits), None)
    return noticed if first is None else Divergence(first.arrival or first.posted, first)


def _beginning(wait: Wait) -> int:
    call = wait.subject
    return (call.arrival or call.posted) if isinstance(call, Call) else wait.since


def _odd_call(trace: Trace, time: int, blamed: set[int]) -> Call | None:
    """A host that runs ahead posts many calls at one time. It is the one that others contradict."""
    suspects = [call for call in trace.calls if call.posted == time and call.rank in blamed]
    places = {(c.group, c.seq): c for c in suspects if c.signature.kind not in POINT_TO_POINT}
    for call in trace.calls:
        suspect = places.get((call.group, call.seq))
        is_collective = suspect is not None and call.signature.kind not in POINT_TO_POINT
        if suspect and is_collective and call.signature != suspect.signature:
            return suspect
    return next((call for call in suspects if call.partner is not None), None)


def _nodes(history: History, graph: WaitGraph, cause: Finding) -> list[Node]:
    states = _States(history, graph, set(cause.culprits))
    waiters: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank, need in graph.needs.items():
        if states.wait(rank):
            waiters[need.key].append(rank)
    absent = {key: graph.needs[ranks[0]].absent for key, ranks in waiters.items()}
    knots = _knots(graph)
    awaited = (rank for ranks in (*absent.values(), *knots) for rank in ranks)
    involved = sorted({*cause.culprits, *graph.needs, *graph.failed, *awaited})
    classes, is_exact = _classes(involved, states, _distances(involved, waiters, absent))
    index = {rank: number for number, ranks in enumerate(classes) for rank in ranks}
    edges: defaultdict[int, set[int]] = defaultdict(set)
    for key, ranks in waiters.items():
        targets = {index[rank] for rank in absent[key]}
        for source in {index[rank] for rank in ranks}:
            edges[source] |= targets
    for parties in ({index[rank] for rank in knot if states.wait(rank)} for knot in knots):
        for source in parties:
            edges[source] |= parties - {source}
    cycles = [*knots, graph.deadlocked() if cause.code in _OF_CYCLES else []]
    cyclic = {index[rank] for ranks in cycles for rank in ranks if rank in index}
    return [
        states.node(it, is_exact, sorted(edges[n]))._replace(is_on_a_cycle=n in cyclic)
        for n, it in enumerate(classes)
    ]


def _knots(graph: WaitGraph) -> list[list[int]]:
    """Ranks in an operation that failed though all had come: they disagree, or are cut off."""
    meetings: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank, wait in graph.waits.items():
        if isinstance(call := wait.subject, Call) and rank not in graph.needs:
            is_message = call.signature.kind in POINT_TO_POINT
            key = frozenset((call, call.partner)) if is_message else (call.group, call.seq)
            meetings[key].append(rank)
    return [ranks for ranks in meetings.values() if any(rank in graph.failed for rank in ranks)]


def _distances(
    ranks: list[int], waiters: dict[Hashable, list[int]], absent: Mapping[Hashable, Iterable[int]]
) -> dict[int, int]:
    """In waits, from the ranks that wait for nobody. Those on a cycle may have none."""
    wanted: defaultdict[int, list[Hashable]] = defaultdict(list)
    for key, lacking in absent.items():
        for rank in lacking:
            wanted[rank].append(key)
    waiting = {rank for alike in waiters.values() for rank in alike}
    layer, unmet = [rank for rank in ranks if rank not in waiting], dict(waiters)
    distances: dict[int, int] = {}
    for distance in range(_FARTHEST):
        distances |= dict.fromkeys(layer, distance)
        layer = [r for rank in layer for key in wanted.get(rank, ()) for r in unmet.pop(key, ())]
    return distances


def _classes(
    ranks: list[int], states: _States, distances: dict[int, int]
) -> tuple[list[list[int]], bool]:
    """And whether the ranks of each also agree on their arguments, peers and groups."""
    alike = partition(
        ranks, lambda rank: (distances.get(rank), rank in states.culprits, states.roughly(rank))
    )
    if len(alike) > MOST_NODES:
        alike.sort(key=lambda it: distances.get(it[0], _FARTHEST))
        rest = sorted(rank for it in alike[MOST_NODES - 1 :] for rank in it)
        return [*alike[: MOST_NODES - 1], rest], False
    exactly = [it for ranks in alike for it in partition(ranks, states.exactly)]
    return (exactly, True) if len(exactly) <= MOST_NODES else (alike, False)


class _States:
    """What each rank was doing."""

    def __init__(self, history: History, graph: WaitGraph, culprits: set[int]) -> None:
        self.culprits = culprits
        self._history = history
        self._graph = graph

    def wait(self, rank: int) -> Wait | None:
        end = self._history.trace.ends[rank]
        is_dead = end.fault is not None and end.time <= self._graph.time
        return None if is_dead else self._graph.waits.get(rank)

    def _otherwise(self, rank: int) -> tuple[str, Site]:
        end = self._history.trace.ends[rank]
        if end.time > self._graph.time:
            return "[is|are] busy", Site()
        if end.error is not None:
            return ending(end.error), Site(end.error.frames)
        if end.status is Status.FINISHED:
            return "finished", Site()
        return "left no dump" if self._history.trace.is_imported else "[is|are] gone", Site()

    def roughly(self, rank: int) -> Hashable:
        if (wait := self.wait(rank)) is None:
            return self._otherwise(rank)
        call = wait.subject
        kind = call.signature.kind if isinstance(call, Call) else type(call).__name__
        return kind, wait.site.frames

    def exactly(self, rank: int) -> Hashable:
        if (wait := self.wait(rank)) is None:
            return None
        call = wait.subject
        if not isinstance(call, Call):
            return wording.doing(wait)
        return call.group, call.signature, call.signature.kind in POINT_TO_POINT or call.seq

    def node(self, ranks: list[int], is_exact: bool, waits_for: list[int]) -> Node:
        wait = self.wait(ranks[0])
        if not is_exact and len(set(map(self.roughly, ranks))) > 1:
            return Node(ranks, "are in various other places", Site(), None, False, waits_for)
        if wait is None:
            text, site = self._otherwise(ranks[0])
            return Node(ranks, wording.agree(text, len(ranks)), site, None, False, waits_for)
        call, text = wait.subject, wording.doing(wait)
        if not is_exact and len(set(map(self.exactly, ranks))) > 1:
            text = self._in_general(ranks)
        text = wording.agree(text, len(ranks))
        return Node(ranks, text, wait.site, wait.since, isinstance(call, Call), waits_for)

    def _in_general(self, ranks: list[int]) -> str:
        """For ranks at one line whose arguments, peers or groups differ."""
        subjects = [self._graph.waits[rank].subject for rank in ranks]
        if not (calls := [it for it in subjects if isinstance(it, Call)]):
            return "wait here, for different things"
        first, groups = calls[0], len({call.group for call in calls})
        if first.signature.kind in POINT_TO_POINT:
            return f"wait in {wording.name(first)}, each for its own peer"
        kind = f"{first.group.dimension} group" if first.group.dimension else "group"
        where = wording.count(groups, kind) if groups > 1 else wording.group(first.group)
        return f"wait in {wording.name(first)} on {where}"
