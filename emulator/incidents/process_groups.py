"""Which entries of which ranks belong to one process group, and who its members are."""

from __future__ import annotations

import bisect
import functools
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from emulator.incidents.dump import PENDING, Dump, Membership, RecordedOp
from emulator.incidents.files import DumpSet
from emulator.incidents.reading import MOST_RANKS
from emulator.incidents.vocabulary import BATCH_API
from emulator.model.backend_traits import BackendTraits
from emulator.model.operations import OpKind
from emulator.model.rank_set import RankSet


@dataclass(eq=False)
class EntryLog:
    """One rank's entries for its collectives on a group, or its sends or receives with a peer."""

    rank: int
    dump: Dump
    rows: array[int] = field(default_factory=lambda: array("I"))
    operations: list[RecordedOp] = field(default_factory=list)  # the distinct ones

    @property
    def last_seq(self) -> int:
        return self.dump.seqs[self.rows[-1]] if self.rows else 0

    def pending_rows(self) -> list[int]:
        start, ended = bisect.bisect_left(self.rows, self.dump.first_pending), self.dump.ended
        return [row for row in self.rows[start:] if ended[row] == PENDING]

    def find(self, seq: int) -> int | None:
        """Returns the row of the collective with this sequence number, which is usually recent."""
        for row in reversed(self.rows):
            if self.dump.seqs[row] <= seq:
                return row if self.dump.seqs[row] == seq else None
        return None


@dataclass(eq=False)
class RecordedGroup:
    """A process group, with its members' entries."""

    membership: Membership  # as one of the members recorded it
    generation: int  # how many groups had the name before, and were destroyed
    members: tuple[int, ...] = ()
    is_inferred: bool = False  # no dump lists the members, so the ranks that used it count as such
    is_guessed: bool = False  # the sequence numbers of its collectives are estimated
    timeout: int = 0
    collectives: dict[int, EntryLog] = field(default_factory=dict)  # by rank
    sends: dict[tuple[int, int], EntryLog] = field(default_factory=dict)  # by sender and receiver
    receives: dict[tuple[int, int], EntryLog] = field(default_factory=dict)  # likewise

    @functools.cached_property
    def traits(self) -> BackendTraits:
        return self.membership.traits

    @functools.cached_property
    def positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.members)}

    @property
    def logs(self) -> list[EntryLog]:
        return [*self.collectives.values(), *self.sends.values(), *self.receives.values()]

    def entries(self, log: EntryLog, rows: Iterable[int]) -> Iterator[DumpEntry]:
        return (DumpEntry(log.rank, self, log.dump, row) for row in rows)

    def collective(self, seq: int) -> Iterator[DumpEntry]:
        """Yields the members' entries for the collective with this sequence number."""
        for log in self.collectives.values():
            if (row := log.find(seq)) is not None:
                yield DumpEntry(log.rank, self, log.dump, row)


class DumpEntry(NamedTuple):
    """One entry of one rank."""

    rank: int
    pg: RecordedGroup
    dump: Dump
    row: int

    @property
    def operation(self) -> RecordedOp:
        return self.dump.operations[self.row]

    @property
    def seq(self) -> int:
        return self.dump.seqs[self.row]

    @property
    def posted(self) -> int:
        return self.dump.posted[self.row]

    @property
    def ended(self) -> int:
        return self.dump.ended[self.row]

    @property
    def is_batched(self) -> bool:
        return self.operation.is_message and self.dump.sites[self.row].api == BATCH_API

    @property
    def peer(self) -> int:
        return self.pg.members[self.operation.signature.peer or 0]


CollectiveId = tuple[RecordedGroup, int]  # its group and its sequence number


class RecordedJob(NamedTuple):
    world: int
    pgs: list[RecordedGroup]
    ignored: list[str]  # the groups whose entries could not all be placed, by name


def find_groups(dump_set: DumpSet) -> RecordedJob:
    by_name: defaultdict[tuple[str, str], list[EntryLog]] = defaultdict(list)
    for rank, dumps in dump_set.dumps.items():
        for log in (log for dump in dumps for log in _logs(rank, dump)):
            by_name[log.operations[0].membership[:2]].append(log)
    parts = [part for logs in by_name.values() for part in _split_namesakes(logs)]
    world = _world_size(dump_set, parts)
    absent = set(range(world)) - dump_set.dumps.keys()
    ignored = []
    for pg, logs in parts:
        pg.timeout = max(op.timeout for log in logs for op in log.operations)
        if not pg.members:
            _infer_members(pg, logs, world, absent)
        # The sizes of an all-gather can show that these are several groups of one name.
        is_several = pg.is_inferred and 0 < _revealed_size(logs) < len(pg.members)
        # The entries of an unnamed group, such as that of torch's debug checks, cannot be matched.
        is_several |= not pg.membership.name
        if is_several or [log for log in logs if not _attach(pg, log)]:
            ignored.append(pg.membership.name)
        if any(log.operations[0].membership in log.dump.misnumbered for log in logs):
            _renumber(pg)
    return RecordedJob(world, [pg for pg, _ in parts if pg.logs], ignored)


def _logs(rank: int, dump: Dump) -> list[EntryLog]:
    logs: dict[object, EntryLog] = {}
    appends = {}
    for operation in dict.fromkeys(dump.operations):
        signature = operation.signature
        key = operation.membership, operation.is_message and (signature.kind, signature.peer)
        log = logs.get(key) or logs.setdefault(key, EntryLog(rank, dump))
        log.operations.append(operation)
        appends[operation] = log.rows.append
    for row, operation in enumerate(dump.operations):
        appends[operation](row)
    return list(logs.values())


def _split_namesakes(logs: list[EntryLog]) -> Iterator[tuple[RecordedGroup, list[EntryLog]]]:
    """Separates groups that share a name: the parts of a split, and re-created default groups."""
    generations: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for log in logs:
        numbers = generations[log.rank]
        numbers.setdefault(log.operations[0].membership.number, len(numbers))
    most = max(map(len, generations.values()))
    found: dict[object, tuple[RecordedGroup, list[EntryLog]]] = {}
    for log in logs:
        membership, numbers = log.operations[0].membership, generations[log.rank]
        # A ring buffer that has wrapped may have lost the earlier generations.
        generation = numbers[membership.number]
        if not log.dump.is_whole:
            generation += most - len(numbers)
        members = log.dump.members.get(membership.name, ()) if membership.name else ()
        members = members if generation == most - 1 and log.rank in members else ()
        if (generation, members) not in found:
            found[generation, members] = RecordedGroup(membership, generation, members), []
        found[generation, members][1].append(log)
    # NCCL lists a group only once it has connected, so a member's own dump may lack it.
    unlisted = [(pg.generation, logs) for pg, logs in found.values() if not pg.members]
    for generation, unassigned in unlisted:
        for pg, assigned in found.values():
            if pg.members and pg.generation == generation:
                assigned += [log for log in unassigned if log.rank in pg.positions]
                unassigned[:] = [log for log in unassigned if log.rank not in pg.positions]
    yield from (part for part in found.values() if part[1])


def _revealed_size(logs: list[EntryLog]) -> int:
    """Returns the group's size if its all-gathers reveal it, and otherwise 0."""
    sizes = Counter(op.group_size for log in logs for op in log.operations if op.group_size)
    return max(sizes, key=sizes.__getitem__, default=0)


def _world_size(dump_set: DumpSet, parts: list[tuple[RecordedGroup, list[EntryLog]]]) -> int:
    dumps = [dump for of_rank in dump_set.dumps.values() for dump in of_rank]
    listed = {id(members): members for dump in dumps for members in dump.members.values()}
    highest = max([*dump_set.dumps, *dump_set.damaged, *map(max, listed.values())])
    sizes = [
        _revealed_size(logs) for pg, logs in parts if pg.membership.is_default and not pg.members
    ]
    return min(max([highest + 1, *sizes]), MOST_RANKS)


def _infer_members(pg: RecordedGroup, logs: list[EntryLog], world: int, absent: set[int]) -> None:
    if pg.membership.is_default and pg.generation == 0:
        pg.members = RankSet(range(world))
        return
    users = {log.rank for log in logs}
    if _revealed_size(logs) == len(users) + len(absent):
        users |= absent
    pg.members, pg.is_inferred = RankSet(sorted(users)), True


def _attach(pg: RecordedGroup, log: EntryLog) -> bool:
    """Files the entries under their group. Returns False if they do not fit it."""
    first = log.operations[0]
    if not first.is_message:
        return pg.collectives.setdefault(log.rank, log) is log
    peer = first.signature.peer
    if peer is None or peer >= len(pg.members) or first.position != pg.positions[log.rank]:
        return False
    if first.signature.kind is OpKind.SEND:
        return pg.sends.setdefault((log.rank, pg.members[peer]), log) is log
    return pg.receives.setdefault((pg.members[peer], log.rank), log) is log


def _renumber(pg: RecordedGroup) -> None:
    """Numbers the collectives by counting. If the start is lost, only pending ones are kept."""
    pg.is_guessed = not all(log.dump.is_whole for log in pg.collectives.values())
    for log in pg.collectives.values():
        if pg.is_guessed:
            log.rows = array("I", (i for i in log.rows if log.dump.ended[i] == PENDING))
        for seq, row in enumerate(log.rows, 1):
            log.dump.seqs[row] = seq
