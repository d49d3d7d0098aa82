"""From a trace to its findings, the first cause first."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from emulator.diagnosis import words
from emulator.diagnosis.crashes import find_crashes, summary, unwinding
from emulator.diagnosis.dropped_work import find_dropped_work
from emulator.diagnosis.findings import REMOVALS, Finding, Verdict, fold, partition
from emulator.diagnosis.hazards import find_hazards
from emulator.diagnosis.history import History
from emulator.diagnosis.injected import blame_the_disorder, explain_by_a_fault, find_spoilt_data
from emulator.diagnosis.memberships import find_membership_conflicts
from emulator.diagnosis.messages import find_ignored_tags, find_reliance_on_buffers
from emulator.diagnosis.mismatches import Disagreement, find_mismatches
from emulator.diagnosis.replicas import find_different_models, find_drift
from emulator.diagnosis.stale_keys import find_stale_keys
from emulator.diagnosis.unfired import report_unfired, why_unfired
from emulator.trace.records import Failure, KeyWait, Stall, Status, Trace
from emulator.trace.source import Site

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
    found.sort(key=lambda f: (f.verdict is Verdict.WARNING, f.time, list(Verdict).index(f.verdict)))
    found = [alike[0] for alike in partition(found, identity)]
    if not all_finished and all(finding.verdict is Verdict.WARNING for finding in found):
        found.insert(0, _unexplained(trace))
    unfired = [why_unfired(history, fault) for fault in trace.faults]
    shown = [finding for finding in found if finding.code not in silenced]
    shown += report_unfired(trace, unfired)
    # Silence cannot make a run ok in which ranks did not finish.
    for candidates in (shown, [] if all_finished else found):
        if candidates and candidates[0].verdict is not Verdict.WARNING:
            return Diagnosis(candidates[0].verdict.value, candidates[0].culprits, shown, unfired)
    return Diagnosis("ok", (), shown, unfired)


def _all_that_were_left_finished(history: History) -> bool:
    ends = history.trace.ends
    left = [rank for rank in ends if rank not in history.removed]
    if not (left or history.trace.dismissed) or any(
        ends[rank].status is not Status.FINISHED for rank in left
    ):
        return False
    return not (history.removed and any(map(history.undoing, left)))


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
    ]
    if (cluster := history.trace.cluster) is not None and (found or history.trace.passages):
        from emulator.diagnosis.shared_parts import name_shared_parts

        found = name_shared_parts(history.trace, cluster, found)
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
        f"{words.ranks(ranks)} did not finish, and dryrank cannot name the first cause",
        words.rows(failure.wait for failure in trace.failures),
        "This is a gap in dryrank's diagnosis. Each rank's own error is in the result.",
        (),
        trace.duration,
    )


def identity(finding: Finding) -> object:
    """A loop meets the same fault many times."""
    if finding.code == "stalled":
        return finding.code, finding.verdict, finding.culprits
    return finding.code, finding.verdict, frozenset(row.site.frames[:1] for row in finding.rows)


def _from_waits(history: History, disagreements: list[Disagreement]) -> Iterator[Finding]:
    trace = history.trace
    undoings = [
        history.undoing(r) for r, end in trace.ends.items() if end.status is not Status.KILLED
    ]
    fatal = {history.root_of(failure) for failure in undoings if failure is not None}
    roots = [
        failure
        for failure in trace.failures
        if failure.impasse.time <= trace.duration
        and history.root_of(failure) is failure
        and (failure in fatal or history.got_past(failure))
    ]
    proved_fatal: set[Finding] = set()
    hangs: list[tuple[int, Finding]] = []  # each after the time at which its waits began
    for together in partition(roots, lambda it: (it.impasse, it in fatal, _is_for_a_key(it))):
        is_fatal = together[0] in fatal
        cause = _explain(history, together, disagreements)
        if any(cause is each.finding for each in disagreements):
            proved_fatal |= {cause} if cause and is_fatal else set()
        elif cause is not None and not is_fatal:
            yield dataclasses.replace(cause, survived=True)
        elif cause is not None:
            hangs.append((min(failure.wait.since for failure in together), cause))
    # Ranks that time out one after another each come upon the same hang.
    accounted_for: set[int] = set()
    for _, cause in hangs:
        ranks = {rank for row in cause.rows for rank in row.ranks}
        if not _waits_for_the_stuck(cause, hangs):
            if ranks.isdisjoint(accounted_for):
                yield _with_last_words(history, cause)
            accounted_for |= ranks
    for finding, _, was_refused in disagreements:
        survived = was_refused and finding not in proved_fatal
        yield dataclasses.replace(_with_last_words(history, finding), survived=survived)


def _is_for_a_key(failure: Failure) -> bool:
    return isinstance(failure.wait.subject, KeyWait) and failure.wait.subject.met_by is None


def _waits_for_the_stuck(cause: Finding, hangs: list[tuple[int, Finding]]) -> bool:
    """A key is not missing for a reason of its own if other ranks were already stuck."""
    waiters = cause.rows[0].ranks if cause.code == "key-never-set" else ()
    return bool(waiters) and any(
        began <= cause.time and other.code != cause.code and set(waiters).isdisjoint(other.culprits)
        for began, other in hangs
    )


def _with_last_words(history: History, finding: Finding) -> Finding:
    """Adds the exceptions that ranks raised once their waits had failed, or their sleep ended."""
    errors = {f.wait.rank: history.raised_after(f) for f in history.trace.failures}
    for rank in finding.culprits:
        if rank in history.trace.would_end and not history.undoing(rank):
            errors[rank] = history.fate(rank).error
    entries = [(r, f"then raised {summary(e)}", Site(e.frames)) for r, e in errors.items() if e]
    return dataclasses.replace(finding, rows=finding.rows + fold(entries))


def _explain(
    history: History, failures: list[Failure], disagreements: list[Disagreement]
) -> Finding | None:
    """Why these waits failed. None if it follows from a crash or from an earlier failure."""
    # Late, since networkx takes longer to import than a healthy run takes.
    from emulator.diagnosis.absences import Absences
    from emulator.diagnosis.deadlocks import find_deadlock
    from emulator.diagnosis.wait_graph import WaitGraph

    first = failures[0]
    if isinstance(first.wait.subject, KeyWait) and first.closed_by is not None:
        return _server_left(history, failures, first.closed_by)
    graph = WaitGraph(history, first.impasse, [failure.wait for failure in failures])
    subjects = [graph.waits[rank].subject for rank in graph.involved if rank in graph.waits]
    for disagreement in disagreements:
        if any(map(disagreement.explains, subjects)):
            return disagreement.finding
    if history.trace.injections and (injected := explain_by_a_fault(history, graph)):
        return injected
    if history.trace.is_imported:
        from emulator.diagnosis.silences import explain_by_dumps

        return explain_by_dumps(history, graph)
    if deadlock := find_deadlock(history, graph):
        return deadlock
    return None if _follows_a_death(history, graph) else Absences(history, graph).explain()


def _follows_a_death(history: History, graph: WaitGraph) -> bool:
    ends = history.trace.ends
    dead = {r for r, end in ends.items() if end.status is Status.FAILED and end.time <= graph.time}
    for rank in graph.sinks():
        if rank in dead and rank not in graph.failed:
            return True
        # Nothing says who should have set a key or released a lock. A dead rank is likely.
        wait = history.fate(rank).wait or graph.waits.get(rank)
        is_open_ended = wait is not None and wait.subject not in _SELF_CONTAINED
        if is_open_ended and dead - graph.failed.keys():
            return True
    return False


def _server_left(history: History, failures: list[Failure], host: int) -> Finding:
    waits = [failure.wait for failure in failures]
    users = words.they([wait.rank for wait in waits], "need[s] it")
    return Finding(
        "left-early",
        f"rank {host} closed the store that it serves while {users}",
        words.rows(waits),
        "Keep the server's TCPStore alive until the others are done, with a barrier at the end.",
        (host,),
        failures[0].impasse.time,
    )
