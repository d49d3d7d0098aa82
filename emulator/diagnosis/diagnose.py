"""Runs all checkers on a trace, and orders their findings with the root cause first."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.commands import find_absent_ranks
from emulator.diagnosis.checkers.crashes import find_crashes, hung_in_clean_up
from emulator.diagnosis.checkers.gpu_memory import find_filled_gpus
from emulator.diagnosis.checkers.hazards import find_hazards
from emulator.diagnosis.checkers.injected import blame_reordered_calls, find_corrupted_data
from emulator.diagnosis.checkers.made_up import weigh_made_up_values
from emulator.diagnosis.checkers.memberships import find_membership_conflicts, find_stale_keys
from emulator.diagnosis.checkers.messages import (
    find_dropped_work,
    find_ignored_tags,
    find_reliance_on_buffers,
    find_unreceived_messages,
)
from emulator.diagnosis.checkers.mismatches import find_mismatches, merge_across_groups
from emulator.diagnosis.checkers.real_time import find_overdue_ranks, find_uneven_work
from emulator.diagnosis.checkers.replicas import find_different_models, find_drift
from emulator.diagnosis.checkers.step_limit import weigh_step_limit
from emulator.diagnosis.checkers.streams import find_stream_races
from emulator.diagnosis.checkers.threads import find_failed_threads
from emulator.diagnosis.checkers.unfired import report_unfired, why_unfired
from emulator.diagnosis.failed_waits import explain_failed_waits
from emulator.diagnosis.findings import REMOVALS, Finding, Verdict, partition
from emulator.diagnosis.group_labels import label_groups
from emulator.diagnosis.history import History
from emulator.model.trace.rank_events import INVALIDATING_LIMITS
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import Status


class Diagnosis(NamedTuple):
    outcome: str
    culprits: tuple[int, ...]
    findings: list[Finding]
    unfired: list[str | None]  # for each fault, why it never fired; None if it fired

    def without_unfired_faults(self) -> Diagnosis:
        found = [finding for finding in self.findings if finding.code != "fault-never-fired"]
        return self._replace(findings=found, unfired=[None] * len(self.unfired))


def diagnose(trace: Trace, silenced: Collection[str] = ()) -> Diagnosis:
    history = History(trace)
    label_groups(history)
    found, all_finished = _run_checkers(history, silenced), _did_all_survivors_finish(history)
    if all_finished and history.removed:
        found = [_survived_if_a_removal(history, finding) for finding in found]
    found = [merge_across_groups(same) for same in partition(_by_precedence(found), repeat_key)]
    errors = [finding for finding in found if finding.verdict is not Verdict.WARNING]
    if not all_finished and not errors:
        found.insert(0, _unexplained(trace))
    elif all_finished and all(finding.code in silenced for finding in errors):
        found[:0] = find_uneven_work(trace)
    unfired = [why_unfired(history, fault) for fault in trace.faults]
    shown = [finding for finding in found if finding.code not in silenced]
    shown += report_unfired(trace, unfired)
    # Silencing a finding cannot make a run ok if some of its ranks did not finish.
    for candidates in (shown, [] if all_finished else found):
        if candidates and candidates[0].verdict is not Verdict.WARNING:
            return Diagnosis(candidates[0].verdict.value, candidates[0].culprits, shown, unfired)
    return Diagnosis("ok", (), shown, unfired)


def repeat_key(finding: Finding) -> Hashable:
    """Returns a key that is equal for the findings of one mistake that a loop repeats."""
    if finding.code in ("stalled", "slow-part"):
        return finding.code, finding.verdict, finding.culprits
    return finding.code, finding.verdict, frozenset(row.site.frames[:1] for row in finding.rows)


def _run_checkers(history: History, silenced: Collection[str]) -> list[Finding]:
    trace = history.trace
    disagreements = [
        *find_membership_conflicts(history),
        *find_stale_keys(history),
        *find_mismatches(history, silenced),
    ]
    mismatches = [d.finding for d in disagreements if d.finding.verdict is not Verdict.WARNING]
    of_waits = explain_failed_waits(history, disagreements)
    found = [
        *find_hazards(history),
        *find_stream_races(history),
        *find_crashes(history),
        *(blame_reordered_calls(history, finding) for finding in of_waits),
        *find_corrupted_data(history, mismatches),
        *find_failed_threads(history),
        *find_drift(history),
        *find_different_models(history),
        *find_dropped_work(history),
        *find_ignored_tags(history),
        *find_reliance_on_buffers(history),
        *find_filled_gpus(trace),
        *find_unreceived_messages(history),
        *find_overdue_ranks(trace),
        *find_absent_ranks(trace),
    ]
    if trace.cluster is not None and (found or trace.injections):
        from emulator.diagnosis.checkers.shared_parts import name_shared_parts  # slow to import

        found = name_shared_parts(trace, trace.cluster, found)
    found = weigh_step_limit(history, weigh_made_up_values(history, found))
    # A collective that a rank makes while an exception propagates is bound to be mismatched.
    clean_ups = {hang.site for hang in hung_in_clean_up(history).values()}
    return [
        finding
        for finding in found
        if finding.verdict is Verdict.CRASH
        or clean_ups.isdisjoint(row.site for row in finding.rows)
    ]


def _did_all_survivors_finish(history: History) -> bool:
    """Whether every rank finished, apart from those that a fault or their parent removed."""
    removed, trace = history.removed, history.trace
    if not trace.ended_on_purpose and removed >= trace.ends.keys():
        return False  # there are no survivors
    if removed and history.fatal_failures.keys() - removed:
        return False
    return removed >= history.unfinished.keys()


def _survived_if_a_removal(history: History, finding: Finding) -> Finding:
    is_removal = finding.code in REMOVALS and history.removed.issuperset(finding.culprits)
    return dataclasses.replace(finding, survived=True) if is_removal else finding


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


def _by_precedence(findings: Iterable[Finding]) -> list[Finding]:
    """Returns certain errors, then what dryrank could not judge, doubtful errors, and warnings.

    An error is doubtful if it may be the result of a limit of the emulator.
    """
    verdicts = list(Verdict)
    found = sorted(findings, key=lambda finding: (finding.time, verdicts.index(finding.verdict)))
    limits = [finding for finding in found if finding.code in INVALIDATING_LIMITS]

    def tier(finding: Finding) -> int:
        if finding.verdict is Verdict.WARNING:
            return 3
        if finding.verdict is Verdict.UNDECIDED:
            return 1
        return 2 if finding.is_doubtful or any(_may_follow(finding, it) for it in limits) else 0

    return [
        dataclasses.replace(finding, culprits=(), survived=False)
        if finding.verdict is Verdict.UNDECIDED
        else finding
        for finding in sorted(found, key=tier)
    ]


def _may_follow(error: Finding, limit: Finding) -> bool:
    if error.time == limit.time and error.verdict is Verdict.CRASH:
        return not set(error.culprits).isdisjoint(limit.culprits)
    return error.time >= limit.time
