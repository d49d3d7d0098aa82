"""Which entries of which ranks belong to one process group, and who its members are."""

from __future__ import annotations

import functools
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from emulator.incidents.dump import PENDING, Dump
from emulator.incidents.entries import Membership, Operation
from emulator.incidents.files import Evidence
from emulator.incidents.reading import MOST_RANKS
from emulator.incidents.vocabulary import BATCH_API
from emulator.model.operations import Kind
from emulator.model.rank_set import RankSet


@dataclass(eq=False)
class Lane:
    """One rank's collectives on a group, or its messages in one direction with one peer."""

    rank: int
    dump: Dump
    indexes: array[int] = field(default_factory=lambda: array("I"))
    operations: list[Operation] = field(default_factory=list)  # the distinct ones

    @property
    def last_seq(self) -> int:
        return self.dump.seqs[self.indexes[-1]] if self.indexes else 0

    def find(self, seq: int) -> int | None:
        """The index of the collective of this number. What is looked for is mostly recent."""
        for index in reversed(self.indexes):
            if self.dump.seqs[index] <= seq:
                return index if self.dump.seqs[index] == seq else None
        return None


@dataclass(eq=False)
class Team:
    """A process group, with its members' entries."""

    membership: Membership  # as one of them has it
    generation: int  # how many groups had the name before, and were destroyed
    members: tuple[int, ...] = ()
    is_inferred: bool = False  # its members are taken to be the ranks that used it
    is_guessed: bool = False  # so are the numbers of its collectives
    timeout: int = 0
    collectives: dict[int, Lane] = field(default_factory=dict)  # by rank
    sends: dict[tuple[int, int], Lane] = field(default_factory=dict)  # by sender and receiver
    receives: dict[tuple[int, int], Lane] = field(default_factory=dict)  # likewise

    @property
    def is_gloo(self) -> bool:
        return self.membership.backend == "gloo"

    @functools.cached_property
    def positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.members)}

    @property
    def lanes(self) -> list[Lane]:
        return [*self.collectives.values(), *self.sends.values(), *self.receives.values()]

    def spots(self, lane: Lane, indexes: Iterable[int]) -> Iterator[Spot]:
        return (Spot(lane.rank, self, lane.dump, index) for index in indexes)


class Spot(NamedTuple):
    """One entry of one rank."""

    rank: int
    team: Team
    dump: Dump
    row: int

    @property
    def operation(self) -> Operation:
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
        return self.team.members[self.operation.signature.peer or 0]


class Job(NamedTuple):
    world: int
    teams: list[Team]
    ignored: list[str]  # the groups whose entries could not all be placed, by name


def find_teams(evidence: Evidence) -> Job:
    alike: defaultdict[tuple[str, str], list[Lane]] = defaultdict(list)
    for rank, dumps in evidence.dumps.items():
        for lane in (lane for dump in dumps for lane in _lanes(rank, dump)):
            alike[lane.operations[0].membership[:2]].append(lane)
    parts = [part for lanes in alike.values() for part in _divide(lanes)]
    world = _world(evidence, parts)
    absent = set(range(world)) - evidence.dumps.keys()
    ignored = []
    for team, lanes in parts:
        team.timeout = max(it.timeout for lane in lanes for it in lane.operations)
        if not team.members:
            _infer_members(team, lanes, world, absent)
        # The sizes of an all-gather can show that these are several groups of one name.
        is_several = team.is_inferred and 0 < _size(lanes) < len(team.members)
        # Nothing ties together the entries of a group without a name, as of torch's debug checks.
        is_several |= not team.membership.name
        if is_several or [lane for lane in lanes if not _place(team, lane)]:
            ignored.append(team.membership.name)
        if any(it.operations[0].membership in it.dump.misnumbered for it in lanes):
            _renumber(team)
    return Job(world, [team for team, _ in parts if team.lanes], ignored)


def _lanes(rank: int, dump: Dump) -> list[Lane]:
    lanes: dict[object, Lane] = {}
    appends = {}
    for operation in dict.fromkeys(dump.operations):
        signature = operation.signature
        key = operation.membership, operation.is_message and (signature.kind, signature.peer)
        lane = lanes.get(key) or lanes.setdefault(key, Lane(rank, dump))
        lane.operations.append(operation)
        appends[operation] = lane.indexes.append
    for index, operation in enumerate(dump.operations):
        appends[operation](index)
    return list(lanes.values())


def _divide(lanes: list[Lane]) -> Iterator[tuple[Team, list[Lane]]]:
    """One name serves the parts of a split, and each new life of the default group."""
    lives: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for lane in lanes:
        own = lives[lane.rank]
        own.setdefault(lane.operations[0].membership.number, len(own))
    most = max(map(len, lives.values()))
    found: dict[object, tuple[Team, list[Lane]]] = {}
    for lane in lanes:
        membership, own = lane.operations[0].membership, lives[lane.rank]
        # A ring that has wrapped may have lost the earlier lives.
        generation = own[membership.number] + (0 if lane.dump.is_whole else most - len(own))
        members = lane.dump.members.get(membership.name, ()) if membership.name else ()
        members = members if generation == most - 1 and lane.rank in members else ()
        if (generation, members) not in found:
            found[generation, members] = Team(membership, generation, members), []
        found[generation, members][1].append(lane)
    # NCCL lists a group only once it has connected, so a member's own dump may lack it.
    for generation, loose in [(it.generation, own) for it, own in found.values() if not it.members]:
        for home, settled in found.values():
            if home.members and home.generation == generation:
                settled += [lane for lane in loose if lane.rank in home.positions]
                loose[:] = [lane for lane in loose if lane.rank not in home.positions]
    yield from (part for part in found.values() if part[1])


def _size(lanes: list[Lane]) -> int:
    """Of the group, if its all-gathers give it away."""
    sizes = Counter(it.group_size for lane in lanes for it in lane.operations if it.group_size)
    return max(sizes, key=sizes.__getitem__, default=0)


def _world(evidence: Evidence, parts: list[tuple[Team, list[Lane]]]) -> int:
    dumps = [dump for own in evidence.dumps.values() for dump in own]
    listed = {id(members): members for dump in dumps for members in dump.members.values()}
    highest = max([*evidence.dumps, *evidence.damaged, *map(max, listed.values())])
    sizes = [
        _size(lanes) for team, lanes in parts if team.membership.is_default and not team.members
    ]
    return min(max([highest + 1, *sizes]), MOST_RANKS)


def _infer_members(team: Team, lanes: list[Lane], world: int, absent: set[int]) -> None:
    if team.membership.is_default and team.generation == 0:
        team.members = RankSet(range(world))
        return
    users = {lane.rank for lane in lanes}
    if _size(lanes) == len(users) + len(absent):
        users |= absent
    team.members, team.is_inferred = RankSet(sorted(users)), True


def _place(team: Team, lane: Lane) -> bool:
    first = lane.operations[0]
    if not first.is_message:
        return team.collectives.setdefault(lane.rank, lane) is lane
    peer = first.signature.peer
    if peer is None or peer >= len(team.members) or first.position != team.positions[lane.rank]:
        return False
    if first.signature.kind is Kind.SEND:
        return team.sends.setdefault((lane.rank, team.members[peer]), lane) is lane
    return team.receives.setdefault((team.members[peer], lane.rank), lane) is lane


def _renumber(team: Team) -> None:
    """By counting. Where the start is lost, only what has not completed can be lined up."""
    team.is_guessed = not all(lane.dump.is_whole for lane in team.collectives.values())
    for lane in team.collectives.values():
        if team.is_guessed:
            lane.indexes = array("I", (i for i in lane.indexes if lane.dump.ended[i] == PENDING))
        for seq, index in enumerate(lane.indexes, 1):
            lane.dump.seqs[index] = seq
