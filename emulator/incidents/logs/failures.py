"""Ranks that failed by themselves: by an error of their own, or by a signal."""

from __future__ import annotations

import math
import signal
from collections import Counter

from emulator.diagnosis import wording
from emulator.diagnosis.findings import group_by
from emulator.incidents.confidence import HIGH, MEDIUM
from emulator.incidents.logs import rows
from emulator.incidents.logs.blame import LogCause, blame
from emulator.incidents.logs.ranks import JobLog, RankLog
from emulator.incidents.logs.records import Cause, Error, Exit, Remark, Timeout

_FOLLOWS = "What the other ranks report follows from this."


def _is_seen_to_fail(log: RankLog) -> bool:
    return log.exit is not None and log.exit.code not in (0, -signal.SIGTERM)


def _own_errors(job: JobLog) -> dict[int, Error]:
    """Programs print the tracebacks of errors that they catch, so something must confirm one."""
    errors = job.errors(Cause.OWN)
    kinds = Counter(error.kind for error in errors.values())
    waiting = sum(log.has_waited for log in job.ranks.values())

    seqs = [it.seq for rank, it in job.timeouts.items() if it.group_for(rank) == "default"]
    awaited = max(seqs, default=math.inf)

    def is_fatal(error: Error, log: RankLog) -> bool:
        if log.has_waited or (log.progress and log.progress.enqueued >= awaited):
            return False
        if error.is_uncaught or _is_seen_to_fail(log):
            return True
        is_missed = waiting >= kinds[error.kind] and log.progress is None
        return is_missed and (error.is_out_of_memory or log.exit is None)

    return {rank: error for rank, error in errors.items() if is_fatal(error, job.ranks[rank])}


def _deaths(job: JobLog) -> dict[int, Exit]:
    """An abort or an exit status says nothing where the ranks' own output is not in the log."""
    are_all_ended = any(isinstance(it, Remark) and it.ends_all_ranks for it in job.unplaced)
    has_unplaced_failure = any(isinstance(it, Timeout | Error) for it in job.unplaced)
    has_any_waited = any(log.has_waited for log in job.ranks.values())

    def has_died(log: RankLog, code: int) -> bool:
        if log.has_waited or log.errors or not _is_seen_to_fail(log):
            return False
        if code < 0 and code not in (-signal.SIGABRT, -signal.SIGINT, -signal.SIGHUP):
            return not are_all_ended
        return code > 0 and has_any_waited and not (has_unplaced_failure or log.remarks)

    logs = job.ranks.items()
    return {rank: log.exit for rank, log in logs if log.exit and has_died(log, log.exit.code)}


def _first_errors(job: JobLog, errors: dict[int, Error]) -> tuple[Error, list[int]]:
    """Returns the one to show, and the ranks with an error of a kind that some file has first."""
    seen = [error for rank, error in errors.items() if _is_seen_to_fail(job.ranks[rank])]
    surest = seen or [error for error in errors.values() if error.is_uncaught] or errors.values()
    by_file = group_by(surest, lambda error: error.quotation.file).values()
    firsts = [min(same, key=lambda error: error.quotation.line) for same in by_file]
    kinds = {error.kind for error in firsts}
    shown = max(firsts, key=lambda error: error.is_out_of_memory)
    return shown, [rank for rank, error in errors.items() if error.kind in kinds]


def failed_by_itself(job: JobLog) -> LogCause | None:
    errors = _own_errors(job) or _errors_of_exits(job)
    dead = _deaths(job)
    is_sure = any(
        it.is_uncaught or _is_seen_to_fail(job.ranks[rank]) for rank, it in errors.items()
    )
    if errors and (is_sure or not dead):
        first, ranks = _first_errors(job, errors)
        alike = [rank for rank in ranks if errors[rank].kind == first.kind]
        code = "out-of-memory" if first.is_out_of_memory else "exception"
        message = wording.with_subject(alike, f"raised {rows.error_text(first)}")
        sure = (HIGH, "the error is the rank's own, and it ended the rank")
        if not is_sure:
            sure = MEDIUM, "the error is the rank's own, but the log does not say that it was fatal"
        waited = any(log.has_waited for log in job.ranks.values())
        return blame(job, code, message, _FOLLOWS if waited else "", ranks, *sure)
    if dead:
        message = wording.with_subject(dead, rows.exit_text(next(iter(dead.values()))))
        advice = "Look in its node's kernel log for the OOM killer, or for a GPU's Xid error."
        return blame(job, "died", message, advice, dead, MEDIUM, "only the launcher speaks of it")
    return None


def _errors_of_exits(job: JobLog) -> dict[int, Error]:
    """A traceback has no rank before a group is made, or up to torch 2.1. The launcher may tell."""
    errors: dict[int, Error] = {}
    unplaced = [it for it in job.unplaced if isinstance(it, Error | Timeout)]
    for file, (error, *others) in group_by(unplaced, lambda it: it.quotation.file).items():
        if isinstance(error, Error) and error.cause is Cause.OWN and not others:
            errors |= {
                rank: error
                for rank, log in job.ranks.items()
                if log.exit and log.exit.quotation.file == file and log.exit.code > 0
                if not log.has_waited
            }
    for rank, error in errors.items():
        job.ranks[rank].add(error)
    placed = set(map(id, errors.values()))
    job.unplaced = [it for it in job.unplaced if id(it) not in placed]
    return errors


def out_of_memory_before_its_wait(job: JobLog) -> LogCause | None:
    """Its handler may have skipped a batch or called a barrier, or the rank hangs in its exit."""
    errors = job.errors(Cause.OWN)
    if len(errors) != 1 or sum(log.has_waited for log in job.ranks.values()) < 2:
        return None
    ((rank, error),) = errors.items()
    log, line = job.ranks[rank], error.quotation
    waits = [it.quotation for it in (log.timeout, log.errors.get(Cause.PEERS)) if it]
    is_earlier = all(wait.file == line.file and wait.line > line.line for wait in waits)
    if not (error.is_out_of_memory and error.is_uncaught and waits and is_earlier):
        return None
    message = f"rank {rank} raised {rows.error_text(error)}"
    why = "the rank then waited for the others, so it may have caught the error"
    return blame(job, "out-of-memory", message, _FOLLOWS, [rank], MEDIUM, why)
