"""Which rank each record is of, and how many ranks the job had."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import PurePath

from emulator.diagnosis.findings import group_by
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

_RANK_IN_A_NAME = re.compile(
    r"(?<!node)(?<!node[-_])(?<!local[-_])rank[-_=.]?(\d{1,6})", re.IGNORECASE
)
_LAST_NUMBER = re.compile(r"(\d{1,6})\D*$")
_NUMBER = re.compile(r"\d+")
_OF_EQUAL_PARTS = "ALLGATHER", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE"


@dataclass
class RankLog:
    timeout: Timeout | None = None
    progress: Progress | None = None
    errors: dict[Cause, Error] = field(default_factory=dict)
    exit: Exit | None = None
    remarks: list[Remark] = field(default_factory=list)

    @property
    def wait(self) -> Timeout | Error | None:
        """The record in which the rank gave up on its peers, or lost one."""
        return self.timeout or self.errors.get(Cause.PEERS)

    @property
    def has_waited(self) -> bool:
        return self.wait is not None

    def add(self, record: Record) -> None:
        match record:
            case Timeout():
                self.timeout = self.timeout or record
            case Progress():
                self.progress = self.progress or record
            case Error():
                if record.says_more_than(self.errors.setdefault(record.cause, record)):
                    self.errors[record.cause] = record
            case Exit():
                self.exit = self.exit or record
            case Remark():
                self.remarks.append(record)


@dataclass
class JobLog:
    world: int
    is_world_known: bool  # otherwise there may be more ranks
    is_folded: bool
    has_gaps: bool  # so that a rank may only seem to be silent
    ranks: dict[int, RankLog]
    unplaced: list[Record]  # of no rank that the log names
    unlogged: list[int]  # ranks whose files were not given

    @property
    def timeouts(self) -> dict[int, Timeout]:
        return {rank: log.timeout for rank, log in self.ranks.items() if log.timeout}

    def errors(self, cause: Cause) -> dict[int, Error]:
        return {rank: log.errors[cause] for rank, log in self.ranks.items() if cause in log.errors}

    @property
    def is_empty(self) -> bool:
        return not (self.ranks or self.unplaced)

    @property
    def shows_a_failure(self) -> bool:
        """An error that may have been caught is none."""
        logs = self.ranks.values()
        errors = [*self.unplaced, *(error for log in logs for error in log.errors.values())]
        return any(log.timeout or log.progress or log.exit or log.remarks for log in logs) or any(
            not isinstance(it, Error) or it.is_uncaught or it.cause is not Cause.OWN
            for it in errors
        )


def job_of(evidence: Evidence, files: Collection[str], world_of_dumps: int = 0) -> JobLog:
    of_writers = _ranks_of_writers(evidence, files)
    ranks, unplaced = defaultdict[int, RankLog](RankLog), []
    for (source, _, _), record in evidence.records.items():
        rank = _rank_of(source, record, of_writers)
        if rank is None or rank >= MOST_RANKS:
            unplaced.append(record)
        else:
            ranks[rank].add(record)
    sized = [it for log in ranks.values() if (it := log.timeout) and _members_in(it)]
    counts = *map(_members_in, sized), *(rank + 1 for rank in (*ranks, *of_writers.values()))
    seen = max(evidence.least_world, world_of_dumps, 1, *counts)
    is_known = bool(world_of_dumps) or any(it.group and it.group.is_default for it in sized)
    # A `world_size` may be that of a checkpoint, so it is believed only about one more rank.
    stated = 0 if is_known else min((it for it in evidence.stated_worlds if it >= seen), default=0)
    world = min(max(seen, stated), MOST_RANKS)
    return JobLog(
        world,
        is_known or bool(stated),
        evidence.is_folded,
        evidence.is_folded or evidence.has_gaps or stated > seen + 1,
        dict(sorted(ranks.items())),
        unplaced,
        _unlogged(ranks, world, files, of_writers),
    )


def _unlogged(
    ranks: dict[int, RankLog], world: int, files: Collection[str], of_writers: dict[Source, int]
) -> list[int]:
    """Where each rank or node has a file, finds those with none. A stuck rank would have one."""
    file_of = {rank: log.wait.quotation.file for rank, log in ranks.items() if log.wait}
    by_file = group_by(file_of, file_of.__getitem__)
    if len(by_file) < 2:
        return []
    spans = [(min(same), max(same)) for same in by_file.values()]
    per_file = next(n for n in itertools.count(1) if all(a // n == b // n for a, b in spans))
    has_spoken = (rank for rank, log in ranks.items() if rank in file_of or log.progress)
    logged = {rank // per_file for rank in (*has_spoken, *of_writers.values())}
    others = [rank for rank in range(world) if rank // per_file not in logged]
    # A file that shows no rank may be theirs, unless the ranks' files are named in another way.
    patterns = {_NUMBER.sub("", file) for file in by_file}
    unnamed = [it for it in files if it not in by_file and Source(it) not in of_writers]
    spare = [it for it in unnamed if len(patterns) > 1 or _NUMBER.sub("", it) in patterns]
    return others if len({rank // per_file for rank in others}) > len(spare) else []


def _rank_of(source: Source, record: Record, of_writers: dict[Source, int]) -> int | None:
    position = record.position if isinstance(record, Timeout | Progress) else None
    if isinstance(record, Progress) or (
        isinstance(record, Timeout) and record.group and record.group.is_default
    ):
        return position
    if source.rank is not None or isinstance(record, Exit):
        return source.rank
    if (rank := of_writers.get(source, of_writers.get(Source(source.file)))) is not None:
        return rank
    # Up to torch 2.2 a line has nothing else. In a subgroup, the position is not the rank.
    return position if isinstance(record, Timeout) and record.group is None else None


def _ranks_of_writers(evidence: Evidence, files: Collection[str]) -> dict[Source, int]:
    """Returns the files and the prefixes that are each of one rank. A node's has a number too."""
    named, positions = defaultdict[Source, set[int]](set), defaultdict[Source, set[int]](set)
    for source, ranks in evidence.ranks_named.items():
        for writer in {source, Source(source.file)}:
            named[writer] |= ranks
    writers, launchers = set(map(Source, files)), set()
    for (source, _, _), record in evidence.records.items():
        writers.add(source._replace(rank=None))
        if isinstance(record, Exit):
            launchers.add(Source(source.file))
        elif isinstance(record, Timeout) and source.rank is None:
            for writer in {source, Source(source.file)}:
                positions[writer].add(record.position)
    writers -= launchers
    single = {it for it in writers if len(named[it]) < 2 and len(positions[it]) < 2}
    found = {it: min(named[it]) for it in single if named[it] and (it.labels or len(files) > 1)}
    shown = {writer: named[writer] or positions[writer] for writer in writers}
    for has_labels in (False, True):
        found |= _numbered({it: shown[it] for it in writers if bool(it.labels) == has_labels})
    for writer in single:
        said = _RANK_IN_A_NAME.findall("/".join(PurePath(writer.file).parts[-2:]))
        if said and not writer.labels and named[writer] <= {int(said[-1])}:
            found[writer] = int(said[-1])
    return {writer: rank for writer, rank in found.items() if rank < MOST_RANKS}


def _numbered(shown: dict[Source, set[int]]) -> dict[Source, int]:
    """The writers' numbers are their ranks if all lines that tell agree, and not only for 0."""
    last = {it: _LAST_NUMBER.search(it.labels[-1] if it.labels else it.file) for it in shown}
    numbers = {writer: int(found[1]) for writer, found in last.items() if found}
    told = [(number, shown[writer]) for writer, number in numbers.items() if shown[writer]]
    agree = all(ranks == {number} for number, ranks in told) and any(number for number, _ in told)
    # A number far beyond the others is a job's or a process's.
    return {writer: it for writer, it in numbers.items() if agree and it < 2 * len(numbers)}


def _members_in(timeout: Timeout) -> int:
    """Returns the size of the group if the operation reveals it, and otherwise 0."""
    part, whole = sorted(timeout.sizes) or (0, 0)
    is_split = timeout.operation in _OF_EQUAL_PARTS and 0 < part < whole and not whole % part
    return whole // part if is_split and whole // part <= MOST_RANKS else 0
