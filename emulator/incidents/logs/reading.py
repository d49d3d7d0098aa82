"""Collecting the evidence in a job's logs."""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from emulator.errors import InputError
from emulator.incidents import fields
from emulator.incidents.logs import launchers, tracebacks, watchdog
from emulator.incidents.logs.lines import LONGEST_LINE, Line, blocks, lines_of
from emulator.incidents.logs.records import Evidence

# A block with none of these, and no traceback under way, is skipped whole.
_KEYWORDS = *watchdog.KEYWORDS, *tracebacks.KEYWORDS, *launchers.KEYWORDS
_MOST_WRAPS = 8
_ATTEMPT = re.compile(r"(.*)/attempt_(\d{1,9})/\d+/[^/]+")  # in torchrun's --log-dir


def of_last_attempts(files: Sequence[Path]) -> list[Path]:
    found = {path: _ATTEMPT.fullmatch(path.absolute().as_posix()) for path in files}
    last = dict(sorted((it[1], int(it[2])) for it in found.values() if it))
    return [path for path, it in found.items() if it is None or int(it[2]) == last[it[1]]]


def read_log(path: Path, evidence: Evidence, note_progress: Callable[[int], object]) -> None:
    """`note_progress` takes the bytes that have been read since its last call."""
    file = fields.text(str(path))
    try:
        if start := _read(path, file, evidence, 0, note_progress):
            evidence.forget(file)  # the attempts' lines would mix
            _read(path, file, evidence, start, bool)
    except (OSError, zlib.error) as error:
        raise InputError(f"{file}: {getattr(error, 'strerror', None) or error}") from None


def _read(
    path: Path, file: str, evidence: Evidence, start: int, note_progress: Callable[[int], object]
) -> int:
    """Reads the lines after `start`. Returns the line after which the last attempt begins."""
    reader, number, is_relevant = _LineReader(evidence), 1, False
    with contextlib.suppress(EOFError):  # of a compressed log whose job was killed
        for block in blocks(path, note_progress):
            # An entry may go on in the next block, with none of the keywords.
            was_relevant, is_relevant = is_relevant, any(word in block for word in _KEYWORDS)
            for line in lines_of(block, file, number) if is_relevant or was_relevant else ():
                if line.number > start:
                    reader.read(line)
            number += block.count("\n")
    return reader.restarted_after


class _LineReader:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._watchdog = watchdog.WatchdogReader(evidence)
        self._tracebacks = tracebacks.TracebackReader(evidence)
        self._launchers = launchers.LauncherReader(evidence)
        self._unfinished: tuple[Line, int] | None = None  # with the wraps that it has had
        self._failed_agents: set[object] = set()  # in the current attempt
        self._last_failure = self.restarted_after = 0

    def read(self, line: Line) -> None:
        if line.source.rank is not None:
            self._evidence.name_rank(line.source, line.source.rank)
        if self._read_watchdog(line) or self._watchdog.read_frame(line):
            return
        if (agent := self._launchers.failed_agent(line)) is not None:
            self._note_a_failure(line, agent)
        if not self._launchers.read(line):
            self._read_traceback(line)

    def _note_a_failure(self, line: Line, agent: str) -> None:
        """A launcher that fails again has restarted its ranks."""
        if (key := (line.source.labels, agent)) in self._failed_agents:
            self.restarted_after, self._failed_agents = self._last_failure, set()
        self._failed_agents.add(key)
        self._last_failure = line.number

    def _read_watchdog(self, line: Line) -> bool:
        unfinished, self._unfinished, wraps = self._unfinished, None, 0
        if unfinished and line.is_bare and not line.text.startswith(("[E", "[W", "[F", "[PG")):
            start, wraps = unfinished
            whole = start._replace(text=(start.text + line.text)[:LONGEST_LINE])
        elif any(word in line.text for word in watchdog.KEYWORDS):
            whole = line
        else:
            return False
        is_read = self._watchdog.read(whole)
        if not is_read and wraps < _MOST_WRAPS:
            self._unfinished = whole, wraps + 1
        self._evidence.is_folded |= "across cluster]" in line.text
        return is_read

    def _read_traceback(self, line: Line) -> None:
        """A launcher's summary may repeat a rank's traceback, indented."""
        source = line.source
        if (subject := self._launchers.subject_of(source)) is not None and source.rank is None:
            if line.text.startswith(("-----", "=====")):
                self._launchers.end_subject(source)
            indent = "  " if self._launchers.is_in_a_summary else ""
            line = line._replace(source=source._replace(labels=(), rank=subject))
            line = line._replace(text=line.text.removeprefix(indent))
        self._tracebacks.read(line)
