"""A traceback, cut down to what fits in a report."""

from __future__ import annotations

import itertools
import re

_MOST_LINES = 20
_MOST_OF_A_MESSAGE = 8  # lines
_LONGEST_LINE = 1200  # torch's own advice runs to a thousand characters; a list of ranks to more
_ENDING = 200

_FRAME = re.compile(r'^  File ".*", line \d+.*(?:\n    .*)*', re.MULTILINE)
_LIBRARY = re.compile(r'  File ".*[/\\](?:site|dist)-packages[/\\]')


def abridged(traceback: str) -> str:
    """Each exception of a chain keeps its message, and the frame that raised it."""
    traceback = "\n".join(map(_line, traceback.split("\n")))
    if traceback.count("\n") < _MOST_LINES:
        return traceback
    frames = _FRAME.findall(traceback)
    between = [_message(text) for text in _FRAME.split(traceback)]
    excess = "".join(frames + between).count("\n") + 1 - _MOST_LINES
    dropped: set[int] = set()
    for at in _by_dispensability(frames, between):
        if excess > 0:
            # A gap takes a line to mark.
            excess -= frames[at].count("\n") + len(dropped & {at - 1, at + 1})
            dropped.add(at)
    text = between[0]
    for is_dropped, alike in itertools.groupby(range(len(frames)), dropped.__contains__):
        run = list(alike)
        if is_dropped:
            text += f"  ... {len(run)} more frame{'s' * (len(run) > 1)}{between[run[-1] + 1]}"
        else:
            text += "".join(frames[at] + between[at + 1] for at in run)
    return text


def _by_dispensability(frames: list[str], between: list[str]) -> list[int]:
    """Those of libraries, and then the program's from the outside in, but for its first."""
    inner = [at for at in range(1, len(frames)) if between[at + 1] == "\n"]
    own = {at for at, frame in enumerate(frames) if not _LIBRARY.match(frame)}
    last_own = max(own, default=None)
    return sorted((at for at in inner if at != last_own), key=own.__contains__)


def _line(line: str) -> str:
    if len(line) <= _LONGEST_LINE:
        return line
    return f"{line[: _LONGEST_LINE - _ENDING]} ... {line[-_ENDING:]}"


def _message(text: str) -> str:
    lines = text.split("\n")
    if (more := len(lines) - _MOST_OF_A_MESSAGE) > 1:
        half = _MOST_OF_A_MESSAGE // 2
        lines[half:-half] = [f"... {more} more lines"]
    return "\n".join(lines)
