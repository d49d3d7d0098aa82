"""Finding the first cause in a job's logs. A rank is blamed only where the lines leave no other.

The loudest lines are those of ranks that waited. The cause is a rank that did not: one that failed
by itself, that is in another collective, that is behind, or that is silent.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, group_by
from emulator.incidents.confidence import HIGH, LOW, MEDIUM, Confidence
from emulator.incidents.logs import rows
from emulator.incidents.logs.ranks import JobLog, RankLog
from emulator.incidents.logs.records import Cause, Error, Timeout
from emulator.model.operations import OPERATIONS, OpKind

_SETTINGS = (
    "To tell next time, keep every rank's stderr and the launcher's. On NCCL, set "
    "TORCH_FR_DUMP_TEMP_FILE to a prefix in a shared folder, TORCH_NCCL_TRACE_BUFFER_SIZE=2000, "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1 and NCCL_DEBUG=WARN, and import the dumps too. On Gloo, set "
    "TORCH_DISTRIBUTED_DEBUG=DETAIL."
)
_FOLLOWS = "What the other ranks report follows from this."
_BRANCH = "Look for a branch, a loop or a shape that differs between ranks."
_STOPPED = "Look at {}: it may be stuck or slow, have died, or have left the loop early."
_NAMED = re.compile(r"Ranks? ([\d, ]+) failed to pass monitoredBarrier")
_RUNNING = re.compile(
    r"Rank (\d{1,6}) is running collective: (CollectiveFingerPrint\(.*?)(?:, but |\.Coll|$)"
)
_MAY_DIFFER_IN_SIZE = OpKind.ALL_TO_ALL, OpKind.SCATTER
_NOT_OF_ALL = re.compile(r"send|recv|broadcast|^gather|^scatter|^reduce$|group$")
_SILENCE = "a rank is silent too if its lines are missing from these logs"
_FEW = 8  # among many groups, only one rank in so many can be the one that all wait for


class LogCause(NamedTuple):
    finding: Finding
    confidence: Confidence
    why: str  # of the confidence


def find_cause(job: JobLog) -> LogCause:
    for rule in (
        _failed_by_itself,
        _named_by_torch,
        _in_another_collective,
        _absent,
        _at_another_line,
    ):
        if (cause := rule(job)) is not None:
            return cause
    return _inconclusive(job)


def _cause(
    job: JobLog,
    code: str,
    message: str,
    advice: str,
    culprits: Collection[int],
    confidence: Confidence,
    why: str,
) -> LogCause:
    blamed = tuple(sorted(culprits))
    return LogCause(
        Finding(code, message, rows.rows_of(job, blamed), advice, blamed, 0), confidence, why
    )


def _own_error(log: RankLog) -> Error | None:
    """A rank that has waited, or that the launcher had to end, may have caught the error."""
    if (error := log.errors.get(Cause.OWN)) is None or log.has_waited:
        return None
    is_caught = log.exit is not None and log.exit.code == -signal.SIGTERM and not error.is_uncaught
    return None if is_caught and not _is_out_of_memory(error) else error


def _is_out_of_memory(error: Error) -> bool:
    return error.kind == "OutOfMemoryError" or "out of memory" in error.message


def _has_died(job: JobLog, log: RankLog) -> bool:
    """An abort or an exit status says nothing where the ranks' own output is not in the log."""
    if log.exit is None or log.has_waited or log.errors or log.exit.code in (0, -signal.SIGTERM):
        return False
    if log.exit.code < 0 and log.exit.code not in (-signal.SIGABRT, -signal.SIGINT, -signal.SIGHUP):
        return True
    is_explained = any(isinstance(it, Timeout | Error) for it in job.unplaced) or log.remarks
    others = any(other.has_waited for other in job.ranks.values())
    return log.exit.code > 0 and others and not is_explained


def _failed_by_itself(job: JobLog) -> LogCause | None:
    errors = {rank: it for rank, log in job.ranks.items() if (it := _own_error(log))}
    errors = errors or _errors_of_exits(job)
    waited = any(log.has_waited for log in job.ranks.values())
    if errors:
        uncaught = {rank: error for rank, error in errors.items() if error.is_uncaught}
        first, ranks = next(iter((uncaught or errors).values())), uncaught or errors
        alike = [rank for rank, error in ranks.items() if error.kind == first.kind]
        code = "out-of-memory" if _is_out_of_memory(first) else "exception"
        message = wording.with_subject(alike, f"raised {rows.error_text(first)}")
        sure = (HIGH, "the error is the rank's own, and the rank waited for no other")
        if not uncaught:
            sure = MEDIUM, "the error is the rank's own, but the log does not say that it was fatal"
        return _cause(job, code, message, _FOLLOWS if waited else "", ranks, *sure)
    if dead := {
        rank: log.exit for rank, log in job.ranks.items() if log.exit and _has_died(job, log)
    }:
        message = wording.with_subject(dead, rows.exit_text(next(iter(dead.values()))))
        advice = "Look in its node's kernel log for the OOM killer, or for a GPU's Xid error."
        return _cause(job, "died", message, advice, dead, MEDIUM, "only the launcher speaks of it")
    return None


def _errors_of_exits(job: JobLog) -> dict[int, Error]:
    """A traceback has no rank before a group is made, or up to torch 2.1. The launcher may tell."""
    unplaced = [it for it in job.unplaced if isinstance(it, Error | Timeout)]
    if (
        len(unplaced) != 1
        or not isinstance(error := unplaced[0], Error)
        or error.cause is not Cause.OWN
    ):
        return {}
    failed = {rank: log for rank, log in job.ranks.items() if log.exit and log.exit.code > 0}
    failed = {rank: log for rank, log in failed.items() if not log.has_waited}
    for log in failed.values():
        log.add(error)
    job.unplaced = [it for it in job.unplaced if not (failed and it is error)]
    return dict.fromkeys(failed, error)


def _odd_ones(sides: Mapping[int, Hashable], size: int) -> list[int] | None:
    """Returns those that differ from a majority of all `size` members, if there is one."""
    by_side = sorted(group_by(sides, sides.__getitem__).values(), key=len)
    if len(by_side) < 2 or 2 * len(by_side[-1]) <= size:
        return None
    return [rank for side in by_side[:-1] for rank in side]


def _named_by_torch(job: JobLog) -> LogCause | None:
    messages = [it.message for log in job.ranks.values() if (it := log.errors.get(Cause.PEERS))]
    if found := next(filter(None, map(_NAMED.search, messages)), None):
        named = {int(rank[:7]) for rank in re.findall(r"\d+", found[1])}
        others = {rank for rank, log in job.ranks.items() if log.has_waited}
        # In a subgroup the numbers are positions, and a rank that waits elsewhere is no cause.
        if 0 in others and named.isdisjoint(others) and max(named, default=job.world) < job.world:
            message = wording.with_subject(named, "did not reach monitored_barrier in time")
            advice = _STOPPED.format(wording.ranks([min(named)]))
            return _cause(job, "stalled", message, advice, named, MEDIUM, "torch names the first")
    running = {int(at): call for text in messages for at, call in _RUNNING.findall(text)}
    is_everyone = running.keys() == set(range(job.world))
    if is_everyone and (odd := _odd_ones(running, job.world)):
        message = wording.with_subject(odd, "[is|are] in another collective than the others")
        return _cause(job, "kind-mismatch", message, _BRANCH, odd, HIGH, "torch compared the calls")
    return None


def _timeouts(job: JobLog) -> dict[int, Timeout]:
    return {rank: log.timeout for rank, log in job.ranks.items() if log.timeout}


def _group_of(rank: int, timeout: Timeout) -> Hashable:
    """Returns None if the line does not tell. An old one's position is the rank only by default."""
    if timeout.group is not None and not timeout.group.is_default:
        return timeout.group.name or None
    return "default" if timeout.position == rank else None


def _is_a_collective(timeout: Timeout) -> bool:
    return (kind := rows.kind_of(timeout)) is not None and not OPERATIONS[kind].is_message


def _in_another_collective(job: JobLog) -> LogCause | None:
    timeouts = {rank: it for rank, it in _timeouts(job).items() if _is_a_collective(it)}
    rounds = group_by(timeouts, lambda rank: (_group_of(rank, timeouts[rank]), timeouts[rank].seq))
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
            return _cause(job, code, message, _BRANCH, odd, HIGH, "each has logged its call")
    return None


def _absent(job: JobLog) -> LogCause | None:
    """All but a few ranks wait. Those few are silent, or say that they are behind."""
    waiting = {rank for rank, log in job.ranks.items() if log.has_waited}
    absent = sorted(set(range(job.world)) - waiting)
    if job.is_folded or any(isinstance(it, Timeout | Error) for it in job.unplaced) or not waiting:
        return None
    if not absent:
        return _behind_on_its_gpu(job)
    timeouts = _timeouts(job)
    if timeouts.keys() != waiting:
        return _absent_on_gloo(job, absent) if not timeouts else None
    if not job.is_world_known and job.world > 3 and job.world % 2:
        return None  # GPUs come in even numbers, so this is only a part of the log
    first = timeouts[min(waiting)]
    places = {(_group_of(rank, it), it.seq, it.operation) for rank, it in timeouts.items()}
    reports = [it for rank in absent if (it := job.ranks.get(rank, RankLog()).progress)]
    advice, where = _STOPPED.format(wording.ranks(absent[:1])), rows.operation_of(first)
    if places != {("default", first.seq, first.operation)} or not _is_a_collective(first):
        is_idle = all(report.enqueued == report.completed for report in reports)
        if not is_idle or len(absent) > max(job.world // _FEW, 1) or len(waiting) < 3:
            return None
        if not any(map(_is_a_collective, timeouts.values())):
            return None  # messages need no rank but their peers, and the log names none
        message = wording.with_subject(
            absent, "[is|are] in no operation, while all others time out"
        )
        return _cause(
            job, "stalled", message, advice, absent, LOW, "the log has no group's members"
        )
    if any(report.enqueued >= first.seq for report in reports):
        return None  # it has joined, and was ended before its own timeout
    if len(reports) == len(absent) > len(waiting):
        message = wording.with_subject(waiting, f"wait[s] in {where}, which no other rank has made")
        return _cause(job, "left-early", message, _BRANCH, waiting, MEDIUM, "a minority is blamed")
    if len(absent) >= len(waiting) or (
        len(reports) < len(absent) and 3 * len(absent) > job.world and not job.is_world_known
    ):
        return None
    is_said = len(reports) == len(absent)
    message = wording.with_subject(absent, "[is|are] behind" if is_said else "[is|are] silent")
    message += f", while {wording.with_subject(waiting, f'wait[s] in {where}')}"
    sure = (HIGH, "the ranks' own counts show it") if is_said else (MEDIUM, _SILENCE)
    return _cause(job, "stalled", message, advice, absent, *sure)


def _behind_on_its_gpu(job: JobLog) -> LogCause | None:
    """All have timed out on the default group, but a few in a collective that the rest are past."""
    timeouts = _timeouts(job)
    if len(timeouts) < job.world or not all(map(_is_a_collective, timeouts.values())):
        return None
    seqs = {rank: it.seq for rank, it in timeouts.items() if _group_of(rank, it) == "default"}
    odd = _odd_ones(seqs, job.world) if len(seqs) == job.world else None
    if not odd or len(odd) > 1 or seqs[odd[0]] != min(seqs.values()):
        return None
    where = rows.operation_of(timeouts[odd[0]])
    message = f"{wording.ranks(odd)} is behind, in {where}, which the others have completed"
    advice = "Look at its GPU and its links, and at whether it made the same call as the others."
    return _cause(job, "stalled", message, advice, odd, MEDIUM, "a log does not say why it stopped")


def _places(job: JobLog) -> dict[int, tuple[str, Hashable]]:
    """Returns the call in which each rank gave up, where that needs all of a group's members."""
    errors = {rank: it for rank, log in job.ranks.items() if (it := log.errors.get(Cause.PEERS))}
    places: dict[int, tuple[str, Hashable]] = {}
    for rank, error in errors.items():
        function, frames = rows.function_of(error), rows.programs_frames(error.frames)
        is_a_wait = re.search(r"gloo|Timed out waiting|by peer", error.message, re.IGNORECASE)
        if (
            is_a_wait
            and function
            and not _NOT_OF_ALL.search(function)
            and "connectFullMesh" not in error.message
        ):
            places[rank] = function, frames[:1]
    return places if len(places) == len(errors) else {}


def _absent_on_gloo(job: JobLog, absent: list[int]) -> LogCause | None:
    places = _places(job)
    if len(absent) > 1 or len(places) < 2 or len(set(places.values())) > 1:
        return None
    function = next(iter(places.values()))[0]
    message = f"{wording.ranks(absent)} is silent, while {wording.ranks(places)} wait in {function}"
    advice = _STOPPED.format(wording.ranks(absent))
    return _cause(job, "stalled", message, advice, absent, MEDIUM, _SILENCE)


def _at_another_line(job: JobLog) -> LogCause | None:
    """Gloo's errors name no operation, but the tracebacks do."""
    functions = {rank: function for rank, (function, _) in _places(job).items()}
    odd = _odd_ones(functions, job.world) if len(functions) == job.world else None
    if not odd or len(odd) > 1:
        return None
    usual = next(function for rank, function in functions.items() if rank not in odd)
    message = f"{wording.ranks(odd)} is in {functions[odd[0]]}, while the others are in {usual}"
    why = "a traceback names no group, and no collective's number"
    return _cause(job, "kind-mismatch", message, _BRANCH, odd, MEDIUM, why)


def _inconclusive(job: JobLog) -> LogCause:
    timeouts = _timeouts(job)
    if job.is_empty:
        message = "the log holds no timeout, error or failed rank that dryrank knows"
    elif len(timeouts) == job.world > 1 and len(set(map(rows.describe, timeouts.values()))) == 1:
        message = (
            f"all ranks had joined {rows.operation_of(timeouts[0])}, and the log does not tell "
            "whether a link, a GPU or a call's arguments are at fault"
        )
    else:
        message = "the log shows a failure, but not which rank caused it"
    advice = (
        _SETTINGS + " Set RAY_DEDUP_LOGS=0, or Ray leaves out most ranks' lines." * job.is_folded
    )
    shown = rows.rows_of(job) if job.ranks else ()
    return LogCause(
        Finding("inconclusive-log", message, shown, advice, (), 0), LOW, "no rank is blamed"
    )
