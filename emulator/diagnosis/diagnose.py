"""From a trace to its findings, the first cause first."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.crashes import find_crashes, summary, unwinding
from emulator.diagnosis.checkers.dropped_work import find_dropped_work
from emulator.diagnosis.checkers.hazards import find_hazards
from emulator.diagnosis.checkers.injected import (
    blame_the_disorder,
    explain_by_a_fault,
    find_spoilt_data,
)
from emulator.diagnosis.checkers.memberships import find_membership_conflicts
from emulator.diagnosis.checkers.messages import find_ignored_tags, find_reliance_on_buffers
from emulator.diagnosis.checkers.mismatches import (
    Awaited,
    Disagreement,
    across_groups,
    find_mismatches,
)
from emulator.diagnosis.checkers.real_time import find_overdue_ranks, find_uneven_work
from emulator.diagnosis.checkers.replicas import find_different_models, find_drift
from emulator.diagnosis.checkers.stale_keys import find_stale_keys
from emulator.diagnosis.checkers.unfired import report_unfired, why_unfired
from emulator.diagnosis.findings import REMOVALS, Finding, Row, Verdict, fold, partition
from emulator.diagnosis.history import History
from emulator.diagnosis.precedence import in_order
from emulator.model.source import Site
from emulator.model.trace.records import Failure, KeyWait, Stall, Status, Subject, Trace

if TYPE_CHECKING:
    from emulator.diagnosis.wait_graph import WaitGraph


_SELF_CONTAINED = (Stall.SLEEPING, Stall.SPINNING, Stall.FROZEN, Stall.OVERDUE)


class Diagnosis(NamedTuple):
    outcome: str
    culprits: tuple[int, ...]
    findings: list[Finding]
    unfired: list[str | None]  # for each fault, why it never fired

    def without_the_unfired(self) -> Diagnosis:
        found = [finding for finding in self.findings if finding.code != "fault-never-fired"]
        return self._replace(findings=found, unfired=[None] * len(self.unfired))


def diagnose(trace: Trace, silenced: Collection[str] = ()) -> Diagnosis:
    history = History(trace)
    found, all_finished = _find(history, silenced), _all_that_were_left_finished(history)
    if all_finished and history.removed:
        found = [_if_only_removal(history, finding) for finding in found]
    found = [across_groups(alike) for alike in partition(in_order(found), identity)]
    if not all_finished and all(finding.verdict is Verdict.WARNING for finding in found):
        found.insert(0, _unexplained(trace))
    elif all(it.verdict is Verdict.WARNING or it.code in silenced for it in found) and all_finished:
        found[:0] = find_uneven_work(trace)
    unfired = [why_unfired(history, fault) for fault in trace.faults]
    shown = [finding for finding in found if finding.code not in silenced]
    shown += report_unfired(trace, unfired)
    # Silence cannot make a run ok in which ranks did not finish.
    for candidates in (shown, [] if all_finished else found):
        if candidates and candidates[0].verdict is not Verdict.WARNING:
            return Diagnosis(candidates[0].verdict.value, candidates[0].culprits, shown, unfired)
    return Diagnosis("ok", (), shown, unfired)


def _all_that_were_left_finished(history: History) -> bool:
    removed, trace = history.removed, history.trace
    if not (trace.dismissed or any(rank not in removed for rank in trace.ends)):
        return False
    return removed >= history.unfinished.keys() and not (
        removed and history.undoings.keys() - removed
    )


def _if_only_removal(history: History, finding: Finding) -> Finding:
    is_removal = finding.code in REMOVALS and history.removed.issuperset(finding.culprits)
    return dataclasses.replace(finding, survived=True) if is_removal else finding


def _find(history: History, silenced: Collection[str]) -> list[Finding]:
    disagreements = [
        *find_membership_conflicts(history),
        *find_stale_keys(history),
        *find_mismatches(history, silenced),
    ]
    mismatches = [it.finding for it in disagreements if it.finding.verdict is not Verdict.WARNING]
    found = [
        *find_hazards(history),
        *find_crashes(history),
        *(blame_the_disorder(history, it) for it in _from_waits(history, disagreements)),
        *find_spoilt_data(history, mismatches),
        *find_drift(history),
        *find_different_models(history),
        *find_dropped_work(history),
        *find_ignored_tags(history),
        *find_reliance_on_buffers(history),
        *find_overdue_ranks(history.trace),
    ]
    trace = history.trace
    if trace.cluster is not None and (found or trace.injections):
        from emulator.diagnosis.checkers.shared_parts import name_shared_parts

        found = name_shared_parts(trace, trace.cluster, found)
    # A collective on the way out of an exception is bound to disagree with the others'.
    clean_ups = {site for _, site, _ in unwinding(history).values()}
    return [
        finding
        for finding in found
        if finding.verdict is Verdict.CRASH
        or clean_ups.isdisjoint(row.site for row in finding.rows)
    ]


def _unexplained(trace: Trace) -> Finding:
    ranks = [rank for rank, end in trace.ends.items() if end.status is not Status.FINISHED]
    return Finding(
        "unexplained",
        f"{wording.ranks(ranks)} did not finish, and dryrank cannot name the first cause",
        wording.rows(failure.wait for failure in trace.failures),
        "This is a gap in dryrank's diagnosis. Each rank's own error is in the result.",
        (),
        trace.duration,
    )


def identity(finding: Finding) -> object:
    """A loop meets the same fault many times."""
    if finding.code in ("stalled", "slow-part"):
        return finding.code, finding.verdict, finding.culprits
    return finding.code, finding.verdict, frozenset(row.site.frames[:1] for row in finding.rows)


def _from_waits(history: History, disagreements: list[Disagreement]) -> Iterator[Finding]:
    trace = history.trace
    fatal = {
        history.root_of(failure)
        for rank, failure in history.undoings.items()
        if trace.ends[rank].status is not Status.KILLED
    }
    roots = [
        failure
        for failure in trace.failures
        if failure.impasse.time <= trace.duration
        and history.root_of(failure) is failure
        and (failure in fatal or history.got_past(failure))
    ]
    proved_fatal: set[int] = set()  # by id, as a large finding takes long to hash
    of_disagreements = {id(each.finding) for each in disagreements}
    hangs: list[tuple[int, Finding]] = []  # each after the time at which its waits began
    # Ranks that time out one after another each come upon the same hang.
    explained: set[Subject] = set()
    can_skip = not any(map(_is_for_a_key, roots))
    batches = partition(roots, lambda it: (it.impasse, it in fatal, _is_for_a_key(it)))
    for together in batches:
        is_fatal = together[0] in fatal
        if is_fatal and all(failure.wait.subject in explained for failure in together):
            continue
        cause, covered = _explain(history, together, disagreements)
        if is_fatal and can_skip and together is not batches[-1]:
            explained.update(covered)
        if id(cause) in of_disagreements:
            proved_fatal.update([id(cause)] * is_fatal)
        elif cause is not None and not is_fatal:
            yield dataclasses.replace(cause, survived=True)
        elif cause is not None:
            hangs.append((min(failure.wait.since for failure in together), cause))
    with_last_words = _last_words(history)
    accounted_for: set[int] = set()
    for _, cause in hangs:
        ranks = {rank for row in cause.rows for rank in row.ranks}
        if not _waits_for_the_stuck(cause, hangs):
            if ranks.isdisjoint(accounted_for):
                yield with_last_words(cause)
            accounted_for |= ranks
    # Many groups may fail at one time, each of a disagreement of its own.
    undone = Awaited(it.wait.subject for it in roots if disagreements and it in fatal)
    for finding, explains, was_refused in disagreements:
        survived = was_refused and id(finding) not in proved_fatal and not explains(undone)
        yield dataclasses.replace(with_last_words(finding), survived=survived)


def _is_for_a_key(failure: Failure) -> bool:
    return isinstance(failure.wait.subject, KeyWait) and failure.wait.subject.met_by is None


def _waits_for_the_stuck(cause: Finding, hangs: list[tuple[int, Finding]]) -> bool:
    """A key is not missing for a reason of its own if other ranks were already stuck."""
    waiters = cause.rows[0].ranks if cause.code == "key-never-set" else ()
    return bool(waiters) and any(
        began <= cause.time and other.code != cause.code and set(waiters).isdisjoint(other.culprits)
        for began, other in hangs
    )


def _last_words(history: History) -> Callable[[Finding], Finding]:
    """Adds the exceptions that ranks raised once their waits had failed."""

    @functools.cache
    def rows() -> tuple[Row, ...]:
        lasts = {failure.wait.rank: failure for failure in history.trace.failures}
        errors = ((rank, history.raised_after(failure)) for rank, failure in lasts.items())
        return fold((r, f"then raised {summary(e)}", Site(e.frames)) for r, e in errors if e)

    return lambda finding: dataclasses.replace(finding, rows=finding.rows + rows())


def _explain(
    history: History, failures: list[Failure], disagreements: list[Disagreement]
) -> tuple[Finding | None, Iterable[Subject]]:
    """Why these waits failed, and which other calls and joinings that accounts for.

    None if it follows from a crash or from an earlier failure.
    """
    # Late, so that a healthy run does not import them.
    from emulator.diagnosis.wait_graph import WaitGraph

    first = failures[0]
    if isinstance(first.wait.subject, KeyWait) and first.closed_by is not None:
        return _server_left(history, failures, first.closed_by), ()
    graph = WaitGraph(history, first.impasse, [failure.wait for failure in failures])
    awaited = Awaited(wait.subject for wait in graph.involved_waits if disagreements)
    found = next((it.finding for it in disagreements if it.explains(awaited)), None)
    cause = found or _from_the_graph(history, graph)
    return cause, graph.subjects_behind()


def _from_the_graph(history: History, graph: WaitGraph) -> Finding | None:
    from emulator.diagnosis.checkers.absences import Absences
    from emulator.diagnosis.checkers.deadlocks import find_deadlock

    if history.trace.injections and (injected := explain_by_a_fault(history, graph)):
        return injected
    if history.trace.is_imported:
        from emulator.diagnosis.checkers.dump_absences import explain_by_dumps

        return explain_by_dumps(history, graph)
    if deadlock := find_deadlock(history, graph):
        return deadlock
    return None if _follows_a_death(history, graph) else Absences(history, graph).explain()


def _follows_a_death(history: History, graph: WaitGraph) -> bool:
    ends = history.unfinished
    dead = {r for r, end in ends.items() if end.status is Status.FAILED and end.time <= graph.time}
    has_other_dead = bool(dead - graph.failed.keys())
    for rank in graph.sinks():
        if rank in dead and rank not in graph.failed:
            return True
        # Nothing says who should have set a key or released a lock. A dead rank is likely.
        wait = history.trace.ends[rank].wait or graph.waits.get(rank)
        is_open_ended = wait is not None and wait.subject not in _SELF_CONTAINED
        if is_open_ended and has_other_dead:
            return True
    return False


def _server_left(history: History, failures: list[Failure], host: int) -> Finding:
    waits = [failure.wait for failure in failures]
    users = wording.they([wait.rank for wait in waits], "need[s] it")
    return Finding(
        "left-early",
        f"rank {host} closed the store that it serves while {users}",
        wording.rows(waits),
        "Keep the server's TCPStore alive until the others are done, with a barrier at the end.",
        (host,),
        failures[0].impasse.time,
    )
