"""What a log says, one record for each statement that matters."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from emulator.incidents.logs.lines import Line, Source
from emulator.model.recorder_entries import DEFAULT_DESCRIPTION
from emulator.model.source import Frame

MOST_RECORDS = 500_000
_LONGEST_QUOTATION = 300
# The folders of torch's build machine would fill a quotation before its message begins.
_BUILD_FOLDERS = re.compile(r"(?<=[\[ ])[./][^\s\]]{1,200}/(?=\w{1,60}\.(?:cc|cpp|h):\d)")


class QuotedFrame(Frame):
    """A line whose text comes from the log, and not from a file on this machine."""

    text = ""

    @classmethod
    def of(cls, file: str, line: int, text: str, function: str = "") -> QuotedFrame:
        (frame := cls(file, line, function)).text = text.strip()[:_LONGEST_QUOTATION]
        return frame


def quoted(line: Line, start: int = 0) -> QuotedFrame:
    text = _BUILD_FOLDERS.sub("", line.text[start : start + 2 * _LONGEST_QUOTATION])
    return QuotedFrame.of(line.source.file, line.number, text)


class GroupName(NamedTuple):
    """As in the prefix of NCCL's lines. Older releases give less."""

    number: str  # among the process's own groups
    name: str = ""  # the same on all members
    description: str = ""

    @property
    def is_default(self) -> bool:
        return self.description == DEFAULT_DESCRIPTION or (
            self.number == "0" and not self.description
        )


@dataclass
class Record:
    quotation: QuotedFrame


@dataclass
class Timeout(Record):
    """NCCL's watchdog has given up on an operation."""

    position: int  # in the group
    seq: int
    operation: str  # such as ALLREDUCE
    sizes: tuple[int, ...]  # the elements in and out, if the release gives them
    milliseconds: int
    group: GroupName | None = None
    frames: list[Frame] = field(default_factory=list)  # innermost first

    def group_for(self, rank: int) -> str | None:
        """None if the line does not tell. Only in the default group is the position the rank."""
        if self.group is not None and not self.group.is_default:
            return self.group.name or None
        return "default" if self.position == rank else None


@dataclass
class Progress(Record):
    """The numbers of a rank's latest collectives on the default group."""

    position: int
    enqueued: int
    completed: int


class Cause(enum.Enum):
    """Why a rank raised an error."""

    OWN = enum.auto()
    PEERS = enum.auto()  # it waited for other ranks in vain, or lost one
    TEARDOWN = enum.auto()


@dataclass
class Error(Record):
    kind: str
    message: str
    cause: Cause
    frames: list[Frame] = field(default_factory=list)  # innermost first
    is_uncaught: bool = False  # torch's hook for uncaught errors has printed it

    @property
    def is_out_of_memory(self) -> bool:
        return self.kind == "OutOfMemoryError" or "out of memory" in self.message

    def says_more_than(self, earlier: Error) -> bool:
        """A rank may have caught its earlier errors. Of its waits, the first one counts."""
        weights = [(it.is_uncaught, it.is_out_of_memory, bool(it.frames)) for it in (self, earlier)]
        return self.cause is Cause.OWN and weights[0] >= weights[1]


@dataclass
class Exit(Record):
    """A launcher says how a rank has ended."""

    code: int  # negative for a signal


@dataclass
class Remark(Record):
    """A line that names no culprit, but that a reader should see."""

    meaning: str
    is_of_a_rank: bool = True  # otherwise the meaning is a whole sentence
    ends_all_ranks: bool = False


@dataclass
class Evidence:
    """Only one record of a kind is kept for each writer, so that memory is bounded."""

    records: dict[tuple[Source, type, object], Record] = field(default_factory=dict)
    ranks_named: dict[Source, set[int]] = field(default_factory=dict)  # by a writer's own lines
    least_world: int = 0
    stated_worlds: set[int] = field(default_factory=set)  # of this job, or of who knows what
    is_folded: bool = False  # Ray has left out lines that repeat
    has_gaps: bool = False  # a file is damaged
    notes: dict[str, None] = field(default_factory=dict)

    def add(self, source: Source, record: Record, key: object = None) -> Record:
        """Returns the record that is kept."""
        kept = self.records.get(place := (source, type(record), key))
        if kept is None and len(self.records) >= MOST_RECORDS:
            return record
        is_better = (
            isinstance(record, Error) and isinstance(kept, Error) and record.says_more_than(kept)
        )
        if kept is None or is_better:
            kept = self.records[place] = record
        return kept

    def name_rank(self, source: Source, rank: int) -> None:
        """Two are enough to tell that a writer is no single rank."""
        self.least_world = max(self.least_world, rank + 1)
        if len(self.ranks_named) < MOST_RECORDS:
            named = self.ranks_named.setdefault(Source(source.file, source.labels), set())
            if len(named) < 2:
                named.add(rank)

    def forget(self, file: str) -> None:
        """An elastic job's last attempt may have fewer ranks."""
        self.records = {key: it for key, it in self.records.items() if key[0].file != file}
        self.least_world, self.stated_worlds = 0, set()
