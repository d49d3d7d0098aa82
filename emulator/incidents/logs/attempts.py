"""Finding where a job's last attempt begins, since the lines of attempts must not mix."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from emulator.incidents.logs.launchers import SUMMARY_RANK
from emulator.incidents.logs.lines import Line

KEYWORDS = "will restart worker", "JOB REQUEUE"

_FOLDER = re.compile(r"(.*)/attempt_(\d{1,9})/\d+/[^/]+")  # in torchrun's --log-dir
_FAILED = re.compile(r"failed \(exitcode: -?\d+\) local_rank: (\d{1,6})")
_AGENT = re.compile(r"[EW]\d{4} [\d:.]+ (\d{1,20}) ")
_RESTARTS = re.compile("|".join(KEYWORDS))
_MOST_KEPT = 200_000


def of_last_attempts(files: Sequence[Path]) -> list[Path]:
    found = {path: _FOLDER.fullmatch(path.absolute().as_posix()) for path in files}
    last = dict(sorted((it[1], int(it[2])) for it in found.values() if it))
    return [path for path, it in found.items() if it is None or int(it[2]) == last[it[1]]]


class Attempts:
    """Of one file. torchrun seldom says that it restarts, and several nodes may share the file."""

    def __init__(self) -> None:
        self._agents: set[object] = set()  # that have failed, with no summary since
        self._raised: set[int] = set()  # the ranks whose traceback torch has printed
        self._ended: int | None = None  # one of those, which its launcher has seen fail
        self._nodes: dict[int, int] = {}  # the number of each one's summary, by its first rank
        self._unsummarised = self._summaries = self._last_failure = self._last_summary = 0
        self._announced = self._certain = self._likely = 0  # lines after which an attempt begins

    @property
    def last_start(self) -> int:
        """The line after which the last attempt that failed begins."""
        return max(self._certain, self._likely if self._unsummarised > 0 else 0)

    @property
    def has_gone_on(self) -> bool:
        """Whether the ranks were restarted after that."""
        return self._announced > self.last_start

    def read(self, line: Line) -> None:
        text, rank = line.text, line.source.rank
        if "Traceback (most" in text or "Watchdog caught" in text:
            self._certain = max(self._certain, self._announced)
            if rank is not None and rank == self._ended:
                self._certain, self._ended, self._raised = self._last_failure, None, set()
            if rank is not None and "Traceback" in text:
                self._raised.add(rank)
        elif "exitcode" in text and (found := _FAILED.search(text)):
            self._note_a_failure(line, int(found[1]))
        elif "errors.ChildFailedError" in text:
            self._unsummarised -= 1
            self._summaries += 1
            self._agents.clear()
        elif "local_rank" in text and (found := SUMMARY_RANK.match(text)):
            self._note_a_node(line, int(found[1]) - int(found[2]))
        elif _RESTARTS.search(text):
            self._announced = line.number

    def _note_a_failure(self, line: Line, local_rank: int) -> None:
        if agent := _AGENT.match(line.text):
            key = line.source.labels, agent[1]
            if key in self._agents or len(self._agents) > _MOST_KEPT:
                self._likely, self._agents = self._last_failure, set()
            self._agents.add(key)
        self._certain = max(self._certain, self._announced)
        self._ended = local_rank if local_rank in self._raised else None
        self._unsummarised += 1
        self._last_failure = line.number

    def _note_a_node(self, line: Line, first_rank: int) -> None:
        """A node has a second summary if a script has launched it again."""
        if self._nodes.get(first_rank, self._summaries) != self._summaries:
            self._certain, self._nodes = max(self._certain, self._last_summary), {}
        self._nodes[first_rank], self._last_summary = self._summaries, line.number
