"""The lines of torch's NCCL watchdog and monitor, from torch 2.0 on.

They are matched with all white space removed, since a terminal or a paste wraps them anywhere.
"""

from __future__ import annotations

import re
from dataclasses import replace

from emulator.incidents.logs.lines import Line, Source
from emulator.incidents.logs.records import (
    Cause,
    Error,
    Evidence,
    GroupName,
    Progress,
    QuotedFrame,
    Remark,
    Timeout,
    quoted,
)
from emulator.incidents.logs.tracebacks import cause_of

KEYWORDS = "ProcessGroupNCCL", "[PG ", "] Watchdog", "[TC]"

_N = r"(-?\d{1,18})"
_GROUP = r"\[PG(?:ID)?(\d{1,6})(?:PGGUID(\w{1,80}?))?(?:\(([^()\]]{0,100})\))?Rank(\d{1,6})\]"
_TIMEOUT = re.compile(
    r"\[Rank(\d{1,6})\]Watchdogcaughtcollectiveoperationtimeout:WorkNCCL\("
    rf"SeqNum={_N},OpType=(\w{{1,60}}),(?:NumelIn={_N},NumelOut={_N},|TensorShape=.{{0,200}}?)?"
    rf"Timeout\(ms\)={_N}\)"
)
_OF_A_TIMEOUT = re.compile(
    _GROUP + r"(?:failuredetectedbywatchdog|Exception\(either|TimeoutatNCCLwork|"
    r"(?:Processgroup|NCCL)watchdogthreadterminatedwithexception:\[Rank)"
)
_SIGNAL = re.compile(
    _GROUP + r"Receiveda(?:dumpsignal|timeoutsignal|globaltimeout|globaldumpsignal).{0,200}?"
    rf"LastenqueuedNCCLwork:{_N},lastcompletedNCCLwork:(-?\d{{1,20}})\."
)
_NCCL2 = re.compile(r"\[TC\]\[rank=\d+\]\[name=[^\]]{0,80}\]Operationtimedout")
_STUCK = re.compile(r"watchdoggotstuckfor|Heartbeatmonitortimedout")
_ERROR = re.compile(r"watchdog thread terminated with exception: ((?:CUDA|NCCL) .*)")
_ANY_GROUP = re.compile(_GROUP)
_START = re.compile(r"\[(?:PG |Rank |TC\])")
_FRAME = re.compile(r"#\d+ (\S{1,200}) from (\S{1,1000}):(\d{1,9})")
_MOST_FRAMES = 64
_NOTHING = 2**64 - 1  # some releases print -1 so


class WatchdogReader:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._latest: dict[tuple[Source, int], Timeout] = {}  # by position
        self._with_a_stack: Timeout | None = None

    def read(self, line: Line) -> bool:
        """Returns False unless the line holds a whole statement."""
        evidence, source, text = self._evidence, line.source, "".join(line.text.split())
        quotation = quoted(line, start.start() if (start := _START.search(line.text)) else 0)
        is_read = False
        for found in _TIMEOUT.finditer(text):
            self._note_timeout(source, found, quotation)
            is_read = True
        for found in _OF_A_TIMEOUT.finditer(text):
            if timeout := self._latest.get((source, int(found[4]))):
                timeout.group = timeout.group or _group_of(found)
                self._with_a_stack = None if timeout.frames else timeout
            is_read = is_read or "exception:[" not in found[0]
        for found in _SIGNAL.finditer(text):
            position, enqueued, completed = (int(it) for it in found.groups()[3:])
            counts = (0 if it in (-1, _NOTHING) else it for it in (enqueued, completed))
            if _group_of(found).is_default:
                evidence.add(source, Progress(quotation, position, *counts), position)
            is_read = True
        for found in _ANY_GROUP.finditer(text):
            if _group_of(found).is_default:
                evidence.name_rank(source, int(found[4]))
        if found_error := _ERROR.search(line.text):
            cause = cause_of("", found_error[1], [])
            evidence.add(source, Error(quotation, "", found_error[1], cause, [], True), cause)
        elif _NCCL2.search(text):
            error = Error(quotation, "", "NCCL operation timed out", Cause.PEERS)
            evidence.add(source, error, Cause.PEERS)
        elif _STUCK.search(text):
            meaning = "[has|have] a watchdog that is itself stuck, in CUDA or on the GIL"
            evidence.add(source, Remark(quotation, meaning), meaning)
        else:
            return is_read
        return True

    def _note_timeout(self, source: Source, found: re.Match[str], quotation: QuotedFrame) -> None:
        position, seq, operation, *sizes, milliseconds = found.groups()
        given = tuple(int(size) for size in sizes if size is not None)
        new = Timeout(quotation, int(position), int(seq), operation, given, int(milliseconds))
        # A rank's first timeout counts. Without a prefix, only a position tells ranks apart.
        kept = self._evidence.add(source, new, None if source.rank is not None else new.position)
        assert isinstance(kept, Timeout)
        is_the_same = replace(new, quotation=kept.quotation, group=kept.group, frames=kept.frames)
        if is_the_same == kept:
            self._latest[source, new.position] = kept
        else:
            self._latest.pop((source, new.position), None)
        self._with_a_stack = None

    def read_frame(self, line: Line) -> bool:
        """The stack of the failed collective follows its timeout, with no prefix of torch's."""
        timeout, found = self._with_a_stack, _FRAME.match(line.text)
        if timeout and found:
            if found[0].startswith("#0 ") and timeout.frames:
                self._with_a_stack = None  # another rank's
            elif len(timeout.frames) < _MOST_FRAMES:
                timeout.frames.append(QuotedFrame.of(found[2], int(found[3]), "", found[1]))
        return found is not None


def _group_of(found: re.Match[str]) -> GroupName:
    return GroupName(*(part or "" for part in found.groups()[:3]))
