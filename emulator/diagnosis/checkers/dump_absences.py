"""Explains failed waits in a trace built from dumps, which do not say how a rank ended."""

from __future__ import annotations

from collections.abc import Collection

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.absences import AbsenceChecker
from emulator.diagnosis.checkers.deadlocks import find_deadlock
from emulator.diagnosis.checkers.mismatches import advice_on_ddp
from emulator.diagnosis.findings import Blame, Finding, Row, fold, minority, partition
from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call
from emulator.model.trace.waits import NoProgress, RankWait, Status

_STOPPED_ADVICE = (
    "Look at {}: it may be stuck on its GPU, its data or a lock, be in a call that is not "
    "recorded, or have left the loop early."
)
_BRANCH_ADVICE = "Look for a branch or a loop that only some ranks take."


def explain_by_dumps(graph: WaitGraph) -> Finding | None:
    sinks, late, waits = graph.sinks(), graph.late_arrivals(), graph.waits
    missing = [rank for rank in sinks if graph.history.trace.ends[rank].status is Status.KILLED]
    silent = [rank for rank in sinks if rank in waits and waits[rank].subject is NoProgress.SILENT]
    # A dump can be missing for many reasons, so a few silent ranks outweigh many missing dumps.
    if missing and not 0 < len(silent) < len(missing):
        advice = "A rank that is killed or frozen writes none. Look at its log and its node."
        return _absent("died", "left no dump", graph, missing, advice)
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
    """Returns the waits in the earliest operation that lacks one of these ranks."""
    waits = [graph.waits[rank] for rank in graph.waiting_for(awaited)]
    waits.sort(key=lambda wait: wait.since)
    return partition(waits, lambda wait: graph.needs[wait.rank].key)[0]


def _while_clause(graph: WaitGraph, waits: list[RankWait], blamed: Collection[int]) -> str:
    awaited = graph.needs[waits[0].rank].absent.keys() & blamed
    them = "it" if len(blamed) == 1 else "them"
    whom = wording.ranks(awaited) if len(awaited) < len(blamed) else them
    waiting = f"wait[s] for {whom} {wording.awaited(waits[0])}"
    return f"while {wording.with_subject([wait.rank for wait in waits], waiting)}"


def _rows(graph: WaitGraph, first: list[RankWait], absent: tuple[Row, ...] = ()) -> tuple[Row, ...]:
    """Returns rows for the first waits, then those for the absent ranks, then the other waits."""
    named = {wait.rank for wait in first}
    others = (wait for rank, wait in graph.failed.items() if rank not in named)
    return wording.rows(first) + absent + wording.rows(others)


def _absent(code: str, what: str, graph: WaitGraph, ranks: list[int], advice: str) -> Finding:
    first = _first_to_wait(graph, ranks)
    message = f"{wording.with_subject(ranks, what)}, {_while_clause(graph, first, ranks)}"
    return Finding(code, message, _rows(graph, first), advice, tuple(ranks), graph.time)


def _silent(graph: WaitGraph, silent: list[int]) -> Finding:
    first = _first_to_wait(graph, silent)
    blame = Blame(tuple(silent), True)
    if len(silent) >= len(graph.failed):
        silent = sorted(graph.needs[first[0].rank].absent.keys() & silent)
        blame = minority([[wait.rank for wait in first], silent])
    code, advice = "stalled", _STOPPED_ADVICE.format(wording.ranks(silent[:1]))
    if blame.culprits != tuple(silent):
        call = first[0].subject
        assert isinstance(call, Call)
        branch = advice_on_ddp(call) or _BRANCH_ADVICE
        code, advice = "left-early", branch if blame.is_certain else f"{advice} {branch}"
    last = fold(_last_call(graph.waits[rank]) for rank in silent)
    message = f"{wording.ranks(silent)} made no further call {_while_clause(graph, first, silent)}"
    rows = _rows(graph, first, last)
    return Finding(code, message + blame.doubt, rows, advice, blame.culprits, graph.time)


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
