"""Building from the ranks' logs the same kind of trace as the engine makes."""

from __future__ import annotations

from collections.abc import Sequence

from emulator.comm.protocol import Notice, TriggerMatched
from emulator.hosts.process.stacks import dumped_frames
from emulator.model.faults.fault import FaultKind
from emulator.model.job import Job
from emulator.model.source import CallSite
from emulator.model.trace.digest import Digest
from emulator.model.trace.injections import Injection
from emulator.model.trace.rank_events import (
    NewGroupCall,
    RankEvent,
    ReplicaShapes,
    ReplicaState,
    TimedEvent,
    UnobservedError,
)
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import NoProgress, RankLocations, RankWait, Status
from emulator.model.units import MILLISECOND, SECOND
from hwmode.record.failures import FailureAnalysis
from hwmode.record.held_up import HeldUpWaits
from hwmode.record.matching import LogMatcher
from hwmode.record.rank_log import RankLog

_DEADLINE_NOTICE = "The deadline ended the run. With --time-scale, long timeouts run out before it."
# These two are real times, to which the time scale does not apply.
_SLACK = 250 * MILLISECOND  # how much later than an event its entry may be written
_QUIET_BEFORE_HANG = SECOND


def assemble(
    job: Job, logs: Sequence[RankLog], injections: Sequence[Injection], time_scale: float = 1
) -> Trace:
    trace = Trace(
        job.world, faults=job.faults, is_real=True, time_scale=time_scale, deterministic=False
    )
    trace.attempt, trace.start, trace.cluster = job.attempt, job.start, job.effective_cluster
    trace.injections = sorted(injections, key=lambda injection: injection.time)
    trace.launcher_port = job.options.master_port if job.shares_launchers_store else None
    matcher = LogMatcher(trace, logs)
    matcher.match()
    last_progress = max((c.ended or 0 for c in trace.calls if c.error is None), default=0)
    for log in logs:
        _copy_events(trace, log)
        if log.end.status in (Status.KILLED, Status.STUCK):
            quiet = (log.end.time - last_progress) * time_scale
            was_progressing = last_progress > 0 and quiet < _QUIET_BEFORE_HANG
            log.end = log.end._replace(wait=_last_wait(trace, log, was_progressing))
    trace.events.sort(key=lambda event: event.time)
    if any(log.termination and log.termination.is_overdue for log in logs):
        trace.notices.append(_DEADLINE_NOTICE)
    for analysis in (HeldUpWaits, FailureAnalysis):
        analysis(trace, logs, matcher.store_hosts, round(_SLACK / time_scale)).record()
    trace.ends = {log.rank: log.end for log in logs}
    trace.ends_after_sigterm = {log.rank: end for log in logs if (end := log.end_after_sigterm)}
    ends = *trace.ends.values(), *trace.ends_after_sigterm.values()
    trace.duration = max(end.time for end in ends)
    digest = Digest()
    for call in trace.calls:
        digest.call(call, ())
    digest.event(trace.duration)
    trace.digest = digest.hex()
    return trace


def _last_wait(trace: Trace, log: RankLog, was_progressing: bool) -> RankWait | None:
    """Returns what a rank that was terminated had been waiting for."""
    time, termination = log.end.time, log.termination
    wait = log.wait_at(time)
    for stall in trace.injections:
        is_stalled = stall.fault.kind is FaultKind.STALL and log.rank in stall.victims
        if is_stalled and time < stall.until:
            return RankWait(log.rank, NoProgress.FROZEN, log.last_site(stall), stall.time)
    is_overdue = termination is not None and termination.is_overdue
    # While the main thread is at work, the wait of another thread is no proof of a hang.
    is_waiting = wait is not None and log.is_main_thread_waiting(time)
    if is_overdue and (was_progressing or not is_waiting):
        is_known = is_waiting or (wait is not None and wait.subject is NoProgress.SLEEPING)
        site = wait.site if wait and is_known else CallSite(dumped_frames(log.stack))
        return RankWait(log.rank, NoProgress.OVERDUE, site, time)
    return wait


def _copy_events(trace: Trace, log: RankLog) -> None:
    for time, entry in log.entries:
        if isinstance(entry, RankEvent):
            trace.events.append(TimedEvent(log.rank, time, _renumbered(entry, log)))
        elif isinstance(entry, TriggerMatched):
            trace.trigger_counts[entry.fault, log.rank] += 1
        elif isinstance(entry, Notice) and entry.text not in trace.notices:
            trace.notices.append(entry.text)


def _renumbered(event: RankEvent, log: RankLog) -> RankEvent:
    """Replaces the rank's own group numbers with the trace's."""
    match event:
        case NewGroupCall(world):
            return event._replace(world=log.groups[world].id)
        case UnobservedError(group):
            return event._replace(group=log.groups[group].id)
        case ReplicaState((group, *rest)):
            return event._replace(moment=(log.groups[group].id, *rest))
        case ReplicaShapes((group, count)):
            return event._replace(moment=(log.groups[group].id, count))
    return event


def rank_locations(
    job: Job, logs: Sequence[RankLog], injections: Sequence[Injection]
) -> RankLocations:
    """Returns where each rank was at an interruption. All must be marked as terminated."""
    locations: RankLocations = {}
    for rank, end in assemble(job, logs, injections).ends.items():
        if not logs[rank].is_ready:
            locations[rank] = None
        elif end.status is Status.KILLED:
            locations[rank] = end.wait or RankWait(rank, NoProgress.SPINNING, CallSite(), end.time)
        else:
            locations[rank] = end
    return locations
