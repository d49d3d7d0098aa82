"""From the ranks' logs to the same trace as the engine makes."""

from __future__ import annotations

from collections.abc import Sequence

from emulator.comm.protocol import Notice, TriggerMatched
from emulator.hosts.process.host import dumped_frames
from emulator.model.faults.fault import FaultKind
from emulator.model.job import Job
from emulator.model.source import Site
from emulator.model.trace.digest import Digest
from emulator.model.trace.records import (
    Injection,
    NewGroup,
    RankEvent,
    RankLocations,
    ReplicaShapes,
    ReplicaState,
    Stall,
    Status,
    TimedEvent,
    Trace,
    UnobservedError,
    Wait,
)
from emulator.model.units import MILLISECOND, SECOND
from hwmode.record.failures import Failures
from hwmode.record.log import Log
from hwmode.record.matching import Meetings
from hwmode.record.rank_log import RankLog

_DEADLINE = "The deadline ended the run. With --time-scale, long timeouts run out before it."
# Both are real.
_SLACK = 250 * MILLISECOND
_QUIET_BEFORE_A_HANG = SECOND


def assemble(
    job: Job, logs: Sequence[Log], injections: Sequence[Injection], time_scale: float = 1
) -> Trace:
    trace = Trace(
        job.world, faults=job.faults, is_real=True, time_scale=time_scale, deterministic=False
    )
    trace.attempt, trace.start, trace.cluster = job.attempt, job.start, job.cluster
    trace.injections = sorted(injections, key=lambda injection: injection.time)
    trace.launcher_port = job.master_port if job.has_launcher else None
    stories = [RankLog(rank, log) for rank, log in enumerate(logs)]
    meetings = Meetings(trace, stories)
    for story in stories:
        _read_remarks(trace, story)
    trace.remarks.sort(key=lambda noted: noted.time)
    progressed = max((c.ended or 0 for c in trace.calls if c.error is None), default=None)
    for story in stories:
        if story.end.status in (Status.KILLED, Status.STUCK):
            quiet = None if progressed is None else (story.end.time - progressed) * time_scale
            is_lively = bool(progressed) and quiet is not None and quiet < _QUIET_BEFORE_A_HANG
            story.end = story.end._replace(wait=_last_wait(trace, story, is_lively))
    meetings.note_frozen_store_hosts()
    if any(log.sentence and log.sentence.is_overdue for log in logs):
        trace.notices.append(_DEADLINE)
    Failures(trace, stories, meetings, round(_SLACK / time_scale)).record()
    trace.ends = {story.rank: story.end for story in stories}
    trace.duration = max(end.time for end in trace.ends.values())
    digest = Digest()
    for call in trace.calls:
        digest.call(call, ())
    digest.event(trace.duration)
    trace.digest = digest.hex()
    return trace


def _last_wait(trace: Trace, story: RankLog, is_lively: bool) -> Wait | None:
    time, sentence = story.end.time, story.log.sentence
    wait = story.wait_at(time)
    for stall in trace.injections:
        if (
            stall.fault.kind is FaultKind.STALL
            and story.rank in stall.victims
            and time < stall.until
        ):
            return Wait(story.rank, Stall.FROZEN, story.last_site(), stall.time)
    is_overdue = sentence is not None and sentence.is_overdue
    if is_overdue and (is_lively or wait is None or wait.subject is Stall.SLEEPING):
        site = wait.site if wait else Site(dumped_frames(story.log.stack))
        return Wait(story.rank, Stall.OVERDUE, site, time)
    return wait


def _read_remarks(trace: Trace, story: RankLog) -> None:
    for time, entry in story.log.entries:
        if isinstance(entry, RankEvent):
            trace.remarks.append(TimedEvent(story.rank, time, _renumbered(entry, story)))
        elif isinstance(entry, TriggerMatched):
            trace.tallies[entry.fault, story.rank] += 1
        elif isinstance(entry, Notice) and entry.text not in trace.notices:
            trace.notices.append(entry.text)


def _renumbered(remark: RankEvent, story: RankLog) -> RankEvent:
    """From the rank's own numbers for groups to the trace's."""
    match remark:
        case NewGroup(world):
            return remark._replace(world=story.groups[world].id)
        case UnobservedError(group):
            return remark._replace(group=story.groups[group].id)
        case ReplicaState((group, *rest)):
            return remark._replace(moment=(story.groups[group].id, *rest))
        case ReplicaShapes((group, count)):
            return remark._replace(moment=(story.groups[group].id, count))
    return remark


def whereabouts(job: Job, logs: Sequence[Log], injections: Sequence[Injection]) -> RankLocations:
    """For a run that was interrupted, and whose ranks have all had their sentence."""
    found: RankLocations = {}
    for rank, end in assemble(job, logs, injections).ends.items():
        was_running = end.status is Status.KILLED and logs[rank].is_ready
        busy = Wait(rank, Stall.SPINNING, Site(), end.time)
        found[rank] = end.wait or busy if was_running else end if logs[rank].is_ready else None
    return found
