"""Explains failed waits in a trace built from dumps, which do not say how a rank ended."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.absences import AbsenceChecker
from emulator.diagnosis.checkers.deadlocks import find_deadlock
from emulator.diagnosis.checkers.mismatches import advice_on_ddp
from emulator.diagnosis.findings import MOST_ALIKE, Blame, Finding, Row, fold, minority, partition
from emulator.diagnosis.history import History
from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.operations import OPERATIONS, POINT_TO_POINT
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call
from emulator.model.trace.waits import NoProgress, RankWait, Status

_STOPPED_ADVICE = (
    "Look at {}: it may be stuck on its GPU, its data or a lock, be in a call that is not "
    "recorded, or have left the loop early."
)
_OVERTAKEN_ADVICE = (
    "Look at the log and the GPU of {}. After a CUDA error, a rank no longer sees its calls end."
)
_DEAD_ADVICE = "A rank that is killed or frozen writes none. Look at its log and its node."
_BRANCH_ADVICE = "Look for a branch or a loop that only some ranks take."


def explain_by_dumps(graph: WaitGraph) -> Finding | None:
    sinks, late, waits = graph.sinks(), graph.late_arrivals(), graph.waits
    missing = [rank for rank in sinks if graph.history.trace.ends[rank].status is Status.KILLED]
    silent = [rank for rank in sinks if rank in waits and waits[rank].subject is NoProgress.SILENT]
    # A dump can be missing for many reasons, so a few silent ranks outweigh many missing dumps.
    # And no rank falls behind its peers because another has died.
    has_fallen_behind = any(_overtaken_in(graph.history, rank) for rank in silent)
    if missing and not (0 < len(silent) < len(missing) or has_fallen_behind):
        return _silent_or_dead(graph, silent, missing) or _absent(
            "died", "left no dump", graph, missing, _DEAD_ADVICE, silent
        )
    if silent:
        return _silent(graph, silent)
    if deadlock := find_deadlock(graph):
        return deadlock
    if late and late.keys() >= set(sinks):
        return AbsenceChecker(graph).explain()
    if unknown := [rank for rank in sinks if rank not in waits and rank not in late]:
        advice = "All that have a dump had come. Find the other dumps, or those ranks' logs."
        return _absent("never-arrived", "[has|have] no usable dump", graph, unknown, advice)
    return _all_came(graph, [rank for rank in sinks if rank in graph.failed])


def _first_to_wait(graph: WaitGraph, awaited: Collection[int]) -> list[RankWait]:
    """Returns the waits in the operation that lacks most of these ranks, the earliest of a tie."""
    waits = [graph.waits[rank] for rank in graph.waiting_for(awaited)]
    waits.sort(key=lambda wait: wait.since)
    operations = partition(waits, lambda wait: graph.needs[wait.rank].key)
    ranks = set(awaited)
    return max(
        operations, key=lambda same: len(ranks.intersection(graph.needs[same[0].rank].absent))
    )


def _while_clause(graph: WaitGraph, waits: list[RankWait], blamed: Collection[int]) -> str:
    awaited = graph.needs[waits[0].rank].absent.keys() & blamed
    them = "it" if len(blamed) == 1 else "them"
    whom = wording.ranks(awaited) if len(awaited) < len(blamed) else them
    waiting = f"wait[s] for {whom} {wording.awaited(waits[0])}"
    return f"while {wording.with_subject([wait.rank for wait in waits], waiting)}"


def _rows(graph: WaitGraph, first: list[RankWait], absent: tuple[Row, ...] = ()) -> tuple[Row, ...]:
    """Returns rows for the first waits, then those for the absent ranks, then the other waits."""
    named = {wait.rank for wait in first}
    others = [wait for rank, wait in graph.failed.items() if rank not in named]
    first = sorted(first, key=lambda wait: wait.rank)
    return wording.rows(first) + absent + wording.rows(others, _describe_briefly(others))


def _describe_briefly(waits: list[RankWait]) -> Callable[[RankWait, int], str]:
    """Many ranks that wait in several groups of one name get the name, without the members."""
    groups = [wait.subject.group for wait in waits if isinstance(wait.subject, Call)]
    names = Counter(group.dimension for group in set(groups) if group.dimension)

    def describe(wait: RankWait, alike: int) -> str:
        if isinstance(call := wait.subject, Call) and len(waits) > MOST_ALIKE:
            namesakes = names[call.group.dimension or ""]
            alike = max(alike, namesakes if namesakes > 1 else 0)
        return wording.activity(wait, alike)

    return describe


def _absent(
    code: str,
    what: str,
    graph: WaitGraph,
    ranks: list[int],
    advice: str,
    silent: Collection[int] = (),
) -> Finding:
    first = _first_to_wait(graph, ranks)
    message = f"{wording.with_subject(ranks, what)}, {_while_clause(graph, first, ranks)}"
    rows = _rows(graph, first, fold(_last_call(graph.waits[rank]) for rank in silent))
    return Finding(code, message, rows, advice, tuple(ranks), graph.time)


def _silent(graph: WaitGraph, silent: list[int]) -> Finding:
    first = _first_to_wait(graph, silent)
    idle = {rank for rank, wait in graph.waits.items() if wait.subject is NoProgress.SILENT}
    overtaken = {rank: it for rank in idle if (it := _overtaken_in(graph.history, rank))}
    if len(silent) >= len(graph.failed) and not overtaken:
        silent = sorted(graph.needs[first[0].rank].absent.keys() & silent)
        blame = minority([[wait.rank for wait in first], silent])
    else:
        silent = sorted({*silent, *overtaken, *_needed_later(graph.history, idle)})
        blame = Blame(tuple(silent), True)
    code, advice = "stalled", _STOPPED_ADVICE.format(wording.ranks(silent[:1]))
    if blame.culprits != tuple(silent):
        call = first[0].subject
        assert isinstance(call, Call)
        branch = advice_on_ddp(call) or _BRANCH_ADVICE
        code, advice = "left-early", branch if blame.is_certain else f"{advice} {branch}"
    what = "made no further call"
    if overtaken:
        what, advice = "stopped", _OVERTAKEN_ADVICE.format(wording.ranks(overtaken))
    last = fold(
        _unfinished_call(graph.history, overtaken[rank])
        if rank in overtaken
        else _last_call(graph.waits[rank])
        for rank in silent
    )
    message = f"{wording.ranks(silent)} {what} {_while_clause(graph, first, silent)}"
    rows = _rows(graph, first, last)
    return Finding(code, message + blame.doubt, rows, advice, blame.culprits, graph.time)


def _stopped_in_a_loop(graph: WaitGraph, silent: list[int]) -> bool:
    """Whether silent ranks are a minority in a collective on NCCL that they have made twice.

    They have then made their connections, and a wait for a dead rank would be in their dumps.
    """
    waits = (graph.waits[rank] for rank in graph.waiting_for(silent))
    for same in partition(waits, lambda wait: graph.needs[wait.rank].key):
        call, absent = same[0].subject, graph.needs[same[0].rank].absent.keys() & silent
        if not (isinstance(call, Call) and call.group.traits.uses_streams):
            continue
        if len(same) > len(absent) and _is_a_repeat(graph.history, call, min(absent)):
            return True
    return False


def _is_a_repeat(history: History, call: Call, rank: int) -> bool:
    """A dump that has lost the group's first call is of a job that is well under way."""
    earlier = [it for it in history.calls[rank] if it.group is call.group]
    has_lost_the_start = call.seq > 1 and all(it.seq > 1 for it in earlier)
    alike = [(it.signature, it.site.frames) for it in earlier]
    return has_lost_the_start or alike.count((call.signature, call.site.frames)) > 1


def _silent_or_dead(graph: WaitGraph, silent: list[int], missing: list[int]) -> Finding | None:
    """Names both, since a missing file may just not have been collected."""
    if not _stopped_in_a_loop(graph, silent) or (found := _silent(graph, silent)).code != "stalled":
        return None
    alive = wording.with_subject(missing, "[is|are] alive")
    return replace(
        found,
        message=f"{found.message}; {wording.ranks(missing)} left no dump, and may be the cause",
        advice=f"{found.advice} Find out whether {alive}.",
        culprits=tuple(sorted({*found.culprits, *missing})),
    )


def _overtaken_in(history: History, rank: int) -> Call | None:
    """Returns the rank's first unfinished collective that another member has finished."""
    for call in history.calls[rank]:
        kind = call.signature.kind
        needs_all = kind not in POINT_TO_POINT and OPERATIONS[kind].root is None
        if call.started is None and needs_all and _finished_by(history, call):
            return call
    return None


def _finished_by(history: History, call: Call) -> list[int]:
    return [rank for rank, other in history.round_of(call).items() if other.ended is not None]


def _needed_later(history: History, idle: set[int]) -> set[int]:
    """Returns the idle ranks that queued calls will wait for, once the calls ahead have ended."""
    queued = [call for call in history.trace.calls if call.started is None]
    messages = (call for call in queued if call.signature.kind in POINT_TO_POINT)
    found = idle & {call.peer for call in messages if call.partner is None}
    last = {call.group: call.seq for call in queued if call.signature.kind not in POINT_TO_POINT}
    for group, seq in last.items():
        for rank in idle.intersection(group.members):
            made = (call for call in history.calls[rank] if call.group is group)
            if all(call.seq < seq or call.signature.kind in POINT_TO_POINT for call in made):
                found.add(rank)
    return found


def _unfinished_call(history: History, call: Call) -> tuple[int, str, CallSite]:
    others = wording.with_subject(_finished_by(history, call), "[has|have] finished")
    return call.rank, f"never saw the end of {wording.place(call)}, which {others}", call.site


def _last_call(wait: RankWait) -> tuple[int, str, CallSite]:
    where = "; the last was at" if wait.site.frames else ""
    return wait.rank, wording.activity(wait) + where, wait.site


def _all_came(graph: WaitGraph, stuck: list[int]) -> Finding:
    stuck = stuck or list(graph.failed)
    first = partition((graph.failed[rank] for rank in stuck), wording.awaited)[0]
    message = f"{wording.waiting([wait.rank for wait in first], first[0])}, though all have come"
    if len(stuck) == len(graph.failed):
        message += "; the dumps can't tell which is at fault"
    advice = (
        "The calls agree in all that is recorded, which leaves out roots, reduce ops and splits. "
        "Check those, and then the network and the GPUs of these ranks."
    )
    return Finding("link-down", message, _rows(graph, first), advice, tuple(stuck), graph.time)
