"""Ranks that the others waited for: silent, behind, or in another collective."""

from __future__ import annotations

import re
import signal
from collections.abc import Hashable, Mapping

from emulator.diagnosis import wording
from emulator.diagnosis.findings import group_by
from emulator.incidents.confidence import HIGH, LOW, MEDIUM
from emulator.incidents.logs import rows
from emulator.incidents.logs.blame import LogCause, blame
from emulator.incidents.logs.ranks import JobLog, RankLog
from emulator.incidents.logs.records import Cause, Error, Timeout
from emulator.model.operations import OPERATIONS, OpKind

_BRANCH = "Look for a branch, a loop or a shape that differs between ranks."
_STOPPED = "Look at {}: it may be stuck or slow, have died, or have left the loop early."
_NAMED = re.compile(r"Ranks? ([\d, ]+) failed to pass monitoredBarrier")
_RUNNING = re.compile(
    r"Rank (\d{1,6}) is running collective: (CollectiveFingerPrint\(.*?)(?:, but |\.Coll|$)"
)
_MAY_DIFFER_IN_SIZE = OpKind.ALL_TO_ALL, OpKind.SCATTER
_NOT_OF_ALL = re.compile(r"send|recv|broadcast|^gather|^scatter|^reduce$|group$")
_WAIT = re.compile(r"gloo|Timed out waiting|by peer|ncclUniqueId.*timeout", re.IGNORECASE)
_SILENCE = "a rank is silent too if its lines are missing from these logs"
_FEW = 8  # among many groups, only one rank in so many can be the one that all wait for


def _odd_ones(sides: Mapping[int, Hashable], size: int) -> list[int] | None:
    """Returns those that differ from a majority of all `size` members, if there is one."""
    by_side = sorted(group_by(sides, sides.__getitem__).values(), key=len)
    if len(by_side) < 2 or 2 * len(by_side[-1]) <= size:
        return None
    return [rank for side in by_side[:-1] for rank in side]


def named_by_torch(job: JobLog) -> LogCause | None:
    messages = [error.message for error in job.errors(Cause.PEERS).values()]
    if found := next(filter(None, map(_NAMED.search, messages)), None):
        named = {int(rank[:7]) for rank in re.findall(r"\d+", found[1])}
        others = {rank for rank, log in job.ranks.items() if log.has_waited}
        # In a subgroup the numbers are positions, and a rank that waits elsewhere is no cause.
        if 0 in others and named.isdisjoint(others) and max(named, default=job.world) < job.world:
            message = wording.with_subject(named, "did not reach monitored_barrier in time")
            advice = _STOPPED.format(wording.ranks([min(named)]))
            return blame(job, "stalled", message, advice, named, MEDIUM, "torch names the first")
    running = {int(at): call for text in messages for at, call in _RUNNING.findall(text)}
    is_everyone = running.keys() == set(range(job.world))
    if is_everyone and (odd := _odd_ones(running, job.world)):
        message = wording.with_subject(odd, "[is|are] in another collective than the others")
        return blame(job, "kind-mismatch", message, _BRANCH, odd, HIGH, "torch compared the calls")
    return None


def _is_a_collective(timeout: Timeout) -> bool:
    return (kind := rows.kind_of(timeout)) is not None and not OPERATIONS[kind].is_message


def in_another_collective(job: JobLog) -> LogCause | None:
    timeouts = {rank: it for rank, it in job.timeouts.items() if _is_a_collective(it)}
    rounds = group_by(timeouts, lambda rank: (timeouts[rank].group_for(rank), timeouts[rank].seq))
    for (group, _), ranks in rounds.items():
        calls = {rank: timeouts[rank] for rank in ranks}
        positions = {call.position for call in calls.values()}
        if group is None or len(positions) < len(calls):
            continue
        size = job.world if group == "default" else max(positions) + 1
        kinds = {rank: rows.kind_of(call) for rank, call in calls.items()}
        code, sides = "kind-mismatch", dict[int, Hashable](kinds)
        if len(set(kinds.values())) == 1 and kinds[ranks[0]] not in _MAY_DIFFER_IN_SIZE:
            code, sides = "size-mismatch", {rank: call.sizes[:1] for rank, call in calls.items()}
        if odd := _odd_ones(sides, size):
            usual = next(call for rank, call in calls.items() if rank not in odd)
            what = "another collective" if code == "kind-mismatch" else "another size"
            message = f"{wording.with_subject(odd, f'[has|have] {what}')} where the others wait in "
            message += rows.operation_of(usual)
            return blame(job, code, message, _BRANCH, odd, HIGH, "each has logged its call")
    return None


def absent_ranks(job: JobLog) -> LogCause | None:
    """All but a few ranks wait. Those few are silent, or say that they are behind."""
    waiting = {rank for rank, log in job.ranks.items() if log.has_waited}
    absent = {
        rank: job.ranks.get(rank, RankLog()) for rank in range(job.world) if rank not in waiting
    }
    is_partial = job.has_gaps or job.unlogged
    if is_partial or any(isinstance(it, Timeout | Error) for it in job.unplaced) or not waiting:
        return None
    if not absent:
        return _behind_on_its_gpu(job)
    if any(log.exit and log.exit.code == -signal.SIGABRT for log in absent.values()):
        return None  # as its watchdog would end it, so its lines may be missing
    timeouts = job.timeouts
    if timeouts.keys() != waiting:
        return None if timeouts else _absent_by_tracebacks(job, list(absent))
    if not job.is_world_known and job.world > 3 and job.world % 2:
        return None  # GPUs come in even numbers, so this is only a part of the log
    first = timeouts[min(waiting)]
    places = {(it.group_for(rank), it.seq, it.operation) for rank, it in timeouts.items()}
    if places == {("default", first.seq, first.operation)} and _is_a_collective(first):
        return _absent_from(job, first, absent)
    return _absent_from_several(job, timeouts, absent)


def _absent_from(job: JobLog, timeout: Timeout, logs: dict[int, RankLog]) -> LogCause | None:
    """The others wait in one collective on the default group."""
    counts = {rank: log.progress.enqueued for rank, log in logs.items() if log.progress}
    absent = [rank for rank in logs if counts.get(rank, -1) < timeout.seq]
    waiting = set(range(job.world)).difference(absent)
    silent, where = len(logs) - len(counts), rows.operation_of(timeout)
    if not silent and len(absent) > len(waiting):
        message = wording.with_subject(waiting, f"wait[s] in {where}, which no other rank has made")
        return blame(job, "left-early", message, _BRANCH, waiting, MEDIUM, "a minority is blamed")
    # A launcher may end ranks just before their own timeouts, and a paste may leave some out.
    is_whole = job.is_world_known or any(log.exit for log in job.ranks.values())
    if not 0 < len(absent) < len(waiting) or silent > max(job.world // 4 * is_whole, 1):
        return None
    message = wording.with_subject(absent, "[is|are] silent" if silent else "[is|are] behind")
    message += f", while {wording.with_subject(waiting, f'wait[s] in {where}')}"
    sure = (MEDIUM, _SILENCE) if silent else (HIGH, "the ranks' own counts show it")
    return blame(job, "stalled", message, _STOPPED.format(f"rank {absent[0]}"), absent, *sure)


def _absent_from_several(
    job: JobLog, timeouts: dict[int, Timeout], absent: dict[int, RankLog]
) -> LogCause | None:
    reports = [log.progress for log in absent.values() if log.progress]
    if (
        any(report.enqueued != report.completed for report in reports)
        or len(absent) > max(job.world // _FEW, 1)
        or len(timeouts) < 3
        or any(timeout.group is None for timeout in timeouts.values())
        or not any(map(_is_a_collective, timeouts.values()))  # a message needs only its peer
    ):
        return None
    message = wording.with_subject(absent, "[is|are] in no operation, while all others time out")
    advice = _STOPPED.format(f"rank {min(absent)}")
    return blame(job, "stalled", message, advice, absent, LOW, "the log has no group's members")


def _behind_on_its_gpu(job: JobLog) -> LogCause | None:
    """All have timed out on the default group, but a few in a collective that the rest are past."""
    timeouts = job.timeouts
    if len(timeouts) < job.world or not all(map(_is_a_collective, timeouts.values())):
        return None
    seqs = {rank: it.seq for rank, it in timeouts.items() if it.group_for(rank) == "default"}
    odd = _odd_ones(seqs, job.world) if len(seqs) == job.world else None
    if not odd or len(odd) > 1 or seqs[odd[0]] != min(seqs.values()):
        return None
    where = rows.operation_of(timeouts[odd[0]])
    message = f"{wording.ranks(odd)} is behind, in {where}, which the others have completed"
    advice = "Look at its GPU and its links, and at whether it made the same call as the others."
    return blame(job, "stalled", message, advice, odd, MEDIUM, "a log does not say why it stopped")


def _places(job: JobLog) -> dict[int, tuple[str, Hashable]]:
    """Returns the call in which each rank gave up, where that needs all of a group's members."""
    errors = job.errors(Cause.PEERS)
    places: dict[int, tuple[str, Hashable]] = {}
    for rank, error in errors.items():
        function, frames = rows.function_of(error), rows.programs_frames(error.frames)
        is_a_wait = _WAIT.search(error.message)
        if (
            is_a_wait
            and function
            and not _NOT_OF_ALL.search(function)
            and "connectFullMesh" not in error.message
        ):
            places[rank] = function, frames[:1]
    return places if len(places) == len(errors) else {}


def _absent_by_tracebacks(job: JobLog, absent: list[int]) -> LogCause | None:
    places = _places(job)
    if len(absent) > 1 or len(places) < 2 or len(set(places.values())) > 1:
        return None
    function = next(iter(places.values()))[0]
    message = f"{wording.ranks(absent)} is silent, while {wording.ranks(places)} wait in {function}"
    advice = _STOPPED.format(wording.ranks(absent))
    return blame(job, "stalled", message, advice, absent, MEDIUM, _SILENCE)


def at_another_line(job: JobLog) -> LogCause | None:
    """Gloo's errors name no operation, but the tracebacks do."""
    functions = {rank: function for rank, (function, _) in _places(job).items()}
    odd = _odd_ones(functions, job.world) if len(functions) == job.world else None
    if not odd or len(odd) > 1:
        return None
    usual = next(function for rank, function in functions.items() if rank not in odd)
    message = f"{wording.ranks(odd)} is in {functions[odd[0]]}, while the others are in {usual}"
    why = "a traceback names no group, and no collective's number"
    return blame(job, "kind-mismatch", message, _BRANCH, odd, MEDIUM, why)
