"""From the dumps of a job to the trace that the diagnosis reads."""

from __future__ import annotations

import bisect
import enum
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from emulator.backends.registry import backend_named
from emulator.incidents.dump import PENDING
from emulator.incidents.entries import RecordedOp
from emulator.incidents.files import DumpSet
from emulator.incidents.process_groups import (
    CollectiveId,
    DumpEntry,
    RecordedGroup,
    RecordedJob,
    find_groups,
)
from emulator.incidents.progress import JobProgress
from emulator.incidents.vocabulary import BATCH_API, KINDS
from emulator.model.operations import OPERATIONS, POINT_TO_POINT, OpKind, Shape, Signature
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import Failure, NoProgress, RankEnd, RankWait, Status, WaitSnapshot

# All entries are compared, but the trace keeps only those at fault and each rank's latest.
CALLS_KEPT = 50_000


class MatchState(enum.Enum):
    """How the members' entries for one collective differ, from the worst way to the mildest."""

    COLLECTIVE_TYPE_MISMATCH = enum.auto()
    SIZE_OR_DTYPE_MISMATCH = enum.auto()
    SHAPE_MISMATCH = enum.auto()  # harmless, since the numbers of elements agree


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
    mismatches = dict(mismatch for pg in job.pgs for mismatch in _mismatches(pg))
    of_other_types = {
        collective
        for collective, state in mismatches.items()
        if state is MatchState.COLLECTIVE_TYPE_MISMATCH
    }
    progress = JobProgress(dump_set, job, of_other_types)
    waits = progress.waits()
    wanted = {
        *mismatches,
        *(
            CollectiveId(entry.pg, entry.seq)
            for entry in waits.values()
            if not entry.operation.is_message
        ),
    }
    kept = dict.fromkeys(_entries_to_keep(job, wanted))
    kept.update(
        dict.fromkeys([*waits.values(), *(queue[0] for queue in progress.pending.values())])
    )
    kept.update(dict.fromkeys(_mismatched_sends(job, progress)))
    if progress.was_moving:  # guessed numbers line up only the calls of a job that stands still
        kept = {
            entry: None for entry in kept if entry.operation.is_message or not entry.pg.is_guessed
        }
    partners = {
        entry: progress.messages.partner(entry) for entry in kept if entry.operation.is_message
    }
    kept.update(dict.fromkeys(filter(None, partners.values())))
    start = min((entry.posted for entry in kept), default=0)
    groups = {pg: _group(number, pg) for number, pg in enumerate(job.pgs)}
    calls = _calls(
        sorted(kept, key=lambda entry: (entry.posted, entry.rank, entry.row)), groups, start
    )
    for entry, partner in partners.items():
        if partner is not None:
            calls[entry].partner, calls[partner].partner = calls[partner], calls[entry]
    trace = Trace(job.world, list(groups.values()), list(calls.values()), is_imported=True)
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


def _match_state(differing: list[_Contract]) -> MatchState:
    if len({contract.kind for contract in differing}) > 1:
        return MatchState.COLLECTIVE_TYPE_MISMATCH
    if len({(contract.dtype, contract.numel) for contract in differing}) > 1:
        return MatchState.SIZE_OR_DTYPE_MISMATCH
    return MatchState.SHAPE_MISMATCH


def _mismatches(pg: RecordedGroup) -> Iterator[tuple[CollectiveId, MatchState]]:
    """Yields the first collective whose entries differ at all, and the first harmful one."""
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
        state = _match_state(by_seq[seq])
        is_harmful = state is not MatchState.SHAPE_MISMATCH
        if is_harmful or seq == differing[0]:
            yield CollectiveId(pg, seq), state
        if is_harmful:
            return


def _mismatched_sends(job: RecordedJob, progress: JobProgress) -> Iterator[DumpEntry]:
    """Yields each channel's first send whose dtype or size differs from its receive's."""

    def data_of(operation: RecordedOp) -> tuple[str, int]:
        return operation.signature.dtype, operation.signature.numel

    for pg in job.pgs:
        for ends in pg.sends.keys() & pg.receives.keys():
            sends, receives = pg.sends[ends], pg.receives[ends]
            if len(set(map(data_of, sends.operations + receives.operations))) == 1:
                continue
            for send in pg.entries(sends, sends.rows):
                receive = progress.messages.partner(send)
                if receive and data_of(receive.operation) != data_of(send.operation):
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
    for pg, seq in sorted(wanted, key=lambda collective: collective.seq):
        for log in pg.collectives.values():
            if (row := log.find(seq)) is not None:
                yield DumpEntry(log.rank, pg, log.dump, row)


def _group(number: int, pg: RecordedGroup) -> Group:
    membership = pg.membership
    return Group(
        number,
        membership.name,
        pg.members,
        membership.is_default,
        membership.backend,
        backend_named(membership.backend).traits,
        timeout=pg.timeout,
    )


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


def _record_hang(
    trace: Trace, progress: JobProgress, awaited: dict[Call, DumpEntry], start: int
) -> None:
    """Marks the waiting ranks as stuck: at the first timeout if a rank came late, or at the end."""
    time = (
        trace.duration if progress.late_arrival is None else progress.late_arrival.deadline - start
    )
    time = max(time, min(call.posted for call in awaited))  # or no wait would have failed
    trace.duration = max(trace.duration, time)
    waits = {call.rank: RankWait(call.rank, call, call.site, call.posted) for call in awaited}
    last: dict[int, Call] = {}
    for call in trace.calls:
        last[call.rank] = call
        if call in awaited:
            call.ended = None
        elif call.ended is None and call.rank in waits and call.group.traits.uses_streams:
            call.started = 0 if _is_concurrent(call, waits[call.rank]) else None
    begun = {rank: wait for rank, wait in waits.items() if wait.since <= time}
    snapshot = WaitSnapshot(time, begun)
    trace.failures = [Failure(wait, snapshot, None) for wait in snapshot.waits.values()]
    idle = {rank for pg in {entry.pg for entry in awaited.values()} for rank in progress.idle(pg)}
    for rank in sorted(idle):
        site, since = (last[rank].site, last[rank].posted) if rank in last else (CallSite(), 0)
        if since <= time:
            begun[rank] = waits[rank] = RankWait(rank, NoProgress.SILENT, site, since)
    trace.ends |= {
        rank: RankEnd(Status.STUCK, trace.duration, wait=wait) for rank, wait in waits.items()
    }
    trace.ends |= dict.fromkeys(progress.missing, RankEnd(Status.KILLED, time))


def _is_concurrent(call: Call, wait: RankWait) -> bool:
    """Whether a call runs beside the awaited one: in its batch, or on another peer's stream."""
    if wait.site.api in ("isend", "irecv") and call.signature.kind in POINT_TO_POINT:
        return isinstance(wait.subject, Call) and call.peer != wait.subject.peer
    return call.site.api == wait.site.api == BATCH_API and call.posted == wait.since
