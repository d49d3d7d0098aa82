"""Which rank each record is of, and how many ranks the job had."""

from __future__ import annotations

import re
import signal
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import PurePath

from emulator.incidents.logs.lines import Source
from emulator.incidents.logs.records import (
    Cause,
    Error,
    Evidence,
    Exit,
    Progress,
    Record,
    Remark,
    Timeout,
)
from emulator.incidents.reading import MOST_RANKS

_RANK_IN_A_NAME = re.compile(r"rank[-_=.]?(\d{1,6})", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(\d{1,6})\D*$")
_OF_EQUAL_PARTS = "ALLGATHER", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE"


@dataclass
class RankLog:
    timeout: Timeout | None = None
    progress: Progress | None = None
    errors: dict[Cause, Error] = field(default_factory=dict)
    exit: Exit | None = None
    remarks: list[Remark] = field(default_factory=list)

    @property
    def has_waited(self) -> bool:
        """Whether the rank has given up on its peers, or has lost one."""
        return self.timeout is not None or Cause.PEERS in self.errors

    def add(self, record: Record) -> None:
        match record:
            case Timeout():
                self.timeout = self.timeout or record
            case Progress():
                self.progress = self.progress or record
            case Error():
                known = self.errors.setdefault(record.cause, record)
                known.is_uncaught |= record.is_uncaught
            case Exit():
                self.exit = self.exit or record
            case Remark():
                self.remarks.append(record)


@dataclass
class JobLog:
    world: int
    is_world_known: bool  # otherwise there may be more ranks
    is_folded: bool
    ranks: dict[int, RankLog]
    unplaced: list[Record]  # of no rank that the log names

    @property
    def is_empty(self) -> bool:
        return not (self.ranks or self.unplaced)


def job_of(evidence: Evidence, files: Collection[str]) -> JobLog:
    of_files = _ranks_of_files(evidence, files)
    ranks, unplaced = defaultdict[int, RankLog](RankLog), []
    for (source, _, _), record in evidence.records.items():
        if isinstance(record, Exit) and record.pid in evidence.ended_pids:
            record.code = -signal.SIGTERM  # also if the launcher had to kill it
        rank = _rank_of(source, record, evidence, of_files)
        if rank is None or rank >= MOST_RANKS:
            unplaced.append(record)
        else:
            ranks[rank].add(record)
    sized = [it for log in ranks.values() if (it := log.timeout) and _members_in(it)]
    counts = *map(_members_in, sized), *(rank + 1 for rank in (*ranks, *of_files.values()))
    world = max(evidence.least_world, 1, *counts)
    is_known = evidence.is_world_known or any(it.group and it.group.is_default for it in sized)
    return JobLog(
        min(world, MOST_RANKS), is_known, evidence.is_folded, dict(sorted(ranks.items())), unplaced
    )


def _rank_of(
    source: Source, record: Record, evidence: Evidence, of_files: dict[str, int]
) -> int | None:
    position = record.position if isinstance(record, Timeout | Progress) else None
    if isinstance(record, Progress) or (
        isinstance(record, Timeout) and record.group and record.group.is_default
    ):
        return position
    if source.rank is not None:
        return source.rank
    if source.labels and len(named := evidence.ranks_named.get(source, ())) == 1:
        return next(iter(named))
    if source.file in of_files:
        return of_files[source.file]
    # Up to torch 2.2 a line has nothing else. In a subgroup, the position is not the rank.
    return position if isinstance(record, Timeout) and record.group is None else None


def _ranks_of_files(evidence: Evidence, files: Collection[str]) -> dict[str, int]:
    """Returns the files that each hold one rank's output. A node's file has a number too."""
    named: defaultdict[str, set[int]] = defaultdict(set)
    for source, ranks in evidence.ranks_named.items():
        named[source.file] |= ranks
    positions: defaultdict[str, set[int]] = defaultdict(set)
    for (source, _, _), record in evidence.records.items():
        if isinstance(record, Timeout):
            positions[source.file].add(record.position)
        elif isinstance(record, Exit):
            positions[source.file] |= {-1, -2}  # a launcher's
    single = [file for file in files if len(named[file]) < 2 and len(positions[file]) < 2]
    said = {file: _RANK_IN_A_NAME.findall("/".join(PurePath(file).parts[-2:])) for file in single}
    numbers = {file: int(found[-1]) for file, found in said.items() if found}
    if not numbers and len(single) == len(files) > 1:
        last = {file: _LAST_NUMBER.search(file) for file in files}
        numbers = {file: int(found[1]) for file, found in last.items() if found}
        is_a_count = set(numbers.values()) == set(range(len(set(numbers.values()))))
        if not is_a_count or any(named[file] - {number} for file, number in numbers.items()):
            numbers = {}
    agreeing = {file: rank for file, rank in numbers.items() if named[file] <= {rank}}
    by_content = {file: min(named[file]) for file in single if named[file] and len(files) > 1}
    return {file: rank for file, rank in (by_content | agreeing).items() if rank < MOST_RANKS}


def _members_in(timeout: Timeout) -> int:
    """Returns the size of the group if the operation reveals it, and otherwise 0."""
    part, whole = sorted(timeout.sizes) or (0, 0)
    is_split = timeout.operation in _OF_EQUAL_PARTS and 0 < part < whole and not whole % part
    return whole // part if is_split and whole // part <= MOST_RANKS else 0
