"""Collecting the evidence in a job's logs."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable
from pathlib import Path

from emulator.incidents import fields
from emulator.incidents.logs import attempts, launchers, tracebacks, watchdog
from emulator.incidents.logs.lines import LONGEST_LINE, Line, blocks, lines_of
from emulator.incidents.logs.records import Evidence

# A block with none of these, and no traceback under way, is skipped whole.
_KEYWORDS = *watchdog.KEYWORDS, *tracebacks.KEYWORDS, *launchers.KEYWORDS, *attempts.KEYWORDS
_MOST_WRAPS = 8
LAST_ATTEMPT = "the ranks were restarted, and this is of the last attempt that failed"
_WENT_ON = "the ranks were restarted after this, and the log shows no later failure"


def read_log(path: Path, evidence: Evidence, note_progress: Callable[[int], object]) -> None:
    """`note_progress` takes the bytes that have been read since its last call."""
    file = fields.text(str(path))
    try:
        found = _read(path, file, evidence, 0, note_progress)
        if found.last_start:
            evidence.forget(file)
            evidence.notes[LAST_ATTEMPT] = None
            _read(path, file, evidence, found.last_start, bool)
        if found.has_gone_on:
            evidence.notes[_WENT_ON] = None
    except (OSError, zlib.error) as error:
        evidence.notes[f"{file} is damaged: {getattr(error, 'strerror', None) or error}"] = None
        evidence.has_gaps = True


def _read(
    path: Path, file: str, evidence: Evidence, start: int, note_progress: Callable[[int], object]
) -> attempts.Attempts:
    """Reads the lines after `start`."""
    reader, found = _LineReader(evidence), attempts.Attempts()
    number, is_relevant = 1, False
    with contextlib.suppress(EOFError):  # of a compressed log whose job was killed
        for block in blocks(path, note_progress):
            # An entry may go on in the next block, with none of the keywords.
            was_relevant, is_relevant = is_relevant, any(word in block for word in _KEYWORDS)
            for line in lines_of(block, file, number) if is_relevant or was_relevant else ():
                if line.number > start:
                    found.read(line)
                    reader.read(line)
            number += block.count("\n")
    reader.launchers.count_ranks()
    return found


class _LineReader:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._watchdog = watchdog.WatchdogReader(evidence)
        self._tracebacks = tracebacks.TracebackReader(evidence)
        self.launchers = launchers.LauncherReader(evidence)
        self._unfinished: tuple[Line, int] | None = None  # with the wraps that it has had

    def read(self, line: Line) -> None:
        if line.source.rank is not None:
            self._evidence.name_rank(line.source, line.source.rank)
        if self._read_watchdog(line) or self._watchdog.read_frame(line):
            return
        if not self.launchers.read(line):
            self._read_traceback(line)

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
        if (subject := self.launchers.subject_of(source)) is not None and source.rank is None:
            if line.text.startswith(("-----", "=====")):
                self.launchers.end_subject(source)
            indent = "  " if self.launchers.is_in_a_summary else ""
            line = line._replace(source=source._replace(labels=(), rank=subject))
            line = line._replace(text=line.text.removeprefix(indent))
        self._tracebacks.read(line)
