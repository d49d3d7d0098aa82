"""How far a diagnosis of dumps can be trusted, and why."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, Verdict
from emulator.incidents.files import describe
from emulator.incidents.to_trace import Imported
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.records import Call


class Confidence(enum.IntEnum):
    LOW = enum.auto()
    MEDIUM = enum.auto()
    HIGH = enum.auto()


class Reason(NamedTuple):
    allows: Confidence
    text: str


_UNRECORDED = "a dump does not say why a rank stopped: it may be stuck, slow or finished"
_GROUNDS = {
    "deadlock": Reason(Confidence.HIGH, "each of these ranks has recorded the call that it is in"),
    "stalled": Reason(Confidence.MEDIUM, f"the calls show who is waited for, but {_UNRECORDED}"),
    "left-early": Reason(Confidence.MEDIUM, f"the calls show who differs, but {_UNRECORDED}"),
    "died": Reason(Confidence.MEDIUM, "the only sign of a death is that a file is not there"),
    "slow-rank": Reason(Confidence.MEDIUM, "this rests on the ranks' clocks agreeing"),
    "never-arrived": Reason(Confidence.LOW, "the ranks that would tell have no usable dump"),
    "link-down": Reason(Confidence.LOW, "dumps of a job that is still running can look the same"),
    "split-mismatch": Reason(Confidence.HIGH, "the dumps record each rank's totals"),
}
_QUEUED = "a later call is taken to queue behind those, as an asynchronous one need not"
_GLOO = "Gloo records no sends and receives, and an operation that failed as if it had ended well"


def why_inconclusive(imported: Imported) -> Finding | None:
    """For dumps that show no fault. The rank that others wait for shows none in its own."""
    world, read = imported.job.world, imported.evidence.dumps.keys()
    if 2 * len(read) <= world:
        unread = wording.ranks(set(range(world)) - read)
        message = f"only {len(read)} of {world} ranks left a usable dump; {unread} did not"
        advice = "Those show no fault, but the others may. Give the dumps of most ranks, whole."
    elif not imported.job.teams:
        message = "the dumps hold no operation"
        advice = "Gloo records no messages. On NCCL, check that the job has a trace buffer."
    else:
        return None
    return Finding("inconclusive-dumps", message, (), advice, (), imported.trace.duration)


def assess(imported: Imported, cause: Finding | None) -> tuple[Confidence, str]:
    reasons = [*_grounds(imported, cause), *_gaps(imported, cause)]
    return min(it.allows for it in reasons), "; ".join(it.text for it in reasons)


def _grounds(imported: Imported, cause: Finding | None) -> Iterator[Reason]:
    progress, has_gloo = imported.progress, any(team.is_gloo for team in imported.job.teams)
    if cause is not None and cause.verdict is Verdict.MISMATCH:
        default = Reason(Confidence.HIGH, "the dumps record the calls that differ")
        yield _GROUNDS.get(cause.code, default)
        return
    if cause is not None:
        yield _GROUNDS.get(cause.code, Reason(Confidence.LOW, "no rule explains these dumps"))
        if cause.code == "deadlock" and _awaits_a_queued_call(imported):
            yield Reason(Confidence.MEDIUM, _QUEUED)
        if cause.code == "link-down":
            yield from _by_the_timing(imported)
        if not any(own[0].ended < 0 for own in progress.pending.values()):
            is_all_guessed = cause.code == "died"
            yield Reason(Confidence.LOW if is_all_guessed else Confidence.MEDIUM, _GLOO)
        return
    if not imported.job.teams:
        yield Reason(Confidence.LOW, "the dumps hold no operation")
    elif progress.was_moving and not (progress.behind or progress.lagging):
        yield Reason(
            Confidence.LOW,
            f"the calls agree, and {wording.they(progress.pending, '[was|were]')} "
            "dumped just after "
            "completing one, so the job seems to have been running. If it hangs, dump it again",
        )
    elif progress.was_moving:
        ranks = sorted(progress.behind | {spot.rank for spot in progress.lagging})
        yield Reason(
            Confidence.LOW if progress.pending else Confidence.MEDIUM,
            f"the calls agree, but {wording.they(ranks, '[has|have] yet to finish')} what others "
            "have completed, so the dumps seem to be of different moments of a running job. If "
            f"it was stuck, look at {wording.ranks(ranks)}",
        )
    elif progress.unretired:
        yield Reason(
            Confidence.LOW,
            f"the calls agree, but {wording.they(progress.unretired, '[is|are] still')} in one to "
            "which all have come. If the job was stuck there, check the roots and the network",
        )
    else:
        unseen = "a wait on a store or for a connection would leave no entry"
        yield Reason(Confidence.HIGH, f"the calls agree, and none is pending, though {unseen}")
    if has_gloo:
        yield Reason(Confidence.MEDIUM, _GLOO)


def _awaits_a_queued_call(imported: Imported) -> bool:
    def meeting(call: Call) -> object:
        is_message = call.signature.kind in POINT_TO_POINT
        return frozenset((call, call.partner)) if is_message else (call.group, call.seq)

    queued = {meeting(call) for call in imported.trace.calls if call.started is None}
    awaited = (failure.wait.subject for failure in imported.trace.failures)
    return any(meeting(it) in queued for it in awaited if isinstance(it, Call))


def _by_the_timing(imported: Imported) -> Iterator[Reason]:
    pending = imported.progress.pending
    idle = [rank for rank, own in pending.items() if not own[0].dump.has_a_kernel_running]
    if 0 < len(idle) < len(pending):
        text = f"look first at {wording.ranks(idle)}, where the GPU had not started the operation"
        yield Reason(Confidence.LOW, text)


def _gaps(imported: Imported, cause: Finding | None) -> Iterator[Reason]:
    job, evidence, progress = imported.job, imported.evidence, imported.progress
    blamed = cause.culprits if cause and cause.code in ("died", "never-arrived") else ()
    if unseen := set(range(job.world)) - evidence.dumps.keys() - set(blamed):
        level = Confidence.MEDIUM if cause else Confidence.LOW
        yield Reason(level, f"there is no usable dump of {wording.ranks(unseen)}")
    if progress.outdated:
        text = f"what {wording.ranks(progress.outdated)} dumped is from long before the rest"
        yield Reason(Confidence.MEDIUM if cause else Confidence.LOW, text)
    if any(team.is_guessed for team in job.teams):
        text = "this old format numbers collectives differently on each rank, and the start is lost"
        yield Reason(Confidence.LOW, text)
    if job.ignored:
        names = ", ".join(map(repr, job.ignored[:3])) + ", ..." * (len(job.ignored) > 3)
        yield Reason(Confidence.MEDIUM, f"some entries could not be placed, of the groups {names}")


def notices(imported: Imported) -> list[str]:
    found = describe(imported.evidence.skipped)
    if any(team.is_inferred for team in imported.job.teams):
        found.append("no dump lists the members of some groups; those that used one count as such")
    dumps = [dump for own in imported.evidence.dumps.values() for dump in own]
    if (total := sum(map(len, dumps))) > len(imported.trace.calls):
        found.append(
            f"of the {total:,} operations read, the result holds {len(imported.trace.calls):,}"
        )
    return found
