"""From the dumps of a job to the trace that the diagnosis reads."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from emulator.incidents.dump import PENDING
from emulator.incidents.files import Evidence
from emulator.incidents.process_groups import Job, Spot, Team, find_teams
from emulator.incidents.progress import Progress
from emulator.incidents.vocabulary import BATCH_API, KINDS
from emulator.model.operations import POINT_TO_POINT, Kind, Signature
from emulator.model.source import Site
from emulator.model.trace.records import (
    Call,
    End,
    Failure,
    Group,
    Stall,
    Status,
    Trace,
    Wait,
    WaitSnapshot,
)

# All entries are compared. The trace holds those that matter, and of the rest each rank's latest.
CALLS_KEPT = 50_000


class Imported(NamedTuple):
    trace: Trace
    evidence: Evidence
    job: Job
    progress: Progress
    teams: dict[Group, Team]


def import_trace(evidence: Evidence) -> Imported:
    job = find_teams(evidence)
    disputes = {(team, seq): kinds for team in job.teams for seq, kinds in _disputes(team)}
    progress = Progress(evidence, job, {place for place, kinds in disputes.items() if kinds > 1})
    waits = progress.waits()
    wanted = {
        *disputes,
        *((it.team, it.seq) for it in waits.values() if not it.operation.is_message),
    }
    kept = dict.fromkeys(_kept(job, wanted))
    kept.update(dict.fromkeys([*waits.values(), *(own[0] for own in progress.pending.values())]))
    kept.update(dict.fromkeys(_odd_messages(job, progress)))
    if progress.was_moving:  # guessed numbers line up only the calls of a job that stands still
        kept = {it: None for it in kept if it.operation.is_message or not it.team.is_guessed}
    partners = {it: progress.channels.partner(it) for it in kept if it.operation.is_message}
    kept.update(dict.fromkeys(filter(None, partners.values())))
    start = min((spot.posted for spot in kept), default=0)
    groups = {team: _group(number, team) for number, team in enumerate(job.teams)}
    calls = _calls(sorted(kept, key=lambda it: (it.posted, it.rank, it.row)), groups, start)
    for spot, partner in partners.items():
        if partner is not None:
            calls[spot].partner, calls[partner].partner = calls[partner], calls[spot]
    trace = Trace(job.world, list(groups.values()), list(calls.values()), is_imported=True)
    trace.is_real, trace.deterministic, trace.digest = True, False, evidence.digest
    trace.duration = max((call.ended or call.posted for call in trace.calls), default=0)
    trace.ends = dict.fromkeys(range(job.world), End(Status.FINISHED, trace.duration))
    if waits:
        _stop(trace, progress, {calls[spot]: spot for spot in waits.values()}, start)
    return Imported(trace, evidence, job, progress, {it: team for team, it in groups.items()})


def _gist(signature: Signature) -> tuple[object, ...]:
    """What members must agree on, and then their shapes."""
    if signature.kind is Kind.ALL_TO_ALL:
        return signature.kind, signature.dtype, None, None
    return signature.kind, signature.dtype, signature.numel, signature.shapes


def _disputes(team: Team) -> Iterator[tuple[int, int]]:
    """Where members first disagree, and first differ at all; each with its number of kinds."""
    numbers: dict[tuple[object, ...], int] = {}
    seen: set[tuple[int, int]] = set()
    for lane in team.collectives.values():
        own = {it: numbers.setdefault(_gist(it.signature), len(numbers)) for it in lane.operations}
        gists = map(own.__getitem__, map(lane.dump.operations.__getitem__, lane.indexes))
        seen.update(zip(map(lane.dump.seqs.__getitem__, lane.indexes), gists, strict=True))
    known, rounds = list(numbers), defaultdict(list)
    for seq, number in seen:
        rounds[seq].append(known[number])
    for count, seq in enumerate(sorted(seq for seq, gists in rounds.items() if len(gists) > 1)):
        is_harmful = len({gist[:3] for gist in rounds[seq]}) > 1
        if is_harmful or count == 0:
            yield seq, len({gist[0] for gist in rounds[seq]})
        if is_harmful:
            return


def _odd_messages(job: Job, progress: Progress) -> Iterator[Spot]:
    """On each channel, the first send that is unlike its receive."""
    for team in job.teams:
        for ends in team.sends.keys() & team.receives.keys():
            lane, both = (
                team.sends[ends],
                team.sends[ends].operations + team.receives[ends].operations,
            )
            if len({_gist(it.signature)[1:] for it in both}) == 1:
                continue
            for send in team.spots(lane, lane.indexes):
                own, other = send.operation.signature, progress.channels.partner(send)
                if other and _gist(other.operation.signature)[1:3] != (own.dtype, own.numel):
                    yield send
                    break


def _kept(job: Job, wanted: set[tuple[Team, int]]) -> Iterator[Spot]:
    dumps = {lane.dump for team in job.teams for lane in team.lanes}
    share = max(CALLS_KEPT // max(len(dumps), 1), 1)
    for team in job.teams:
        for lane in team.lanes:
            # A host that runs ahead can queue more than its share, and that says little.
            last = min(lane.dump.first_pending + share // 4 + 1, len(lane.dump))
            bounds = (bisect.bisect_left(lane.indexes, row) for row in (last - share, last))
            is_cut = len(lane.dump) > share
            yield from team.spots(lane, lane.indexes[slice(*bounds)] if is_cut else lane.indexes)
    for team, seq in sorted(wanted, key=lambda it: it[1]):
        for lane in team.collectives.values():
            if (row := lane.find(seq)) is not None:
                yield Spot(lane.rank, team, lane.dump, row)


def _group(number: int, team: Team) -> Group:
    own = team.membership
    return Group(number, own.name, team.members, own.is_default, own.backend, timeout=team.timeout)


def _calls(spots: list[Spot], groups: dict[Team, Group], start: int) -> dict[Spot, Call]:
    calls = {}
    messages: defaultdict[tuple[Team, int], int] = defaultdict(int)
    for spot in spots:
        (rank, team, dump, row), operation, seq = spot, spot.operation, spot.seq
        site, posted = dump.sites[row], spot.posted - start
        if operation.is_message:
            seq = messages[team, rank] = messages[team, rank] + 1
        if site.api is None and operation.name not in KINDS:
            site = site._replace(api=operation.name)
        call = Call(
            rank, groups[team], team.positions[rank], seq, operation.signature, site, posted
        )
        if spot.ended != PENDING:
            call.ended = max(spot.ended - start, posted)
        calls[spot] = call
    return calls


def _stop(trace: Trace, progress: Progress, heads: dict[Call, Spot], start: int) -> None:
    """One impasse: when the first wait ran out, if a rank came after that; else at the end."""
    time = trace.duration if progress.lateness is None else progress.lateness.deadline - start
    time = max(time, min(call.posted for call in heads))  # or no wait would have failed
    trace.duration = max(trace.duration, time)
    waits = {call.rank: Wait(call.rank, call, call.site, call.posted) for call in heads}
    last: dict[int, Call] = {}
    for call in trace.calls:
        last[call.rank] = call
        if call in heads:
            call.ended = None
        elif call.ended is None and call.rank in waits and call.group.backend != "gloo":
            call.started = 0 if _runs_beside(call, waits[call.rank]) else None
    impasse = WaitSnapshot(time, {rank: wait for rank, wait in waits.items() if wait.since <= time})
    trace.failures = [Failure(wait, impasse, None) for wait in impasse.waits.values()]
    idle = {rank for team in {spot.team for spot in heads.values()} for rank in progress.idle(team)}
    for rank in sorted(idle):
        site, since = (last[rank].site, last[rank].posted) if rank in last else (Site(), 0)
        if since <= time:
            impasse.waits[rank] = waits[rank] = Wait(rank, Stall.SILENT, site, since)
    trace.ends |= {rank: End(Status.STUCK, trace.duration, wait=it) for rank, it in waits.items()}
    trace.ends |= dict.fromkeys(progress.missing, End(Status.KILLED, time))


def _runs_beside(call: Call, wait: Wait) -> bool:
    """The parts of a batch do, and asynchronous messages, each pair having a stream of its own."""
    if wait.site.api in ("isend", "irecv") and call.signature.kind in POINT_TO_POINT:
        return isinstance(wait.subject, Call) and call.peer != wait.subject.peer
    return call.site.api == wait.site.api == BATCH_API and call.posted == wait.since
