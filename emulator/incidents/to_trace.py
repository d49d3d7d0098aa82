"""From the dumps of a job to the trace that the diagnosis reads."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from emulator.incidents.dump import PENDING
from emulator.incidents.files import DumpSet
from emulator.incidents.process_groups import (
    CollectiveId,
    DumpEntry,
    RecordedGroup,
    RecordedJob,
    find_groups,
)
from emulator.incidents.progress import JobProgress
from emulator.incidents.unlisted import reopen_unanswered_messages
from emulator.incidents.vocabulary import BATCH_API, KINDS
from emulator.model.operations import OPERATIONS, POINT_TO_POINT, OpKind, Shape, Signature
from emulator.model.recorder_entries import NO_DESCRIPTION
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import Failure, NoProgress, RankEnd, RankWait, Status, WaitSnapshot

# All entries are compared, but the trace keeps only those at fault and each rank's latest.
CALLS_KEPT = 50_000


class _Contract(NamedTuple):
    """What the members of a collective should agree on. An all-to-all's sizes may differ."""

    kind: OpKind
    dtype: str
    numel: int | None
    shapes: tuple[Shape, ...] | None


class ImportedJob(NamedTuple):
    trace: Trace
    dump_set: DumpSet
    job: RecordedJob
    progress: JobProgress
    pgs: dict[Group, RecordedGroup]


def import_trace(dump_set: DumpSet) -> ImportedJob:
    job = find_groups(dump_set)
    reopen_unanswered_messages(dump_set, job)
    mismatches = dict(mismatch for pg in job.pgs for mismatch in _mismatches(pg))
    progress = JobProgress(dump_set, job, {at for at, in_kind in mismatches.items() if in_kind})
    waits = progress.waits()
    decisive = (*waits.values(), *progress.overtaken.values())
    awaited = ((entry.pg, entry.seq) for entry in decisive if not entry.operation.is_message)
    kept = [
        *_entries_to_keep(job, {*mismatches, *awaited}),
        *waits.values(),
        *(queue[0] for queue in progress.pending.values()),
        *_mismatched_sends(job, progress),
    ]
    if progress.was_moving:  # guessed numbers line up only the calls of a job that stands still
        kept = [entry for entry in kept if entry.operation.is_message or not entry.pg.is_guessed]
    messages = (entry for entry in kept if entry.operation.is_message)
    partners = {entry: other for entry in messages if (other := progress.messages.partner(entry))}
    kept = list(dict.fromkeys([*kept, *partners.values()]))
    kept.sort(key=lambda entry: (entry.posted, entry.rank, entry.row))
    start = min((entry.posted for entry in kept), default=0)
    groups = {pg: _group(number, pg) for number, pg in enumerate(job.pgs)}
    calls = _calls(kept, groups, start)
    for entry, partner in partners.items():
        calls[entry].partner, calls[partner].partner = calls[partner], calls[entry]
    implied = _implied_calls(calls, progress) if waits else ()
    in_order = sorted([*implied, *calls.values()], key=lambda call: call.posted)
    trace = Trace(job.world, list(groups.values()), in_order, is_imported=True)
    trace.is_real, trace.deterministic, trace.digest = True, False, dump_set.digest
    trace.duration = max((call.ended or call.posted for call in trace.calls), default=0)
    trace.ends = dict.fromkeys(range(job.world), RankEnd(Status.FINISHED, trace.duration))
    if waits:
        _record_hang(trace, progress, {calls[entry]: entry for entry in waits.values()}, start)
    return ImportedJob(trace, dump_set, job, progress, {group: pg for pg, group in groups.items()})


def match_key(call: Call) -> object:
    """Returns a key that is equal for all sides of one collective, or both ends of a message."""
    if call.signature.kind in POINT_TO_POINT:
        return frozenset((call, call.partner))
    return call.group, call.seq


def _contract(signature: Signature) -> _Contract:
    if OPERATIONS[signature.kind].has_splits:
        return _Contract(signature.kind, signature.dtype, None, None)
    return _Contract(signature.kind, signature.dtype, signature.numel, signature.shapes)


def _mismatches(pg: RecordedGroup) -> Iterator[tuple[CollectiveId, bool]]:
    """Yields the first collective whose entries differ at all, and the first harmful one.

    Each comes with whether the entries differ in their kind.
    """
    ids: dict[_Contract, int] = {}  # numbers are much quicker to hash, once for each entry
    seen: set[tuple[int, int]] = set()
    for log in pg.collectives.values():
        id_of = {op: ids.setdefault(_contract(op.signature), len(ids)) for op in log.operations}
        row_ids = map(id_of.__getitem__, map(log.dump.operations.__getitem__, log.rows))
        seen.update(zip(map(log.dump.seqs.__getitem__, log.rows), row_ids, strict=True))
    contracts, by_seq = list(ids), defaultdict(list)
    for seq, contract_id in seen:
        by_seq[seq].append(contracts[contract_id])
    differing = sorted(seq for seq, found in by_seq.items() if len(found) > 1)
    for seq in differing:
        # Other shapes do no harm, as long as the numbers of elements agree.
        is_harmful = len({(each.kind, each.dtype, each.numel) for each in by_seq[seq]}) > 1
        if is_harmful or seq == differing[0]:
            yield (pg, seq), len({each.kind for each in by_seq[seq]}) > 1
        if is_harmful:
            return


def _mismatched_sends(job: RecordedJob, progress: JobProgress) -> Iterator[DumpEntry]:
    """Yields each channel's first send whose dtype or size differs from its receive's."""
    for pg in job.pgs:
        for ends in pg.sends.keys() & pg.receives.keys():
            sends, receives = pg.sends[ends], pg.receives[ends]
            if len({op.payload for op in sends.operations + receives.operations}) == 1:
                continue
            for send in pg.entries(sends, sends.rows):
                receive = progress.messages.partner(send)
                if receive and receive.operation.payload != send.operation.payload:
                    yield send
                    break


def _entries_to_keep(job: RecordedJob, wanted: set[CollectiveId]) -> Iterator[DumpEntry]:
    dumps = {log.dump for pg in job.pgs for log in pg.logs}
    share = max(CALLS_KEPT // max(len(dumps), 1), 1)
    for pg in job.pgs:
        for log in pg.logs:
            # A host that runs ahead can queue many pending entries, of which the first matter most.
            last = min(log.dump.first_pending + share // 4 + 1, len(log.dump))
            bounds = (bisect.bisect_left(log.rows, row) for row in (last - share, last))
            is_cut = len(log.dump) > share
            yield from pg.entries(log, log.rows[slice(*bounds)] if is_cut else log.rows)
    for pg, seq in sorted(wanted, key=lambda pg_and_seq: pg_and_seq[1]):
        yield from pg.collective(seq)


def _group(number: int, pg: RecordedGroup) -> Group:
    name, backend, is_default = pg.membership.name, pg.membership.backend, pg.membership.is_default
    description = pg.membership.description
    dimension = None if is_default or description in ("", NO_DESCRIPTION) else description
    return Group(number, name, pg.members, is_default, backend, pg.traits, dimension, pg.timeout)


def _calls(
    entries: list[DumpEntry], groups: dict[RecordedGroup, Group], start: int
) -> dict[DumpEntry, Call]:
    calls = {}
    messages: defaultdict[tuple[RecordedGroup, int], int] = defaultdict(int)
    for entry in entries:
        (rank, pg, dump, row), operation, seq = entry, entry.operation, entry.seq
        site, posted = dump.sites[row], entry.posted - start
        if operation.is_message:
            seq = messages[pg, rank] = messages[pg, rank] + 1
        if site.api is None and operation.name not in KINDS:
            site = site._replace(api=operation.name)
        call = Call(rank, groups[pg], pg.positions[rank], seq, operation.signature, site, posted)
        if entry.ended != PENDING:
            call.ended = max(entry.ended - start, posted)
        calls[entry] = call
    return calls


def _implied_calls(calls: dict[DumpEntry, Call], progress: JobProgress) -> Iterator[Call]:
    """Yields the calls that ranks have finished without listing them, where others list theirs."""
    finished, furthest = progress.unlisted.finished, progress.unlisted.furthest
    listed: dict[CollectiveId, Call] = {}
    for entry, call in calls.items():
        if not entry.operation.is_message and entry.seq <= furthest[entry.pg]:
            listed.setdefault((entry.pg, entry.seq), call)
    for (pg, seq), like in listed.items():
        site = CallSite(api=like.site.api)
        for rank in (rank for rank, last in finished[pg].items() if last >= seq):
            call = Call(
                rank, like.group, pg.positions[rank], seq, like.signature, site, like.posted
            )
            call.ended = call.posted
            yield call


def _record_hang(
    trace: Trace, progress: JobProgress, awaited: dict[Call, DumpEntry], start: int
) -> None:
    """Marks the waiting ranks as stuck: at the first timeout if a rank came late, or at the end."""
    late = progress.late_arrival
    time = trace.duration if late is None else late.deadline - start
    time = max(time, min(call.posted for call in awaited))  # or no wait would have failed
    trace.duration = max(trace.duration, time)
    waits = {call.rank: RankWait(call.rank, call, call.site, call.posted) for call in awaited}
    last: dict[int, Call] = {}
    for call in trace.calls:
        last[call.rank] = call
        if call in awaited:
            call.ended = None
        elif call.ended is None and call.rank in progress.overtaken:
            call.started = None
        elif call.ended is None and call.rank in waits and call.group.traits.uses_streams:
            call.started = 0 if _is_concurrent(call, waits[call.rank]) else None
    begun = {rank: wait for rank, wait in waits.items() if wait.since <= time}
    snapshot = WaitSnapshot(time, begun)
    trace.failures = [Failure(wait, snapshot, None) for wait in snapshot.waits.values()]
    queued = (entry for queue in progress.pending.values() for entry in queue)
    in_use = {entry.pg for entry in queued if entry.pg.traits.uses_streams}
    in_use |= {entry.pg for entry in awaited.values()}
    for rank in sorted(
        {rank for pg in in_use for rank in progress.idle(pg)}.union(progress.overtaken)
    ):
        site, since = (last[rank].site, last[rank].posted) if rank in last else (CallSite(), 0)
        if since <= time:
            begun[rank] = waits[rank] = RankWait(rank, NoProgress.SILENT, site, since)
    for rank, wait in waits.items():
        trace.ends[rank] = RankEnd(Status.STUCK, trace.duration, wait=wait)
    trace.ends |= dict.fromkeys(progress.missing, RankEnd(Status.KILLED, time))


def _is_concurrent(call: Call, wait: RankWait) -> bool:
    """Whether a call runs beside the awaited one: in its batch, or on another peer's stream."""
    if wait.site.api in ("isend", "irecv") and call.signature.kind in POINT_TO_POINT:
        return isinstance(wait.subject, Call) and call.peer != wait.subject.peer
    return call.site.api == wait.site.api == BATCH_API and call.posted == wait.since
