"""Matching sends with receives. A dump has no sequence number that the two ends share.

A channel is one direction between two ranks of a group. Its messages are matched by counting if
both dumps are whole, and otherwise by their sizes and times.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from emulator.incidents.dump import PENDING
from emulator.incidents.process_groups import DumpEntry, EntryLog, RecordedGroup
from emulator.incidents.vocabulary import BATCH_API, LARGEST_SEND_BUFFER
from emulator.model.operations import OpKind

_HISTORY = 64  # how many completed messages are compared to align the two ends of a channel


class _ChannelEnd(NamedTuple):
    """One end of a channel. Its `rows` match the `peer_rows` one to one, in order."""

    rows: Sequence[int]
    peer: EntryLog
    peer_rows: Sequence[int]
    is_answered: bool = False  # the peer has completed its side of the first pending message


class MessageMatcher:
    def __init__(self, pgs: Iterable[RecordedGroup]) -> None:
        self.behind: set[int] = set()  # ranks whose dumps lack what a peer has completed with them
        self._ends: dict[tuple[RecordedGroup, int, int, bool], _ChannelEnd] = {}
        for pg in pgs:
            for ends in pg.sends.keys() & pg.receives.keys():
                self._pair(pg, pg.sends[ends], pg.receives[ends])

    def _pair(self, pg: RecordedGroup, sends: EntryLog, receives: EntryLog) -> None:
        can_count = _can_be_counted(sends) and _can_be_counted(receives)
        rows = {} if can_count else _align(sends, receives)
        for own, peer in ((sends, receives), (receives, sends)):
            if can_count:
                side = _ChannelEnd(own.rows, peer, peer.rows)
                extra = [row for row in peer.rows[len(own.rows) :] if _has_ended(peer, row)]
                is_behind = bool(extra) if own is sends else _exceed_send_buffer(peer, extra)
            else:
                side = _ChannelEnd(rows[own], peer, rows[peer], _is_answered(own, peer))
                is_behind = _ran_past_peer(peer, own)
            self._ends[pg, own.rank, peer.rank, own is sends] = side
            if is_behind:
                self.behind.add(own.rank)

    def _end_of(self, entry: DumpEntry) -> _ChannelEnd | None:
        is_send = entry.operation.signature.kind is OpKind.SEND
        return self._ends.get((entry.pg, entry.rank, entry.peer, is_send))

    def partner(self, entry: DumpEntry) -> DumpEntry | None:
        side = self._end_of(entry)
        if side is None or side.is_answered or (self.behind and entry.ended == PENDING):
            return None
        position = bisect.bisect_left(side.rows, entry.row)
        if position >= min(len(side.rows), len(side.peer_rows)) or side.rows[position] != entry.row:
            return None
        other = DumpEntry(side.peer.rank, entry.pg, side.peer.dump, side.peer_rows[position])
        return None if (back := self._end_of(other)) and back.is_answered else other

    def is_answered(self, entry: DumpEntry) -> bool:
        """Whether the peer has done its part of this pending message, and of its whole batch."""
        dump, rows = entry.dump, [entry.row]
        if entry.is_batched:
            rows = [row for row in range(entry.row, len(dump)) if dump.posted[row] == entry.posted]
        parts = (entry._replace(row=row) for row in rows)
        group = entry.operation.membership
        return all(
            self._is_part_answered(part)
            for part in parts
            if part.operation.is_message and part.operation.membership == group
            if (part.operation.signature.peer or 0) < len(entry.pg.members)
        )

    def _is_part_answered(self, entry: DumpEntry) -> bool:
        side, partner = self._end_of(entry), self.partner(entry)
        return bool(side and side.is_answered) or (partner is not None and partner.ended != PENDING)


def _can_be_counted(log: EntryLog) -> bool:
    """Batched and unbatched messages may go over different communicators."""
    sites = log.dump.sites
    return log.dump.is_whole and len({sites[row].api == BATCH_API for row in log.rows}) == 1


def _has_ended(log: EntryLog, row: int) -> bool:
    return log.dump.ended[row] != PENDING


def _completed(log: EntryLog) -> Iterator[int]:
    """Yields the completed rows, the latest first."""
    return (row for row in reversed(log.rows) if _has_ended(log, row))


def _align(sends: EntryLog, receives: EntryLog) -> dict[EntryLog, list[int]]:
    """Returns each end's pending rows, preceded by those that it completed ahead of its peer."""
    pending = {log: log.pending_rows() for log in (sends, receives)}
    if not all(pending.values()) or _tensors_match(pending):
        return pending
    done = {log: list(itertools.islice(_completed(log), _HISTORY)) for log in pending}
    if all(done.values()) and _tensors_match(done):
        return pending  # the ends were in step so far, so the pending messages really differ
    for lead, ahead in itertools.product(range(1, _HISTORY), pending):
        if lead <= len(done[ahead]):
            rows = pending | {ahead: sorted(done[ahead][:lead] + pending[ahead])}
            if _tensors_match(rows) and _tensors_match(done | {ahead: done[ahead][lead:]}):
                return rows
    return pending


def _tensors_match(rows: dict[EntryLog, list[int]]) -> bool:
    """Whether the two ends' messages have equal dtypes and sizes, as far as both lists go."""
    ends = [map(log.dump.operations.__getitem__, own) for log, own in rows.items()]
    return all(one.payload == other.payload for one, other in zip(*ends, strict=False))


def _completed_since(log: EntryLog, time: int) -> list[int]:
    """Returns the completed rows that were posted after the given time."""
    start = bisect.bisect_right(log.rows, time, key=log.dump.posted.__getitem__)
    return [row for row in log.rows[start:] if _has_ended(log, row)]


def _exceed_send_buffer(log: EntryLog, rows: list[int]) -> bool:
    return sum(log.dump.operations[row].signature.nbytes for row in rows) > LARGEST_SEND_BUFFER


def _last_end(log: EntryLog) -> int | None:
    """Returns when the last completed entry ended, or 0 if that time was not recorded."""
    return next((log.dump.ended[row] for row in _completed(log)), None)


def _is_answered(own: EntryLog, peer: EntryLog) -> bool:
    """Whether the peer completed a message that it posted after this end's last one ended."""
    pending = own.pending_rows()
    if not pending or (end := _last_end(own)) == 0:
        return False
    # A buffered send may end before its receive is posted, so its end proves nothing.
    is_sending = own.operations[0].signature.kind is OpKind.SEND
    if end is None or (is_sending and not _exceed_send_buffer(own, pending[:1])):
        end = max(end or 0, own.dump.posted[pending[0]])
    return bool(_completed_since(peer, end))


def _ran_past_peer(log: EntryLog, peer: EntryLog) -> bool:
    """Whether this end completed more after the peer's last entry than buffering explains."""
    later = _completed_since(log, peer.dump.latest) if _last_end(peer) else []
    is_receiving = log.operations[0].signature.kind is OpKind.RECV
    return (is_receiving and len(later) > 1) or _exceed_send_buffer(log, later)
