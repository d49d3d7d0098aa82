"""Finds the cause of each wait that timed out, lost its peer or could never end."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.absences import AbsenceChecker
from emulator.diagnosis.checkers.crashes import summary
from emulator.diagnosis.checkers.deadlocks import find_deadlock
from emulator.diagnosis.checkers.dump_absences import explain_by_dumps
from emulator.diagnosis.checkers.injected import explain_by_a_fault
from emulator.diagnosis.checkers.streams import explain_by_kernels
from emulator.diagnosis.checkers.threads import find_thread_deadlock
from emulator.diagnosis.disagreements import Awaited, Disagreement
from emulator.diagnosis.findings import Finding, Row, fold, partition
from emulator.diagnosis.history import History
from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.trace.rendezvous import KeyWait
from emulator.model.trace.waits import Failure, NoProgress, Status, WaitSubject

# A rank in one of these states is not waiting for any other rank.
_SELF_CONTAINED = {NoProgress.SLEEPING, NoProgress.COMPUTING, NoProgress.SPINNING}
_SELF_CONTAINED |= {NoProgress.FROZEN, NoProgress.OVERDUE}

_Hang = tuple[int, Finding]  # when its first wait began, and its cause


def explain_failed_waits(history: History, disagreements: list[Disagreement]) -> Iterator[Finding]:
    """Yields the cause of each failed wait, and then every disagreement's finding."""
    trace = history.trace
    fatal = {
        history.root_of(failure)
        for rank, failure in history.fatal_failures.items()
        if trace.ends[rank].status is not Status.KILLED
    }
    roots = [
        failure
        for failure in trace.failures
        if failure.snapshot.time <= trace.duration
        and history.root_of(failure) is failure
        and (failure in fatal or _was_survived(history, failure))
    ]
    # Whether each disagreement made a wait fail fatally. By id: a large finding is slow to hash.
    proved_fatal = {id(disagreement.finding): False for disagreement in disagreements}
    hangs: list[_Hang] = []
    # Ranks that time out one after another all find the same hang, which is explained only once.
    explained: set[WaitSubject] = set()
    can_skip = not any(map(_is_for_an_unset_key, roots))
    batches = partition(roots, lambda f: (f.snapshot, f in fatal, _is_for_an_unset_key(f)))
    for batch in batches:
        is_fatal = batch[0] in fatal
        if is_fatal and all(failure.wait.subject in explained for failure in batch):
            continue
        cause, covered = _explain(history, batch, disagreements)
        if is_fatal and can_skip and batch is not batches[-1]:
            explained.update(covered)
        if id(cause) in proved_fatal:
            proved_fatal[id(cause)] |= is_fatal
        elif cause is not None and not is_fatal:
            is_caught = batch[0].message is not None
            yield dataclasses.replace(cause, survived=is_caught, was_restarted=not is_caught)
        elif cause is not None:
            hangs.append((min(failure.wait.since for failure in batch), cause))
    later_errors = functools.cache(lambda: _errors_raised_afterwards(history))
    for finding in _independent(hangs):
        yield dataclasses.replace(finding, rows=finding.rows + later_errors())
    # Many groups may fail at the same time, each from a disagreement of its own.
    awaited = Awaited(root.wait.subject for root in roots if disagreements and root in fatal)
    for finding, explains, was_refused in disagreements:
        survived = was_refused and not proved_fatal[id(finding)] and not explains(awaited)
        yield dataclasses.replace(finding, rows=finding.rows + later_errors(), survived=survived)


def _was_survived(history: History, failure: Failure) -> bool:
    if failure.message is None and failure.wait.rank in history.trace.ended_on_purpose:
        return True  # only the launcher's restart has ended this wait
    return history.got_past(failure) and not _is_a_monitors_poll(failure)


def _is_a_monitors_poll(failure: Failure) -> bool:
    """A thread that watches for a key waits in short spells, and expects them to run out."""
    is_a_timeout = isinstance(failure.wait.subject, KeyWait) and failure.closed_by is None
    return is_a_timeout and failure.message is not None and failure.wait.site.thread is not None


def _is_for_an_unset_key(failure: Failure) -> bool:
    return isinstance(failure.wait.subject, KeyWait) and failure.wait.subject.set_by is None


def _independent(hangs: list[_Hang]) -> Iterator[Finding]:
    """Leaves out the hangs that only follow from another."""
    accounted_for: set[int] = set()
    for _, finding in hangs:
        if not _waits_for_stuck_ranks(finding, hangs):
            ranks = {rank for row in finding.rows for rank in row.ranks}
            if ranks.isdisjoint(accounted_for):
                yield finding
            accounted_for |= ranks


def _waits_for_stuck_ranks(finding: Finding, hangs: list[_Hang]) -> bool:
    """A key that nobody sets is only a symptom if other ranks were already stuck."""
    waiters = set(finding.rows[0].ranks) if finding.code == "key-never-set" else set()
    return bool(waiters) and any(
        since <= finding.time and other.code != finding.code and waiters.isdisjoint(other.culprits)
        for since, other in hangs
    )


def _errors_raised_afterwards(history: History) -> tuple[Row, ...]:
    """Returns rows for the exceptions that ranks raised once their waits had failed."""
    last_failures = {failure.wait.rank: failure for failure in history.trace.failures}
    return fold(
        (rank, f"then raised {summary(error)}", error.site)
        for rank, failure in last_failures.items()
        if (error := history.raised_after(failure))
    )


def _explain(
    history: History, failures: list[Failure], disagreements: list[Disagreement]
) -> tuple[Finding | None, Iterable[WaitSubject]]:
    """Returns why these waits failed, and the other calls and joins which that accounts for.

    The finding is None if the failures follow from a crash or from an earlier failure.
    """
    first = failures[0]
    if isinstance(first.wait.subject, KeyWait) and first.closed_by is not None:
        return _server_left(failures, first.closed_by), ()
    graph = WaitGraph(history, first.snapshot, [failure.wait for failure in failures])
    awaited = Awaited(wait.subject for wait in graph.involved_waits if disagreements)
    mismatch = next((d.finding for d in disagreements if d.explains(awaited)), None)
    return mismatch or _explain_by_the_graph(graph), graph.blocked_subjects()


def _explain_by_the_graph(graph: WaitGraph) -> Finding | None:
    if graph.history.trace.injections and (injected := explain_by_a_fault(graph)):
        return injected
    if graph.history.trace.is_imported:
        return explain_by_dumps(graph)
    if deadlock := find_deadlock(graph) or find_thread_deadlock(graph):
        return deadlock
    if _follows_a_death(graph):
        return None
    return explain_by_kernels(graph) or AbsenceChecker(graph).explain()


def _follows_a_death(graph: WaitGraph) -> bool:
    dead = {
        rank
        for rank, end in graph.history.unfinished.items()
        if end.status is Status.FAILED and end.time <= graph.time
    }
    dead -= graph.failed.keys()
    for rank in graph.sinks():
        if rank in dead:
            return True
        # Nothing says who should have set a key or released a lock. A dead rank is the best guess.
        wait = graph.history.trace.ends[rank].wait or graph.waits.get(rank)
        if dead and wait is not None and wait.subject not in _SELF_CONTAINED:
            return True
    return False


def _server_left(failures: list[Failure], host: int) -> Finding:
    waits = [failure.wait for failure in failures]
    users = wording.with_subject([wait.rank for wait in waits], "need[s] it")
    return Finding(
        "left-early",
        f"rank {host} closed the store that it serves while {users}",
        wording.rows(waits),
        "Keep the server's TCPStore alive until the others are done, with a barrier at the end.",
        (host,),
        failures[0].snapshot.time,
    )
