"""How far each rank had got: what it was waiting in, and whether the job stood still at all.

Few dumps say when they were taken. Ranks with pending entries count as stuck, unless those entries
had only just been posted, or one dump shows as completed what another has yet to post. A rank that
shows as pending what others have completed has stopped, if the rest of the job stands still.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from emulator.incidents.dump import PENDING
from emulator.incidents.files import DumpSet
from emulator.incidents.message_pairs import MessageMatcher
from emulator.incidents.process_groups import (
    CollectiveId,
    DumpEntry,
    EntryLog,
    RecordedGroup,
    RecordedJob,
)
from emulator.incidents.unlisted import UnlistedCalls
from emulator.model.operations import OPERATIONS, OpKind
from emulator.model.units import SECOND

_MOST_PENDING = 256  # for each EntryLog. Later entries only queue behind these
_JUST_POSTED = 10 * SECOND
_MOST_SKEW = 3  # in collectives, between the dumps that one signal makes of a running job
_MOST_BUFFERED = 8  # how many collectives with a root NCCL lets a rank finish ahead of its peers


class LateArrival(NamedTuple):
    """An operation that a rank posted only after its peers' timeout had run out."""

    deadline: int
    pg: RecordedGroup
    seq: int | None  # None for a message


class JobProgress:
    def __init__(self, dump_set: DumpSet, job: RecordedJob, mismatched: set[CollectiveId]) -> None:
        self._dump_set, self._job, self._mismatched = dump_set, job, mismatched
        self.messages = MessageMatcher(job.pgs)
        self.unlisted = UnlistedCalls(dump_set, job)
        self.outdated: set[int] = set()  # ranks whose dumps are much older than the others
        self.behind: set[int] = set(self.messages.behind)  # ranks whose dumps are slightly older
        self.unretired: set[int] = set()  # on Gloo, ranks in a collective that all have joined
        self.pending: defaultdict[int, list[DumpEntry]] = defaultdict(list)
        self._reached: dict[RecordedGroup, int] = {}
        self._done = {pg: self._last_done(pg) for pg in job.pgs}
        for pg in job.pgs:
            self._find_stale_dumps(pg)
            self.behind.update(self._far_behind(pg))
        self.behind -= self.outdated
        self._reached.clear()  # to be recomputed without the outdated ranks
        fileless = set(range(job.world)) - dump_set.dumps.keys() - dump_set.damaged
        # If most files are missing, they were not collected, and their ranks did not die.
        self.missing = fileless if 2 * len(fileless) <= job.world else set()
        arrivals = (*self._late_collectives(), *self._late_messages())
        self.late_arrival = min(arrivals, key=lambda late: late.deadline, default=None)
        for entry in (entry for pg in job.pgs for entry in self._unfinished(pg)):
            if entry.rank not in self.outdated:
                self.pending[entry.rank].append(entry)
        for queue in self.pending.values():
            queue.sort(key=lambda entry: (entry.posted, entry.row))
        oldest = [queue[0] for queue in self.pending.values()]
        self.lagging = [entry for entry in oldest if self._is_done_elsewhere(entry)]
        now = max(dump.latest for dumps in dump_set.dumps.values() for dump in dumps)
        self.is_overdue = any(0 < entry.operation.timeout < now - entry.posted for entry in oldest)
        # A dump taken just after a call suggests a running job. But one such dump may come from a
        # rank that was failing, so half must be like that, and no rank's file may be missing.
        fresh = sum(map(self._has_just_moved, oldest))
        is_in_flight = 0 < len(oldest) <= 2 * fresh and not self.missing
        # A dump that lists only pending calls was made to explain a hang. One with the watchdog's
        # status would be fresh if its rank were running, but may be a moment older than the rest.
        lags = {rank: lag for rank in self.pending if (lag := self._lag_of(rank))}
        is_far = any(len(lag) > _MOST_SKEW for lag in lags.values())
        is_at_rest = all(
            it.dump.lists_only_pending or (it.dump.last_completed and is_far) for it in oldest
        )
        has_moved = self.behind or is_in_flight or (self.lagging and not is_at_rest)
        self.was_moving = bool(has_moved) and not self.is_overdue
        # For each rank that has stopped, its first pending collective that others have finished.
        self.overtaken = self._find_overtaken(lags) if is_at_rest and not self.was_moving else {}
        for rank in self.overtaken:
            del self.pending[rank]

    def _has_just_moved(self, oldest: DumpEntry) -> bool:
        is_unwatched = oldest.rank in self.unlisted.ahead_of_the_watchdog
        return is_unwatched or 0 < oldest.dump.taken < oldest.posted + _JUST_POSTED

    def _lag_of(self, rank: int) -> list[DumpEntry]:
        """Returns its pending collectives that another member has finished."""
        collectives = (it for it in self.pending[rank] if not it.operation.is_message)
        return [it for it in collectives if not _has_root(it) and self._is_done_elsewhere(it)]

    def _find_overtaken(self, lags: dict[int, list[DumpEntry]]) -> dict[int, DumpEntry]:
        """After an error on its GPU, a rank sees no call end, though its peers still see some."""
        # A rank that fails during a collective can leave a healthy member in it, but in no more.
        failed = self.missing | {rank for rank, lag in lags.items() if len(lag) > 1}
        found = {
            rank: lag[0]
            for rank, lag in lags.items()
            if rank in failed or failed.isdisjoint(lag[0].pg.members)
        }
        in_use = {it.pg for rank in self.pending.keys() - found.keys() for it in self.pending[rank]}
        is_awaited = any(not found.keys().isdisjoint(pg.members) for pg in in_use)
        return found if is_awaited else {}

    def has_a_dump(self, rank: int, pg: RecordedGroup) -> bool:
        """Whether the rank has a current dump of the group's backend. An empty dump fits any."""
        dumps = () if rank in self.outdated else self._dump_set.dumps.get(rank, ())
        return any(dump.backend in (pg.membership.backend, "") for dump in dumps)

    def idle(self, pg: RecordedGroup) -> list[int]:
        """Returns the members that have no pending entry, or have been overtaken."""
        ranks = (rank for rank in pg.members if rank not in self.pending)
        return [rank for rank in ranks if self.has_a_dump(rank, pg) and rank not in self.behind]

    def waits(self) -> dict[int, DumpEntry]:
        """Returns each rank's blocking entry: one that needs a stopped rank, or its oldest."""
        if self.was_moving:
            return {}
        queues = dict(sorted(self.pending.items()))
        needs_an_idle_rank = self._needs_one_of(self.idle)
        needs_a_missing_rank = self._needs_one_of(lambda pg: self.missing.intersection(pg.members))
        is_explained = any(any(map(needs_an_idle_rank, queue)) for queue in queues.values())

        def blocker(queue: list[DumpEntry]) -> DumpEntry:
            for entry in queue:
                # A rank whose file was not collected may well have queued this call too.
                counts = not is_explained or entry.posted == queue[0].posted
                if needs_an_idle_rank(entry) or (counts and needs_a_missing_rank(entry)):
                    return entry
            return self._oldest_blocker(queue)

        return {rank: blocker(queue) for rank, queue in queues.items()}

    def _needs_one_of(
        self, stopped_in: Callable[[RecordedGroup], Iterable[int]]
    ) -> Callable[[DumpEntry], bool]:
        reached: dict[RecordedGroup, float] = {}
        stopped: dict[RecordedGroup, set[int]] = {}
        for pg in {entry.pg for queue in self.pending.values() for entry in queue}:
            stopped[pg] = set(stopped_in(pg))
            seqs = (
                0 if rank in self.overtaken else self._last_seq(pg, rank) for rank in stopped[pg]
            )
            reached[pg] = min(seqs, default=float("inf"))

        def needs_one(entry: DumpEntry) -> bool:
            if not entry.operation.is_message:
                return entry.seq > reached[entry.pg]
            is_unanswered = entry.peer in self.overtaken or self.messages.partner(entry) is None
            return entry.peer in stopped[entry.pg] and is_unanswered

        return needs_one

    def _oldest_blocker(self, pending: list[DumpEntry]) -> DumpEntry:
        """Returns the oldest entry, or for a batch the message that is farthest from completing."""

        def closeness(entry: DumpEntry) -> int:
            """Returns 0 if the peer never posted its end, 1 if that is queued, and else 2."""
            if (partner := self.messages.partner(entry)) is None:
                return 0
            queue = self.pending.get(partner.rank)
            return 2 if not queue or partner.posted <= queue[0].posted else 1

        first = pending[0]
        batch = (entry for entry in pending if entry.posted == first.posted and entry.is_batched)
        return min(batch, key=closeness) if first.is_batched else first

    def _last_done(self, pg: RecordedGroup) -> DumpEntry | None:
        """Returns the latest collective that all members are known to have joined."""
        latest = (next(self._done_by(pg, log), None) for log in pg.collectives.values())
        return max(filter(None, latest), key=lambda entry: entry.seq, default=None)

    def _done_by(self, pg: RecordedGroup, log: EntryLog) -> Iterator[DumpEntry]:
        is_sure = pg.traits.records_completion
        reached = 0 if is_sure else self._reached_by_all(pg)
        for entry in pg.entries(log, reversed(log.rows)):
            is_over = entry.ended != PENDING and not _has_root(entry)
            if is_over and (is_sure or not self._may_have_failed(entry, log, reached)):
                yield entry

    def _reached_by_all(self, pg: RecordedGroup) -> int:
        if pg not in self._reached:
            ranks = (rank for rank in pg.members if self._has_usable_history(pg, rank))
            self._reached[pg] = min((self._last_seq(pg, rank) for rank in ranks), default=0)
        return self._reached[pg]

    def _has_usable_history(self, pg: RecordedGroup, rank: int) -> bool:
        """A ring buffer that has wrapped may have lost all of a rank's calls on a quiet group."""
        if rank in pg.collectives or not self.has_a_dump(rank, pg):
            return rank in pg.collectives and rank not in self.outdated
        log = next(iter(pg.collectives.values()), None)
        last = log.dump.posted[log.rows[-1]] if log and log.rows else 0
        dumps = self._dump_set.dumps[rank]
        return all(dump.is_whole or not dump or dump.posted[0] < last for dump in dumps)

    def _may_have_failed(self, entry: DumpEntry, log: EntryLog, reached: int) -> bool:
        """Gloo retires failed operations too, so only later calls prove that one succeeded."""
        dump, others = entry.dump, self._dump_set.dumps[entry.rank]
        if any(other is not dump and other.latest > dump.latest for other in others):
            return False
        if entry.row == len(dump) - 1:
            return True
        is_recent = log.rows[-1] == len(dump) - 1 and entry.seq + _MOST_PENDING >= log.last_seq
        if entry.seq <= reached or not is_recent:
            return False
        # These collectives are the ones that some member never posted.
        extra = [row for row in log.rows[-_MOST_PENDING:] if dump.seqs[row] > reached]
        if not extra:
            return False
        if 0 < entry.operation.timeout <= dump.posted[-1] - dump.posted[extra[0]]:
            return True  # it timed out, and what followed was refused
        # DDP posts one step's all-reduces without waiting. A second step would repeat the first.
        site, (first, *rest) = dump.sites[extra[0]], (dump.operations[row] for row in extra)
        are_all_reduces = all(op.signature.kind is OpKind.ALL_REDUCE for op in (first, *rest))
        posted_together = site.via is not None or (are_all_reduces and not site.frames)
        is_one_step = posted_together and first not in rest
        return is_one_step and all(dump.sites[row] == site for row in extra)

    def _find_stale_dumps(self, pg: RecordedGroup) -> None:
        if (done := self._done[pg]) is None or pg.is_guessed:
            return
        for rank in pg.members:
            if self._last_seq(pg, rank) < done.seq and self._has_usable_history(pg, rank):
                latest = max(dump.latest for dump in self._dump_set.dumps[rank])
                is_old = 0 < done.operation.timeout < done.posted - latest
                # An empty dump may list only pending entries, or come from a disabled recorder.
                if any(self._dump_set.dumps[rank]):
                    (self.outdated if is_old else self.behind).add(rank)

    def _far_behind(self, pg: RecordedGroup) -> Iterator[int]:
        """Yields the ranks that have not even posted what another has finished, though unlisted."""
        for rank in self.unlisted.finished[pg]:
            if self._last_seq(pg, rank) + _MOST_BUFFERED < self.unlisted.furthest[pg]:
                yield rank

    def _last_seq(self, pg: RecordedGroup, rank: int) -> int:
        listed = pg.collectives[rank].last_seq if rank in pg.collectives else 0
        return max(listed, self.unlisted.finished[pg].get(rank, 0))

    def _is_done_elsewhere(self, entry: DumpEntry) -> bool:
        if entry.operation.is_message:
            return self.messages.is_answered(entry)
        if entry.seq <= self.unlisted.furthest[entry.pg] and not _has_root(entry):
            return True
        done = self._done[entry.pg]
        return done is not None and entry.ended == PENDING and entry.seq <= done.seq

    def _late_collectives(self) -> Iterator[LateArrival]:
        """Collectives that a member reached only after the others' time had run out."""
        for pg in self._job.pgs:
            logs = [log for log in pg.collectives.values() if log.rows]
            stuck = (self._first_unconfirmed(pg, log) for log in logs)
            if (seq := min((entry.seq for entry in stuck if entry), default=None)) is None:
                continue
            entries = sorted(pg.collective(seq), key=lambda entry: entry.posted)
            for earlier, later in itertools.pairwise(entries):
                if 0 < earlier.operation.timeout < later.posted - earlier.posted:
                    yield LateArrival(earlier.posted + earlier.operation.timeout, pg, seq)
                    break

    def _late_messages(self) -> Iterator[LateArrival]:
        for pg in self._job.pgs:
            for log in (*pg.sends.values(), *pg.receives.values()):
                entry = next(_pending(pg, log), None)
                if entry is None or (partner := self.messages.partner(entry)) is None:
                    continue
                if 0 < entry.operation.timeout < partner.posted - entry.posted:
                    yield LateArrival(entry.posted + entry.operation.timeout, pg, None)

    def _first_unconfirmed(self, pg: RecordedGroup, log: EntryLog) -> DumpEntry | None:
        if not pg.traits.records_completion:
            last = DumpEntry(log.rank, pg, log.dump, log.rows[-1])
            return last if self._may_have_failed(last, log, last.seq) else None
        return next(_pending(pg, log), None)

    def _unfinished(self, pg: RecordedGroup) -> Iterator[DumpEntry]:
        if pg.traits.records_completion:
            yield from (entry for log in pg.logs for entry in _pending(pg, log))
            return
        # Gloo retires an entry a little after the call has returned, so being retired or not
        # settles nothing. What counts is whether the collective had all its members, in time.
        reached = self._reached_by_all(pg)
        has_missing_member = not self.missing.isdisjoint(pg.members)
        late = self.late_arrival
        late_seq = late.seq if late and late.pg is pg else None
        for log in pg.collectives.values():
            for entry in {*self._possibly_failed(pg, log), *_pending(pg, log)}:
                lacked_a_member = has_missing_member or entry.seq > reached or entry.seq == late_seq
                if lacked_a_member or (pg, entry.seq) in self._mismatched:
                    yield entry
                elif entry.ended == PENDING:
                    self.unretired.add(entry.rank)

    def _possibly_failed(self, pg: RecordedGroup, log: EntryLog) -> Iterator[DumpEntry]:
        latest, reached = pg.entries(log, reversed(log.rows)), self._reached_by_all(pg)
        return itertools.takewhile(lambda entry: self._may_have_failed(entry, log, reached), latest)


def _pending(pg: RecordedGroup, log: EntryLog) -> Iterator[DumpEntry]:
    return pg.entries(log, log.pending_rows()[:_MOST_PENDING])


def _has_root(entry: DumpEntry) -> bool:
    """With a root, some members can finish before all have joined."""
    return OPERATIONS[entry.operation.signature.kind].root is not None
