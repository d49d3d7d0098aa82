"""Findings about ranks that disagree, which may also explain why some wait failed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from emulator.diagnosis.findings import Finding
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.rendezvous import GroupJoin
from emulator.model.trace.waits import WaitSubject


class Awaited:
    """What some ranks are waiting for, indexed so that many disagreements can look it up."""

    def __init__(self, subjects: Iterable[WaitSubject]) -> None:
        self._subjects = set(subjects)
        self.last_seq: dict[Group, int] = {}  # of the awaited collectives; 0 for only messages
        self.last_join_time = -math.inf
        for subject in self._subjects:
            if isinstance(subject, Call):
                seq = 0 if subject.signature.kind in POINT_TO_POINT else subject.seq
                self.last_seq[subject.group] = max(seq, self.last_seq.get(subject.group, 0))
            elif isinstance(subject, GroupJoin):
                self.last_join_time = max(self.last_join_time, subject.posted)

    def includes_any(self, subjects: Iterable[WaitSubject]) -> bool:
        return not self._subjects.isdisjoint(subjects)


class Disagreement(NamedTuple):
    finding: Finding
    explains: Callable[[Awaited], bool]  # whether it is the reason why one of those waits failed
    was_refused: bool  # every call ended in an error, so no wrong values got through
