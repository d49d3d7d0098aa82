"""Pairing sends with receives, which no number in a dump does."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from emulator.backends.nccl.rules import SEND_BUFFERS
from emulator.incidents.dump import PENDING
from emulator.incidents.process_groups import Lane, Spot, Team
from emulator.incidents.vocabulary import BATCH_API
from emulator.model.operations import Kind

_HISTORY = 64  # of a channel's messages, by whose sizes its two ends are lined up


class _Side(NamedTuple):
    """A lane's entries that pair off in order with those of the other end."""

    rows: Sequence[int]
    peer: Lane
    peer_rows: Sequence[int]
    is_answered: bool = False  # the peer has completed what its first pending one waits for


class Channels:
    def __init__(self, teams: Iterable[Team]) -> None:
        self.behind: set[int] = set()  # ranks whose dumps lack what a peer has completed with them
        self._sides: dict[tuple[Team, int, int, bool], _Side] = {}
        for team in teams:
            for ends in team.sends.keys() & team.receives.keys():
                self._pair(team, team.sends[ends], team.receives[ends])

    def _pair(self, team: Team, sends: Lane, receives: Lane) -> None:
        can_count = _can_be_counted(sends) and _can_be_counted(receives)
        rows = {} if can_count else _lined_up(sends, receives)
        for own, peer in ((sends, receives), (receives, sends)):
            if can_count:
                side = _Side(own.indexes, peer, peer.indexes)
                unmet = [it for it in peer.indexes[len(own.indexes) :] if _is_over(peer, it)]
                is_behind = bool(unmet) and (own is sends or _outgrow_the_buffer(peer, unmet))
            else:
                side = _Side(rows[own], peer, rows[peer], _is_answered(own, peer))
                is_behind = _went_on_without(peer, own)
            self._sides[team, own.rank, peer.rank, own is sends] = side
            self.behind.update([own.rank] * is_behind)

    def _side(self, spot: Spot) -> _Side | None:
        is_send = spot.operation.signature.kind is Kind.SEND
        return self._sides.get((spot.team, spot.rank, spot.peer, is_send))

    def partner(self, spot: Spot) -> Spot | None:
        side = self._side(spot)
        if side is None or side.is_answered or (self.behind and spot.ended == PENDING):
            return None
        place = bisect.bisect_left(side.rows, spot.row)
        if place >= min(len(side.rows), len(side.peer_rows)) or side.rows[place] != spot.row:
            return None
        other = Spot(side.peer.rank, spot.team, side.peer.dump, side.peer_rows[place])
        return None if (back := self._side(other)) and back.is_answered else other

    def is_answered(self, spot: Spot) -> bool:
        """Whether the peer has done its part of this pending message, and of its whole batch."""
        dump, rows = spot.dump, [spot.row]
        if spot.is_batched:
            rows = [it for it in range(spot.row, len(dump)) if dump.posted[it] == spot.posted]
        parts = (spot._replace(row=row) for row in rows)
        group = spot.operation.membership
        return all(
            self._has_its_answer(part)
            for part in parts
            if part.operation.is_message and part.operation.membership == group
            if (part.operation.signature.peer or 0) < len(spot.team.members)
        )

    def _has_its_answer(self, spot: Spot) -> bool:
        side, partner = self._side(spot), self.partner(spot)
        return bool(side and side.is_answered) or (partner is not None and partner.ended != PENDING)


def _can_be_counted(lane: Lane) -> bool:
    """Batched and unbatched messages may go over different communicators."""
    sites = lane.dump.sites
    return lane.dump.is_whole and len({sites[it].api == BATCH_API for it in lane.indexes}) == 1


def _is_over(lane: Lane, row: int) -> bool:
    return lane.dump.ended[row] != PENDING


def _pending(lane: Lane) -> list[int]:
    start = bisect.bisect_left(lane.indexes, lane.dump.first_pending)
    return [row for row in lane.indexes[start:] if not _is_over(lane, row)]


def _lined_up(sends: Lane, receives: Lane) -> dict[Lane, list[int]]:
    """The pending entries, after those that one end has completed ahead of the other."""
    pending = {lane: _pending(lane) for lane in (sends, receives)}
    if not all(pending.values()) or _agree(pending):
        return pending
    done = {it: [row for row in it.indexes if _is_over(it, row)][-_HISTORY:] for it in pending}
    if all(done.values()) and _agree({lane: rows[::-1] for lane, rows in done.items()}):
        return pending  # in step so far, so these do differ
    for lead, ahead in itertools.product(range(1, _HISTORY), pending):
        if lead <= len(done[ahead]):
            rows = pending | {ahead: sorted(done[ahead][-lead:] + pending[ahead])}
            earlier = done | {ahead: done[ahead][:-lead]}
            if _agree(rows) and _agree({lane: own[::-1] for lane, own in earlier.items()}):
                return rows
    return pending


def _agree(rows: dict[Lane, list[int]]) -> bool:
    """Whether two lanes' tensors are alike, as far as both go."""
    ends = [map(lane.dump.operations.__getitem__, own) for lane, own in rows.items()]
    return all(
        len({(it.signature.dtype, it.signature.numel) for it in pair}) == 1
        for pair in zip(*ends, strict=False)
    )


def _completed_since(lane: Lane, time: int) -> list[int]:
    """Those that were even posted after this time."""
    start = bisect.bisect_right(lane.indexes, time, key=lane.dump.posted.__getitem__)
    return [row for row in lane.indexes[start:] if _is_over(lane, row)]


def _outgrow_the_buffer(lane: Lane, rows: list[int]) -> bool:
    return sum(lane.dump.operations[row].signature.nbytes for row in rows) > max(SEND_BUFFERS)


def _last_end(lane: Lane) -> int | None:
    """Of its last completed entry; 0 if that time was not recorded."""
    return next((lane.dump.ended[it] for it in reversed(lane.indexes) if _is_over(lane, it)), None)


def _is_answered(own: Lane, peer: Lane) -> bool:
    """Where counting fails, by the clock: what began after a message ended is a later one."""
    pending = _pending(own)
    if not pending or (end := _last_end(own)) == 0:
        return False
    # But a send that was buffered may end before its own receive begins.
    is_sending = own.operations[0].signature.kind is Kind.SEND
    if end is None or (is_sending and not _outgrow_the_buffer(own, pending[:1])):
        end = max(end or 0, own.dump.posted[pending[0]])
    return bool(_completed_since(peer, end))


def _went_on_without(lane: Lane, peer: Lane) -> bool:
    """Whether it completed more after the peer's dump ends than a buffer explains."""
    later = _completed_since(lane, peer.dump.latest) if _last_end(peer) else []
    is_receiving = lane.operations[0].signature.kind is Kind.RECV
    return (is_receiving and len(later) > 1) or _outgrow_the_buffer(lane, later)
