"""Python's tracebacks, and whether an error is a rank's own or only follows from another's."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from emulator.incidents.logs.lines import Line, Source
from emulator.incidents.logs.records import Cause, Error, Evidence, QuotedFrame, quoted
from emulator.model.source import Frame

KEYWORDS = "Traceback (most", 'File "', "Error:", "Exception", "terminate called"

_FILE = re.compile(r'\s*File "([^"]{1,1000})", line (\d{1,9}), in (\S{1,200})')
_RAISED = re.compile(r"(?:\w{1,80}\.){0,12}?(_?[A-Z]\w{0,80}|\w{1,80}\.error)(?:: ?(.*)|$)")
_NAMED_AS_AN_ERROR = re.compile(r"[Ee]rror|Exception|Interrupt|Exit")
_WHAT = re.compile(r"\s*what\(\): +(.*)")
_NOT_OF_THE_MAIN_THREAD = "Exception ignored", "Exception in thread", "--- Logging error"
_OF_THE_LAUNCHER = re.compile(
    r"ChildFailedError|SignalException|Process(Raised|Exited)Exception|CalledProcessError|"
    r"Rendezvous\w*Error|Ray\w*Error|ActorDiedError|TrainingFailedError|WorkerGroupError"
)
_OF_A_TEARDOWN = re.compile(r"KeyboardInterrupt|SystemExit|killed by signal: Terminated")
# A client of a database or of an object store has timeouts and sockets too, but errors of its own.
_KINDS_OF_PEERS = re.compile(
    r"(Runtime|Value|Assertion|Timeout|BrokenPipe|Connection\w*)Error|Exception|"
)
_OF_PEERS = re.compile(
    r"gloo|nccl|\bucc\b|time[d ]*out|monitoredBarrier|TCPStore|store(->| based)|missing ranks|"
    r"socket|connection (reset|closed|was|refused)|broken pipe|by peer|pair closure|peer GPU|"
    r"mismatch between collectives|across (all )?(ranks|processes)",
    re.IGNORECASE,
)
_OF_TORCHS_GROUPS = re.compile(r"Dist\w*Error|CheckpointException")
_OF_ITS_OWN = re.compile(
    r"out of memory|CUDA error: (?!.*peer)|Cuda failure|No space left|Disk quota|"
    r"DataLoader timed out",
    re.IGNORECASE,
)
# A launcher's signal ends the workers of a data loader too.
_MAY_BE_OF_A_TEARDOWN = re.compile(r"DataLoader worker .{0,200}exited unexpectedly")
_MOST_FRAMES, _MOST_OPEN = 200, 10_000


def cause_of(kind: str, message: str, frames: list[Frame]) -> Cause:
    text = f"{kind}: {message}"
    if _OF_A_TEARDOWN.search(text):
        return Cause.TEARDOWN
    if _OF_ITS_OWN.search(text) and "NCCL communicator was aborted" not in text:
        return Cause.OWN
    # What a peer's mistake leaves in a tensor makes torch's own code fail in many ways.
    is_in_a_call = bool(frames) and "torch/distributed/" in frames[0].file
    is_a_wait = _KINDS_OF_PEERS.fullmatch(kind) and _OF_PEERS.search(text)
    return Cause.PEERS if is_in_a_call or is_a_wait or _OF_TORCHS_GROUPS.match(kind) else Cause.OWN


@dataclass
class _Open:
    """A traceback whose last line has yet to come."""

    frames: list[QuotedFrame] = field(default_factory=list)  # outermost first
    is_ignored: bool = False


class TracebackReader:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._open: dict[Source, _Open] = {}

    def read(self, line: Line) -> None:
        source, text = line.source, line.text
        if len(self._open) > _MOST_OPEN:
            self._open.clear()
        if text.startswith(_NOT_OF_THE_MAIN_THREAD):
            self._open[source] = _Open(is_ignored=True)
        elif "Traceback (most recent call last)" in text:
            before = self._open.get(source)
            self._open[source] = _Open([], bool(before and before.is_ignored and not before.frames))
        elif found := _FILE.match(text):
            frames = self._open.setdefault(source, _Open()).frames
            frames[_MOST_FRAMES:] = []
            frames.append(QuotedFrame.of(found[1], int(found[2]), "", found[3]))
        elif found := _WHAT.match(text):
            if "watchdog" not in text.lower():
                self._add(line, "", found[1], _Open(), is_uncaught=True)
        elif text.startswith(" ") and (traceback := self._open.get(source)) and traceback.frames:
            if not (last := traceback.frames[-1]).text:
                traceback.frames[-1] = QuotedFrame.of(last.file, last.line, text, last.function)
        else:
            self._read_last_line(line)

    def _read_last_line(self, line: Line) -> None:
        """Outside a traceback, only a rank's prefix or torch's module shows that it is one."""
        if (found := _RAISED.match(line.text.rstrip())) is None or found[1].endswith("Warning"):
            return
        traceback, has_a_rank = self._open.get(line.source), line.source.rank is not None
        if _NAMED_AS_AN_ERROR.search(kind := found[1]):
            is_raised = traceback is not None or has_a_rank or line.text.startswith("torch.")
        else:
            is_raised = traceback is not None and (has_a_rank or not line.text.startswith(kind))
        if is_raised:
            self._open.pop(line.source, None)
            is_fatal = has_a_rank and not _MAY_BE_OF_A_TEARDOWN.search(line.text)
            is_uncaught = is_fatal and (traceback is not None or line.text.startswith("torch."))
            self._add(line, kind, found[2] or "", traceback or _Open(), is_uncaught)

    def _add(self, line: Line, kind: str, message: str, ended: _Open, is_uncaught: bool) -> None:
        frames = list[Frame](reversed(ended.frames))
        is_the_launchers = any("torch/distributed/launcher/" in frame.file for frame in frames)
        is_the_launchers |= line.source.rank is None and bool(_OF_THE_LAUNCHER.match(kind))
        if not (ended.is_ignored or is_the_launchers):
            cause = cause_of(kind, message, frames)
            error = Error(quoted(line), kind, message[:1000], cause, frames, is_uncaught)
            self._evidence.add(line.source, error, cause)
