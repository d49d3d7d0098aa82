"""Finds threads that wait for each other, and threads that an exception has ended."""

from __future__ import annotations

from collections.abc import Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.crashes import summary
from emulator.diagnosis.findings import Finding, fold, partition
from emulator.diagnosis.history import History, reports
from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import ThreadFailed


def find_thread_deadlock(graph: WaitGraph) -> Finding | None:
    stuck = (graph.waits.get(rank) for rank in graph.sinks())
    waits = [wait for wait in stuck if wait and wait.on and wait.on.is_in_a_cycle]
    if not waits:
        return None
    ranks = [wait.rank for wait in waits]
    held_up = (graph.waits[rank] for rank in graph.needs)
    return Finding(
        "deadlock",
        f"threads of {wording.ranks(ranks)} wait for each other",
        wording.rows(waits) + wording.rows(held_up),
        "Take locks in the same order on every thread, and hold none while waiting for a thread.",
        tuple(ranks),
        graph.time,
    )


def find_failed_threads(history: History) -> Iterator[Finding]:
    """Leaves out the threads that a failed wait has ended, which has a finding of its own."""
    found = [
        (rank, time, failed)
        for rank, time, failed in history.events(ThreadFailed)
        if time <= history.trace.duration
        and not (rank in history.fatal_failures and _failed_in_a_wait(history, rank, failed))
    ]
    for same in partition(found, lambda it: (it[2].error.type, it[2].error.frames[:1])):
        ranks, (_, time, first) = sorted({rank for rank, _, _ in same}), same[0]
        yield Finding(
            "thread-exception",
            f"{summary(first.error)} ended the thread {first.thread!r} of {wording.ranks(ranks)}",
            fold(
                (rank, f"raised {it.error.type}", CallSite(it.error.frames, thread=it.thread))
                for rank, _, it in same
            ),
            "Python only prints such an exception. The rank goes on without the thread.",
            tuple(ranks),
            time,
            traceback=first.error.traceback,
        )


def _failed_in_a_wait(history: History, rank: int, failed: ThreadFailed) -> bool:
    return any(reports(failed.error, failure) for failure in history.failures[rank])
