"""What ranks have finished, where their dumps do not list it.

A dump that was taken with `onlyActive` leaves out every call that has completed. Since torch 2.15,
the entry of a batched message does not say whether the message has completed.
"""

from __future__ import annotations

from emulator.incidents.dump import PENDING, Dump
from emulator.incidents.files import DumpSet
from emulator.incidents.process_groups import EntryLog, RecordedGroup, RecordedJob


class UnlistedCalls:
    """How far each member of each group has got, if its dump holds no completed call."""

    def __init__(self, dump_set: DumpSet, job: RecordedJob) -> None:
        dumps = [dump for of_rank in dump_set.dumps.values() for dump in of_rank]
        self._longest = max(map(len, dumps))
        # On these groups, the status may hold a message's number in place of a collective's.
        self._with_messages = {name for dump in dumps for name in dump.groups_with_messages}
        self.ahead_of_the_watchdog: set[int] = set()
        # For each group, the number of the last collective that a rank has finished.
        self.finished: dict[RecordedGroup, dict[int, int]] = {pg: {} for pg in job.pgs}
        self.furthest = dict.fromkeys(job.pgs, 0)
        if any(dump.lists_only_pending for dump in dumps):
            for pg in job.pgs:
                if pg.traits.records_completion and not any(
                    log.dump.misnumbered for log in pg.logs
                ):
                    self._from_status(pg, dump_set)
                    self._from_entries(pg)
                    self.furthest[pg] = max(self.finished[pg].values(), default=0)

    def _from_status(self, pg: RecordedGroup, dump_set: DumpSet) -> None:
        name = pg.membership.name
        for rank in () if name in self._with_messages else pg.members:
            for dump in dump_set.dumps.get(rank, ()):
                is_listed = name in dump.last_completed and dump.members.get(name) == pg.members
                if dump.lists_only_pending and is_listed:
                    self.finished[pg][rank] = dump.last_completed[name]

    def _from_entries(self, pg: RecordedGroup) -> None:
        """Collectives end in order, and a message carries the number of the one before it."""
        finished = self.finished[pg]
        for log in (*pg.sends.values(), *pg.receives.values()):
            if log.dump.lists_only_pending and log.rank not in pg.collectives:
                finished[log.rank] = max(finished.get(log.rank, 0), log.last_seq)
        for rank, log in pg.collectives.items():
            if not (log.dump.lists_only_pending and log.rows):
                continue
            before = log.dump.seqs[log.rows[0]] - 1
            if finished.setdefault(rank, before) < before and not self._may_be_full(log.dump):
                self.ahead_of_the_watchdog.add(rank)
                finished[rank] = before
            finished[rank] = min(finished[rank], before)

    def _may_be_full(self, dump: Dump) -> bool:
        """A ring buffer that is full of pending calls may have lost earlier pending ones."""
        return len(dump) == self._longest


def reopen_unanswered_messages(dump_set: DumpSet, job: RecordedJob) -> None:
    """Marks an unconfirmed message as pending if counting shows that it has no other end."""

    def reopen(pg: RecordedGroup, own: EntryLog, peer: int, other_end: EntryLog | None) -> None:
        dumps = dump_set.dumps.get(peer, ())
        if not (own.dump.unconfirmed and dumps and own.rows):
            return
        # A ring buffer that has wrapped allows counting only from the group's last collective.
        since = 0 if all(it.is_whole for it in (own.dump, *dumps)) else own.last_seq
        has_own = own.dump.is_whole or _reaches_back(pg, own.rank, own, since)
        has_peers = all(it.is_whole for it in dumps) or _reaches_back(pg, peer, other_end, since)
        if has_own and has_peers:
            unanswered = _rows_since(own, since)[len(_rows_since(other_end, since)) :]
            for row in own.dump.unconfirmed.intersection(unanswered):
                own.dump.ended[row] = PENDING

    for pg in job.pgs:
        for (sender, receiver), log in pg.sends.items():
            reopen(pg, log, receiver, pg.receives.get((sender, receiver)))
        for (sender, receiver), log in pg.receives.items():
            reopen(pg, log, sender, pg.sends.get((sender, receiver)))


def _rows_since(messages: EntryLog | None, seq: int) -> list[int]:
    """A message carries the number of the collective before it."""
    return [row for row in messages.rows if messages.dump.seqs[row] >= seq] if messages else []


def _reaches_back(pg: RecordedGroup, rank: int, messages: EntryLog | None, seq: int) -> bool:
    """Whether the rank's dump has all its messages since that collective."""
    logs = (pg.collectives.get(rank), seq), (messages, seq - 1)
    return any(log and log.rows and log.dump.seqs[log.rows[0]] <= last for log, last in logs)
