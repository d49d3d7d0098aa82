"""How far a diagnosis of dumps can be trusted, and why."""

from __future__ import annotations

import enum
from collections.abc import Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, Verdict
from emulator.incidents.dump import PENDING
from emulator.incidents.files import describe
from emulator.incidents.to_trace import ImportedJob, match_key
from emulator.model.trace.calls import Call
from emulator.model.trace.waits import NoProgress


class Confidence(enum.IntEnum):
    LOW = enum.auto()
    MEDIUM = enum.auto()
    HIGH = enum.auto()

    def notice(self, why: str) -> str:
        return f"confidence is {self.name.lower()}: {why}"


LOW, MEDIUM, HIGH = Confidence
_Reason = tuple[Confidence, str]  # the highest confidence that it permits, and a sentence

_UNRECORDED = "a dump does not say why a rank stopped: it may be stuck, slow or finished"
_REASON_BY_CODE = {
    "deadlock": (HIGH, "each of these ranks has recorded the call that it is in"),
    "stalled": (MEDIUM, f"the calls show who is waited for, but {_UNRECORDED}"),
    "left-early": (MEDIUM, f"the calls show who differs, but {_UNRECORDED}"),
    "died": (MEDIUM, "the only sign of a death is that a file is not there"),
    "slow-rank": (MEDIUM, "this rests on the ranks' clocks agreeing"),
    "never-arrived": (LOW, "the ranks that would tell have no usable dump"),
    "link-down": (LOW, "dumps of a job that is still running can look the same"),
    "split-mismatch": (HIGH, "the dumps record each rank's totals"),
}
_OVERTAKEN = (
    "the calls show who fell behind, but not why, and the dumps of a running job that were taken "
    "at different moments can look the same"
)
_QUEUED = "a later call is taken to queue behind those, as an asynchronous one need not"
_NO_COMPLETIONS = (
    "Gloo records no sends and receives, and an operation that failed as if it had ended well"
)


def why_inconclusive(imported: ImportedJob) -> Finding | None:
    """Returns a finding if the dumps are too few or too empty to rule out a fault."""
    world, read = imported.job.world, imported.dump_set.dumps.keys()
    if 2 * len(read) <= world:
        unread = wording.ranks(set(range(world)) - read)
        message = f"only {len(read)} of {world} ranks left a usable dump; {unread} did not"
        advice = "Those show no fault, but the others may. Give the dumps of most ranks, whole."
    elif not imported.job.pgs:
        message = "the dumps hold no operation"
        advice = "Gloo records no messages. On NCCL, check that the job has a trace buffer."
    else:
        return None
    return Finding("inconclusive-dumps", message, (), advice, (), imported.trace.duration)


def assess(imported: ImportedJob, cause: Finding | None) -> tuple[Confidence, str]:
    reasons = list(_reasons_for(cause, imported) if cause else _reasons_for_no_fault(imported))
    reasons += _reasons_from_missing_data(imported, cause)
    return min(limit for limit, _ in reasons), "; ".join(text for _, text in reasons)


def _reasons_for(cause: Finding, imported: ImportedJob) -> Iterator[_Reason]:
    if cause.verdict is Verdict.MISMATCH:
        yield _REASON_BY_CODE.get(cause.code, (HIGH, "the dumps record the calls that differ"))
        return
    if cause.code == "stalled" and imported.progress.overtaken:
        yield MEDIUM, _OVERTAKEN
    else:
        yield _REASON_BY_CODE.get(cause.code, (LOW, "no rule explains these dumps"))
    waits = (end.wait for end in imported.trace.ends.values() if end.wait)
    silent = [wait.rank for wait in waits if wait.subject is NoProgress.SILENT]
    if silent and not imported.progress.missing.isdisjoint(cause.culprits):
        yield LOW, f"if a file was just not collected, look at {wording.ranks(silent)}"
    if cause.code == "deadlock" and _awaits_a_queued_call(imported):
        yield MEDIUM, _QUEUED
    oldest = [queue[0] for queue in imported.progress.pending.values()]
    messages = (entry for entry in oldest if entry.operation.is_message)
    is_a_guess = any(it.dump.lists_only_pending and not it.dump.is_whole for it in messages)
    if cause.code in ("deadlock", "link-down") and is_a_guess:
        yield LOW, "the dumps list only pending calls, so a peer may have finished such a message"
    idle = [entry.rank for entry in oldest if not entry.dump.has_a_kernel_running]
    if cause.code == "link-down" and 0 < len(idle) < len(oldest):
        ranks = wording.ranks(idle)
        yield LOW, f"look first at {ranks}, where the GPU had not started the operation"
    if not any(entry.ended == PENDING for entry in oldest):
        yield LOW if cause.code == "died" else MEDIUM, _NO_COMPLETIONS


def _reasons_for_no_fault(imported: ImportedJob) -> Iterator[_Reason]:
    progress = imported.progress
    if not imported.job.pgs:
        yield LOW, "the dumps hold no operation"
    elif progress.was_moving and not (progress.behind or progress.lagging):
        text = (
            f"the calls agree, and {wording.with_subject(progress.pending, '[was|were]')} dumped "
            "just after completing one, so the job seems to have been running"
        )
        yield LOW, f"{text}. If it hangs, dump it again"
    elif progress.was_moving:
        ranks = sorted(progress.behind | {entry.rank for entry in progress.lagging})
        text = (
            f"the calls agree, but {wording.with_subject(ranks, '[has|have]')} yet to finish what "
            "others have completed, so the dumps seem to be of different moments of a running job. "
            f"If it was stuck, look at {wording.ranks(ranks)}"
        )
        yield LOW if progress.pending else MEDIUM, text
    elif progress.unretired:
        still = wording.with_subject(progress.unretired, "[is|are] still")
        text = f"the calls agree, but {still} in one to which all have come"
        yield LOW, f"{text}. If the job was stuck there, check the roots and the network"
    else:
        unseen = "a wait on a store or for a connection would leave no entry"
        yield HIGH, f"the calls agree, and none is pending, though {unseen}"
    if not all(pg.traits.records_completion for pg in imported.job.pgs):
        yield MEDIUM, _NO_COMPLETIONS


def _awaits_a_queued_call(imported: ImportedJob) -> bool:
    queued = {match_key(call) for call in imported.trace.calls if call.started is None}
    awaited = (failure.wait.subject for failure in imported.trace.failures)
    return any(match_key(subject) in queued for subject in awaited if isinstance(subject, Call))


def _reasons_from_missing_data(imported: ImportedJob, cause: Finding | None) -> Iterator[_Reason]:
    job, limit = imported.job, MEDIUM if cause else LOW
    blamed = cause.culprits if cause and cause.code in ("died", "never-arrived") else ()
    if unseen := set(range(job.world)) - imported.dump_set.dumps.keys() - set(blamed):
        yield limit, f"there is no usable dump of {wording.ranks(unseen)}"
    if outdated := imported.progress.outdated:
        yield limit, f"what {wording.ranks(outdated)} dumped is from long before the rest"
    if any(pg.is_guessed for pg in job.pgs):
        text = "this old format numbers collectives differently on each rank, and the start is lost"
        yield LOW, text
    dumps = (dump for of_rank in imported.dump_set.dumps.values() for dump in of_rank)
    if any(dump.unconfirmed and not dump.is_whole for dump in dumps):
        yield limit, "the last batches of messages are taken to have ended, which is not recorded"
    if job.ignored:
        names = ", ".join(wording.shortened(list(map(repr, job.ignored))))
        yield MEDIUM, f"some entries could not be placed, of the groups {names}"


def notices(imported: ImportedJob) -> list[str]:
    found = describe(imported.dump_set.skipped)
    if any(pg.is_inferred for pg in imported.job.pgs):
        found.append("no dump lists the members of some groups; those that used one count as such")
    read = sum(len(dump) for dumps in imported.dump_set.dumps.values() for dump in dumps)
    if read > (kept := len(imported.trace.calls)):
        found.append(f"of the {read:,} operations read, the result holds {kept:,}")
    return found
