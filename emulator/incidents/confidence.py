"""How far a diagnosis of dumps can be trusted, and why."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, Verdict
from emulator.incidents.files import describe
from emulator.incidents.to_trace import ImportedJob, match_key
from emulator.model.trace.calls import Call


class Confidence(enum.IntEnum):
    LOW = enum.auto()
    MEDIUM = enum.auto()
    HIGH = enum.auto()


class ConfidenceReason(NamedTuple):
    """A sentence for the user, and the highest confidence that it permits."""

    limit: Confidence
    text: str


_UNRECORDED = "a dump does not say why a rank stopped: it may be stuck, slow or finished"
_REASON_BY_CODE = {
    "deadlock": ConfidenceReason(
        Confidence.HIGH, "each of these ranks has recorded the call that it is in"
    ),
    "stalled": ConfidenceReason(
        Confidence.MEDIUM, f"the calls show who is waited for, but {_UNRECORDED}"
    ),
    "left-early": ConfidenceReason(
        Confidence.MEDIUM, f"the calls show who differs, but {_UNRECORDED}"
    ),
    "died": ConfidenceReason(
        Confidence.MEDIUM, "the only sign of a death is that a file is not there"
    ),
    "slow-rank": ConfidenceReason(Confidence.MEDIUM, "this rests on the ranks' clocks agreeing"),
    "never-arrived": ConfidenceReason(
        Confidence.LOW, "the ranks that would tell have no usable dump"
    ),
    "link-down": ConfidenceReason(
        Confidence.LOW, "dumps of a job that is still running can look the same"
    ),
    "split-mismatch": ConfidenceReason(Confidence.HIGH, "the dumps record each rank's totals"),
}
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
    reasons = [
        *_reasons_from_finding(imported, cause),
        *_reasons_from_missing_data(imported, cause),
    ]
    return min(reason.limit for reason in reasons), "; ".join(reason.text for reason in reasons)


def _reasons_from_finding(
    imported: ImportedJob, cause: Finding | None
) -> Iterator[ConfidenceReason]:
    progress = imported.progress
    if cause is not None and cause.verdict is Verdict.MISMATCH:
        default = ConfidenceReason(Confidence.HIGH, "the dumps record the calls that differ")
        yield _REASON_BY_CODE.get(cause.code, default)
        return
    if cause is not None:
        yield _REASON_BY_CODE.get(
            cause.code, ConfidenceReason(Confidence.LOW, "no rule explains these dumps")
        )
        if cause.code == "deadlock" and _awaits_a_queued_call(imported):
            yield ConfidenceReason(Confidence.MEDIUM, _QUEUED)
        if cause.code == "link-down":
            yield from _reasons_from_kernel_timing(imported)
        if not any(of_rank[0].ended < 0 for of_rank in progress.pending.values()):
            is_all_guessed = cause.code == "died"
            yield ConfidenceReason(
                Confidence.LOW if is_all_guessed else Confidence.MEDIUM, _NO_COMPLETIONS
            )
        return
    if not imported.job.pgs:
        yield ConfidenceReason(Confidence.LOW, "the dumps hold no operation")
    elif progress.was_moving and not (progress.behind or progress.lagging):
        yield ConfidenceReason(
            Confidence.LOW,
            f"the calls agree, and {wording.with_subject(progress.pending, '[was|were]')} "
            "dumped just after "
            "completing one, so the job seems to have been running. If it hangs, dump it again",
        )
    elif progress.was_moving:
        ranks = sorted(progress.behind | {entry.rank for entry in progress.lagging})
        yield ConfidenceReason(
            Confidence.LOW if progress.pending else Confidence.MEDIUM,
            f"the calls agree, but {wording.with_subject(ranks, '[has|have] yet to finish')} "
            "what others "
            "have completed, so the dumps seem to be of different moments of a running job. If "
            f"it was stuck, look at {wording.ranks(ranks)}",
        )
    elif progress.unretired:
        yield ConfidenceReason(
            Confidence.LOW,
            f"the calls agree, but {wording.with_subject(progress.unretired, '[is|are] still')} "
            "in one to "
            "which all have come. If the job was stuck there, check the roots and the network",
        )
    else:
        unseen = "a wait on a store or for a connection would leave no entry"
        yield ConfidenceReason(
            Confidence.HIGH, f"the calls agree, and none is pending, though {unseen}"
        )
    if not all(pg.traits.records_completion for pg in imported.job.pgs):
        yield ConfidenceReason(Confidence.MEDIUM, _NO_COMPLETIONS)


def _awaits_a_queued_call(imported: ImportedJob) -> bool:
    queued = {match_key(call) for call in imported.trace.calls if call.started is None}
    awaited = (failure.wait.subject for failure in imported.trace.failures)
    return any(match_key(subject) in queued for subject in awaited if isinstance(subject, Call))


def _reasons_from_kernel_timing(imported: ImportedJob) -> Iterator[ConfidenceReason]:
    pending = imported.progress.pending
    idle = [rank for rank, of_rank in pending.items() if not of_rank[0].dump.has_a_kernel_running]
    if 0 < len(idle) < len(pending):
        text = f"look first at {wording.ranks(idle)}, where the GPU had not started the operation"
        yield ConfidenceReason(Confidence.LOW, text)


def _reasons_from_missing_data(
    imported: ImportedJob, cause: Finding | None
) -> Iterator[ConfidenceReason]:
    job, dump_set, progress = imported.job, imported.dump_set, imported.progress
    blamed = cause.culprits if cause and cause.code in ("died", "never-arrived") else ()
    if unseen := set(range(job.world)) - dump_set.dumps.keys() - set(blamed):
        level = Confidence.MEDIUM if cause else Confidence.LOW
        yield ConfidenceReason(level, f"there is no usable dump of {wording.ranks(unseen)}")
    if progress.outdated:
        text = f"what {wording.ranks(progress.outdated)} dumped is from long before the rest"
        yield ConfidenceReason(Confidence.MEDIUM if cause else Confidence.LOW, text)
    if any(pg.is_guessed for pg in job.pgs):
        text = "this old format numbers collectives differently on each rank, and the start is lost"
        yield ConfidenceReason(Confidence.LOW, text)
    if job.ignored:
        names = ", ".join(map(repr, job.ignored[:3])) + (", ..." if len(job.ignored) > 3 else "")
        yield ConfidenceReason(
            Confidence.MEDIUM, f"some entries could not be placed, of the groups {names}"
        )


def notices(imported: ImportedJob) -> list[str]:
    found = describe(imported.dump_set.skipped)
    if any(pg.is_inferred for pg in imported.job.pgs):
        found.append("no dump lists the members of some groups; those that used one count as such")
    dumps = [dump for of_rank in imported.dump_set.dumps.values() for dump in of_rank]
    if (total := sum(map(len, dumps))) > len(imported.trace.calls):
        found.append(
            f"of the {total:,} operations read, the result holds {len(imported.trace.calls):,}"
        )
    return found
