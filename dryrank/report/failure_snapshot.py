"""The moment at which a run went wrong, for drawing: who waited for whom, and since when."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from dryrank.report.cut_links import CutWait, cut_waits
from dryrank.report.records import to_spans
from dryrank.report.schema import DivergenceRecord, WaitGraphRecord, WaitNode
from emulator.diagnosis import wording
from emulator.diagnosis.checkers.crashes import ending
from emulator.diagnosis.findings import CODES, Finding, Verdict, partition
from emulator.diagnosis.history import History
from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.operations import POINT_TO_POINT
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import NoProgress, RankWait, Status, WaitSnapshot
from emulator.model.units import to_seconds

MAX_NODES = 16
_CYCLE_CODES = ("deadlock", "group-mismatch")
_MAX_DISTANCE = 4  # in a graph that must be folded, ranks farther from the cause count as this far

SiteIndex = Callable[[CallSite], int]


class DivergencePoint(NamedTuple):
    time: int
    call: Call | None = None


class FailureSnapshot:
    def __init__(
        self, trace: Trace, cause: Finding, index_of: SiteIndex, names: Mapping[Group, str]
    ) -> None:
        history = History(trace)
        graph = _wait_graph(history, cause)
        time, call = _first_out_of_step(history, cause, _divergence(trace, graph, cause))
        self.divergence = DivergenceRecord(to_seconds(time), None, None)
        if call is not None and call.signature.kind not in POINT_TO_POINT:
            self.divergence = DivergenceRecord(to_seconds(time), call.group.id, call.seq)
        nodes = _nodes(history, graph, cause, index_of, names) if graph else []
        self.waits = WaitGraphRecord(to_seconds(graph.time), nodes) if graph and nodes else None
        self._diverging = call and (call.group, call.seq)
        subjects = (wait.subject for wait in graph.waits.values()) if graph else ()
        self._awaited = {subject for subject in subjects if isinstance(subject, Call)}

    def involves(self, call: Call) -> bool:
        return call in self._awaited or (call.group, call.seq) == self._diverging


def _wait_graph(history: History, cause: Finding) -> WaitGraph | None:
    """Takes the first wait that failed after the cause, or else the waits at the end of the run."""
    trace = history.trace
    if CODES[cause.code] is Verdict.RACE:
        return None
    later = [f for f in trace.failures if cause.time <= f.snapshot.time <= trace.duration]
    if later:
        first = min(later, key=lambda failure: failure.snapshot.time).snapshot
        return WaitGraph(history, first, [f.wait for f in later if f.snapshot is first])
    waits = {rank: end.wait for rank, end in trace.ends.items() if end.wait and not end.fault}
    if not waits:
        return None
    return WaitGraph(history, WaitSnapshot(trace.duration, waits), waits.values())


def _divergence(trace: Trace, graph: WaitGraph | None, cause: Finding) -> DivergencePoint:
    verdict, culprits = CODES[cause.code], set(cause.culprits)
    if verdict is Verdict.MISMATCH and (call := _mismatched_call(trace, cause.time, culprits)):
        return DivergencePoint(call.arrival or call.posted, call)
    # Dumps do not say when a rank died, only since when others have waited for it.
    if graph is None or not (trace.is_imported or verdict in (Verdict.HANG, Verdict.TIMEOUT)):
        return DivergencePoint(min(cause.time, trace.duration))
    needs = {need.key: need for need in graph.needs.values()}
    on_culprits = {key for key, need in needs.items() if not culprits.isdisjoint(need.absent)}
    waits = [graph.waits[rank] for rank, need in graph.needs.items() if need.key in on_culprits]
    waits += [graph.waits[rank] for ranks in _failed_together(graph) for rank in ranks]
    waits = waits or [graph.waits[rank] for rank in graph.needs] or list(graph.failed.values())
    if trace.is_imported:  # as in its headline
        lacking = {rank: len(culprits & need.absent.keys()) for rank, need in graph.needs.items()}
        most = max(lacking.get(wait.rank, 0) for wait in waits)
        waits = [wait for wait in waits if lacking.get(wait.rank, 0) == most]
    first = min(waits, key=_start_of)
    return DivergencePoint(
        _start_of(first), first.subject if isinstance(first.subject, Call) else None
    )


def _first_out_of_step(
    history: History, cause: Finding, noticed: DivergencePoint
) -> DivergencePoint:
    """Ranks may have been out of step for several collectives before anything failed."""
    call = noticed.call
    if call is None or call.signature.kind in POINT_TO_POINT:
        return noticed
    if CODES[cause.code] is not Verdict.MISMATCH and cause.code != "left-early":
        return noticed
    out_of_step = history.first_misalignment(call.group, call.seq)
    first = next((other for other in out_of_step if other.rank in cause.culprits), None)
    return noticed if first is None else DivergencePoint(first.arrival or first.posted, first)


def _start_of(wait: RankWait) -> int:
    call = wait.subject
    return (call.arrival or call.posted) if isinstance(call, Call) else wait.since


def _mismatched_call(trace: Trace, time: int, culprits: set[int]) -> Call | None:
    """Of the calls that culprits posted at this time, returns one that its peers contradict."""
    suspects = [call for call in trace.calls if call.posted == time and call.rank in culprits]
    places = {(c.group, c.seq): c for c in suspects if c.signature.kind not in POINT_TO_POINT}
    for call in trace.calls:
        suspect = places.get((call.group, call.seq))
        is_collective = suspect is not None and call.signature.kind not in POINT_TO_POINT
        if suspect and is_collective and call.signature != suspect.signature:
            return suspect
    return next((call for call in suspects if call.partner is not None), None)


def _nodes(
    history: History,
    graph: WaitGraph,
    cause: Finding,
    index_of: SiteIndex,
    names: Mapping[Group, str],
) -> list[WaitNode]:
    states = _RankStates(history, graph, set(cause.culprits), names)
    waiters: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank, need in graph.needs.items():
        if states.wait(rank):
            waiters[need.key].append(rank)
    absent = {key: graph.needs[ranks[0]].absent for key, ranks in waiters.items()}
    failed_sets, cuts = _failed_together(graph), cut_waits(graph)
    awaited = itertools.chain(*absent.values(), *failed_sets, *(cut.beyond for cut in cuts))
    waiting = (rank for rank, it in graph.waits.items() if not isinstance(it.subject, NoProgress))
    involved = sorted({*cause.culprits, *waiting, *graph.needs, *graph.failed, *awaited})
    cut_off = {rank for cut in cuts if cut.is_on_the_hit_side for rank in cut.waiting}
    classes, is_exact = _classes(involved, states, _distances(involved, waiters, absent), cut_off)
    index = {rank: number for number, ranks in enumerate(classes) for rank in ranks}
    edges: defaultdict[int, set[int]] = defaultdict(set)
    for key, ranks in waiters.items():
        targets = {index[rank] for rank in absent[key]}
        for source in {index[rank] for rank in ranks}:
            edges[source] |= targets
    for members in ({index[rank] for rank in ranks if states.wait(rank)} for ranks in failed_sets):
        for source in members:
            edges[source] |= members - {source}
    cut_edges = _cut_edges(cuts, index)
    cycles = [*failed_sets, graph.deadlocked() if cause.code in _CYCLE_CODES else []]
    # The edges don't show which nodes are on a cycle: a folded chain also has a loop.
    cyclic = {index[rank] for ranks in cycles for rank in ranks if rank in index}
    nodes = []
    for n, ranks in enumerate(classes):
        text, site, wait = states.describe(ranks, is_exact)
        since = None if wait is None else to_seconds(wait.since)
        in_call = wait is not None and isinstance(wait.subject, Call)
        links = sorted(edges[n] | cut_edges[n]), n in cyclic, sorted(cut_edges[n])
        nodes.append(WaitNode(to_spans(ranks), text, index_of(site), since, in_call, *links))
    return nodes


def _cut_edges(cuts: list[CutWait], index: dict[int, int]) -> defaultdict[int, set[int]]:
    """A node only points to itself if the link lies between its own ranks and no others."""
    edges: defaultdict[int, set[int]] = defaultdict(set)
    for cut in cuts:
        targets = {index[rank] for rank in cut.beyond}
        for source in {index[rank] for rank in cut.waiting}:
            edges[source] |= targets - {source} or targets
    return edges


def _failed_together(graph: WaitGraph) -> list[list[int]]:
    """Returns the ranks of each operation that failed with none absent, as in a mismatch."""
    by_operation: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank, wait in graph.waits.items():
        if isinstance(call := wait.subject, Call) and rank not in graph.needs:
            is_message = call.signature.kind in POINT_TO_POINT
            key = frozenset((call, call.partner)) if is_message else (call.group, call.seq)
            by_operation[key].append(rank)
    return [ranks for ranks in by_operation.values() if any(rank in graph.failed for rank in ranks)]


def _distances(
    ranks: list[int], waiters: dict[Hashable, list[int]], absent: Mapping[Hashable, Iterable[int]]
) -> dict[int, int]:
    """Counts the edges to a rank that waits for nobody. Ranks on a cycle may have no distance."""
    needed_by: defaultdict[int, list[Hashable]] = defaultdict(list)
    for key, absent_ranks in absent.items():
        for rank in absent_ranks:
            needed_by[rank].append(key)
    waiting = {rank for alike in waiters.values() for rank in alike}
    layer, unvisited = [rank for rank in ranks if rank not in waiting], dict(waiters)
    distances: dict[int, int] = {}
    for distance in range(_MAX_DISTANCE):
        distances |= dict.fromkeys(layer, distance)
        keys = [key for rank in layer for key in needed_by.get(rank, ())]
        layer = [waiter for key in keys for waiter in unvisited.pop(key, ())]
    return distances


def _classes(
    ranks: list[int], states: _RankStates, distances: dict[int, int], cut_off: set[int]
) -> tuple[list[list[int]], bool]:
    """Returns each node's ranks, and whether they also agree on arguments, peers and groups."""
    alike = partition(
        ranks,
        lambda rank: (
            distances.get(rank),
            rank in states.culprits,
            rank in cut_off,
            states.coarse_key(rank),
        ),
    )
    if len(alike) > MAX_NODES:
        alike.sort(key=lambda members: distances.get(members[0], _MAX_DISTANCE))
        rest = sorted(rank for members in alike[MAX_NODES - 1 :] for rank in members)
        return [*alike[: MAX_NODES - 1], rest], False
    exact = [part for members in alike for part in partition(members, states.exact_key)]
    return (exact, True) if len(exact) <= MAX_NODES else (alike, False)


class _RankStates:
    """What each rank was doing."""

    def __init__(
        self, history: History, graph: WaitGraph, culprits: set[int], names: Mapping[Group, str]
    ) -> None:
        self.culprits = culprits
        self._names = names
        self._history = history
        self._graph = graph

    def wait(self, rank: int) -> RankWait | None:
        end = self._history.trace.ends[rank]
        is_dead = end.fault is not None and end.time <= self._graph.time
        return None if is_dead else self._graph.waits.get(rank)

    def _state_outside_a_wait(self, rank: int) -> tuple[str, CallSite]:
        end = self._history.trace.ends[rank]
        if end.time > self._graph.time:
            return "[is|are] busy", CallSite()
        if end.error is not None:
            return ending(end.error), CallSite(end.error.frames)
        if end.status is Status.FINISHED:
            return "finished", CallSite()
        return "left no dump" if self._history.trace.is_imported else "[is|are] gone", CallSite()

    def coarse_key(self, rank: int) -> Hashable:
        if (wait := self.wait(rank)) is None:
            return self._state_outside_a_wait(rank)
        call = wait.subject
        kind = call.signature.kind if isinstance(call, Call) else type(call).__name__
        return kind, wait.site.frames

    def exact_key(self, rank: int) -> Hashable:
        if (wait := self.wait(rank)) is None:
            return None
        call = wait.subject
        if not isinstance(call, Call):
            return wording.activity(wait)
        return call.group, call.signature, call.signature.kind in POINT_TO_POINT or call.seq

    def describe(self, ranks: list[int], is_exact: bool) -> tuple[str, CallSite, RankWait | None]:
        """Returns what the ranks of a node do, where, and the wait that stands for theirs."""
        if not is_exact and len(set(map(self.coarse_key, ranks))) > 1:
            return "are in various other places", CallSite(), None
        if (wait := self.wait(ranks[0])) is None:
            text, site = self._state_outside_a_wait(ranks[0])
        elif not is_exact and len(set(map(self.exact_key, ranks))) > 1:
            text, site = self._describe_loosely(ranks), wait.site
        elif wait.subject is NoProgress.SILENT and self._has_pending_calls(ranks[0]):
            text, site = "stopped, with calls pending", wait.site
        else:
            text, site = wording.activity(wait), wait.site
        if wait and isinstance(wait.subject, Call):
            text = self._with_name(text, wait.subject.group)
        return wording.conjugate(text, len(ranks)), site, wait

    def _has_pending_calls(self, rank: int) -> bool:
        return any(call.ended is None for call in self._history.calls[rank])

    def _with_name(self, text: str, group: Group) -> str:
        """A diagnosis names a group only if another has the same members."""
        if group.label or group.dimension or group not in self._names:
            return text
        return text.replace(wording.group(group), f"{wording.group(group)} ({self._names[group]})")

    def _describe_loosely(self, ranks: list[int]) -> str:
        """Describes ranks at one line whose arguments, peers or groups differ."""
        subjects = [self._graph.waits[rank].subject for rank in ranks]
        if not (calls := [subject for subject in subjects if isinstance(subject, Call)]):
            return "wait here, for different things"
        first, groups = calls[0], len({call.group for call in calls})
        if first.signature.kind in POINT_TO_POINT:
            return f"wait in {wording.name(first)}, each for its own peer"
        kind = f"{first.group.dimension} group" if first.group.dimension else "group"
        where = wording.count(groups, kind) if groups > 1 else wording.group(first.group)
        return f"wait in {wording.name(first)} on {where}"
