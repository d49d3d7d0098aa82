"""How far each rank had got: what it was waiting in, and whether the job stood still at all.

Few dumps say when they were taken. Ranks that seem to wait are taken to be stuck, unless they
had only just begun, or one dump shows something done that another shows still to do.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from emulator.incidents.dump import PENDING
from emulator.incidents.files import Evidence
from emulator.incidents.message_pairs import Channels
from emulator.incidents.process_groups import Job, Lane, Spot, Team
from emulator.incidents.vocabulary import ROOTED
from emulator.model.operations import Kind
from emulator.model.units import SECOND

_MOST_PENDING = 256  # of a lane. The rest only queue behind these
_A_MOMENT = 10 * SECOND


class Lateness(NamedTuple):
    deadline: int
    team: Team
    seq: int | None  # of a collective


class Progress:
    def __init__(self, evidence: Evidence, job: Job, disputed: set[tuple[Team, int]]) -> None:
        self._evidence, self._job, self._disputed = evidence, job, disputed
        self.channels = Channels(job.teams)
        self.outdated: set[int] = set()  # their dumps are from long before the others
        self.behind: set[int] = set(self.channels.behind)  # their dumps are from a little before
        self.unretired: set[int] = set()  # on Gloo, in a collective to which all have come
        self.pending: defaultdict[int, list[Spot]] = defaultdict(list)
        self._reached: dict[Team, int] = {}
        self._done = {team: self._last_done(team) for team in job.teams}
        for team in job.teams:
            self._find_those_behind(team)
        self.behind -= self.outdated
        self._reached.clear()  # now without the outdated
        without = set(range(job.world)) - evidence.dumps.keys() - evidence.damaged
        # Where most files are not there, they were not collected.
        self.missing = without if 2 * len(without) <= job.world else set()
        late = (*self._late_collectives(), *self._late_messages())
        self.lateness = min(late, key=lambda it: it.deadline, default=None)
        for spot in (spot for team in job.teams for spot in self._unfinished(team)):
            if spot.rank not in self.outdated:
                self.pending[spot.rank].append(spot)
        for own in self.pending.values():
            own.sort(key=lambda spot: (spot.posted, spot.row))
        heads = [own[0] for own in self.pending.values()]
        self.lagging = [spot for spot in heads if self._is_done_elsewhere(spot)]
        now = max(dump.latest for own in evidence.dumps.values() for dump in own)
        self.is_overdue = any(0 < it.operation.timeout < now - it.posted for it in heads)
        # One fresh dump may be the last act of a rank that failed; a missing file needs a reason.
        fresh = sum(0 < it.dump.taken < it.posted + _A_MOMENT for it in heads)
        is_in_flight = 0 < len(heads) <= 2 * fresh and not self.missing
        self.was_moving = bool(self.behind or self.lagging or is_in_flight) and not self.is_overdue

    def has_a_dump(self, rank: int, team: Team) -> bool:
        """An empty one may be of either backend."""
        dumps = () if rank in self.outdated else self._evidence.dumps.get(rank, ())
        return any(dump.backend in (team.membership.backend, None) for dump in dumps)

    def idle(self, team: Team) -> list[int]:
        """The members that wait in nothing that was recorded."""
        ranks = (rank for rank in team.members if rank not in self.pending)
        return [rank for rank in ranks if self.has_a_dump(rank, team) and rank not in self.behind]

    def waits(self) -> dict[int, Spot]:
        """Each rank's oldest entry; but rather one that lacks a rank which has stopped."""
        if self.was_moving:
            return {}
        reached: dict[Team, float] = {}
        stopped: dict[Team, set[int]] = {}
        for team in {spot.team for own in self.pending.values() for spot in own}:
            stopped[team] = {*self.idle(team), *self.missing.intersection(team.members)}
            seqs = (_last_seq(team, rank) for rank in stopped[team])
            reached[team] = min(seqs, default=float("inf"))

        def lacks_one(spot: Spot) -> bool:
            if not spot.operation.is_message:
                return spot.seq > reached[spot.team]
            return spot.peer in stopped[spot.team] and self.channels.partner(spot) is None

        return {
            rank: next(filter(lacks_one, own), None) or self._least_served(own)
            for rank, own in sorted(self.pending.items())
        }

    def _least_served(self, pending: list[Spot]) -> Spot:
        """The oldest. Of a batch, which ends as one, the message that is farthest from ending."""

        def service(spot: Spot) -> int:
            if (partner := self.channels.partner(spot)) is None:
                return 0
            queue = self.pending.get(partner.rank)
            return 2 if not queue or partner.posted <= queue[0].posted else 1

        batch = [it for it in pending if it.posted == pending[0].posted and it.is_batched]
        return min(batch, key=service) if pending[0].is_batched else pending[0]

    def _last_done(self, team: Team) -> Spot | None:
        """The latest collective that is known to have had all its members."""
        latest = (next(self._done_by(team, lane), None) for lane in team.collectives.values())
        return max(filter(None, latest), key=lambda spot: spot.seq, default=None)

    def _done_by(self, team: Team, lane: Lane) -> Iterator[Spot]:
        reached = self._reached_by_all(team) if team.is_gloo else 0
        for spot in team.spots(lane, reversed(lane.indexes)):
            is_over = spot.ended != PENDING and spot.operation.signature.kind not in ROOTED
            if is_over and not (team.is_gloo and self._may_have_failed(spot, lane, reached)):
                yield spot

    def _reached_by_all(self, team: Team) -> int:
        if team not in self._reached:
            ranks = (rank for rank in team.members if self._can_tell(team, rank))
            self._reached[team] = min((_last_seq(team, rank) for rank in ranks), default=0)
        return self._reached[team]

    def _can_tell(self, team: Team, rank: int) -> bool:
        """A ring that has wrapped may have lost all of a rank's calls on a group seldom used."""
        if rank in team.collectives or not self.has_a_dump(rank, team):
            return rank in team.collectives and rank not in self.outdated
        lane = next(iter(team.collectives.values()), None)
        last = lane.dump.posted[lane.indexes[-1]] if lane and lane.indexes else 0
        dumps = self._evidence.dumps[rank]
        return all(dump.is_whole or not dump or dump.posted[0] < last for dump in dumps)

    def _may_have_failed(self, spot: Spot, lane: Lane, reached: int) -> bool:
        """On Gloo, where only going on shows that an operation ended well."""
        dump, others = spot.dump, self._evidence.dumps[spot.rank]
        if any(other is not dump and other.latest > dump.latest for other in others):
            return False
        if spot.row == len(dump) - 1:
            return True
        if (
            spot.seq <= reached
            or lane.indexes[-1] != len(dump) - 1
            or spot.seq + _MOST_PENDING < lane.last_seq
        ):
            return False
        extra = [row for row in lane.indexes[-_MOST_PENDING:] if dump.seqs[row] > reached]
        if not extra:
            return False
        if 0 < spot.operation.timeout <= dump.posted[-1] - dump.posted[extra[0]]:
            return True  # it timed out, and what followed was refused
        # DDP posts one step's all-reduces without waiting. A second step would repeat the first.
        site, (first, *rest) = dump.sites[extra[0]], (dump.operations[it] for it in extra)
        are_sums = all(it.signature.kind is Kind.ALL_REDUCE for it in (first, *rest))
        is_at_once = site.via is not None or (are_sums and not site.frames)
        return is_at_once and first not in rest and all(dump.sites[it] == site for it in extra)

    def _find_those_behind(self, team: Team) -> None:
        if (done := self._done[team]) is None or team.is_guessed:
            return
        for rank in team.members:
            if _last_seq(team, rank) < done.seq and self._can_tell(team, rank):
                latest = max(dump.latest for dump in self._evidence.dumps[rank])
                is_old = 0 < done.operation.timeout < done.posted - latest
                if any(
                    self._evidence.dumps[rank]
                ):  # else it holds only what is pending, or nothing was recorded
                    (self.outdated if is_old else self.behind).add(rank)

    def _is_done_elsewhere(self, spot: Spot) -> bool:
        if spot.operation.is_message:
            return self.channels.is_answered(spot)
        done = self._done[spot.team]
        return done is not None and spot.ended == PENDING and spot.seq <= done.seq

    def _late_collectives(self) -> Iterator[Lateness]:
        """Collectives that a member reached only after the others' time had run out."""
        for team in self._job.teams:
            lanes = [lane for lane in team.collectives.values() if lane.indexes]
            stuck = (self._first_in_doubt(team, lane) for lane in lanes)
            if (seq := min((spot.seq for spot in stuck if spot), default=None)) is None:
                continue
            found = ((lane, lane.find(seq)) for lane in lanes)
            spots = [
                Spot(it.rank, team, it.dump, index) for it, index in found if index is not None
            ]
            spots.sort(key=lambda spot: spot.posted)
            for one, following in itertools.pairwise(spots):
                if 0 < one.operation.timeout < following.posted - one.posted:
                    yield Lateness(one.posted + one.operation.timeout, team, seq)
                    break

    def _late_messages(self) -> Iterator[Lateness]:
        for team in self._job.teams:
            for lane in (*team.sends.values(), *team.receives.values()):
                spot = next(team.spots(lane, _pending(lane)), None)
                partner = spot and self.channels.partner(spot)
                if spot and partner and 0 < spot.operation.timeout < partner.posted - spot.posted:
                    yield Lateness(spot.posted + spot.operation.timeout, team, None)

    def _first_in_doubt(self, team: Team, lane: Lane) -> Spot | None:
        if team.is_gloo:
            last = Spot(lane.rank, team, lane.dump, lane.indexes[-1])
            return last if self._may_have_failed(last, lane, last.seq) else None
        return next(team.spots(lane, _pending(lane)), None)

    def _unfinished(self, team: Team) -> Iterator[Spot]:
        if not team.is_gloo:
            yield from (spot for lane in team.lanes for spot in team.spots(lane, _pending(lane)))
            return
        # Gloo retires an entry a little after the call has returned, so being retired or not
        # settles nothing. What counts is whether the collective had all its members, in time.
        reached = self._reached_by_all(team)
        has_lost_one = not self.missing.isdisjoint(team.members)
        for lane in team.collectives.values():
            for spot in {*self._doubtful(team, lane), *team.spots(lane, _pending(lane))}:
                was_late = self.lateness is not None and self.lateness[1:] == (team, spot.seq)
                if (
                    spot.seq > reached
                    or was_late
                    or has_lost_one
                    or (team, spot.seq) in self._disputed
                ):
                    yield spot
                elif spot.ended == PENDING:
                    self.unretired.add(spot.rank)

    def _doubtful(self, team: Team, lane: Lane) -> Iterator[Spot]:
        latest, reached = team.spots(lane, reversed(lane.indexes)), self._reached_by_all(team)
        return itertools.takewhile(lambda it: self._may_have_failed(it, lane, reached), latest)


def _pending(lane: Lane) -> Iterator[int]:
    ended, first = lane.dump.ended, lane.dump.first_pending
    recent = itertools.takewhile(first.__le__, reversed(lane.indexes))
    return iter([index for index in recent if ended[index] == PENDING][: -_MOST_PENDING - 1 : -1])


def _last_seq(team: Team, rank: int) -> int:
    return team.collectives[rank].last_seq if rank in team.collectives else 0
