"""Shortening a traceback so that it fits in a report."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from emulator.diagnosis import wording
from emulator.model.source import Origin, origin
from emulator.model.tracebacks import Traceback, TracebackEntry

_MAX_LINES = 20
_MAX_MESSAGE_LINES = 8
_MAX_LINE_LENGTH = 1200  # torch's own advice runs to a thousand characters
_LINE_END_KEPT = 200

# A DataLoader or a checkpoint quotes another process's traceback in its message, as text only.
_QUOTED_FRAME = re.compile(r'^(  File "(.*)", line \d+.*\n(?:    .*\n)*)', re.MULTILINE)


def abridged(traceback: Traceback) -> str:
    """Each exception of a chain keeps its message, and the frame that raised it."""
    if (whole := _shorten_lines(traceback.text.rstrip())).count("\n") < _MAX_LINES:
        return whole
    frames: list[TracebackEntry] = []
    between = [""]  # the text before the first frame, and after each frame
    for text, file in _with_quoted_frames(traceback):
        if file is None:
            between[-1] += text
        else:
            frames.append(TracebackEntry(_shorten_lines(text.removesuffix("\n")), file))
            between.append("\n")
    between[-1] = between[-1].rstrip()
    between = [_shorten_message(_shorten_lines(text)) for text in between]
    dropped, result = _frames_to_drop(frames, between), between[0]
    for is_dropped, group in itertools.groupby(range(len(frames)), dropped.__contains__):
        indexes = list(group)
        if is_dropped:
            result += f"  ... {wording.count(len(indexes), 'more frame')}{between[indexes[-1] + 1]}"
        else:
            result += "".join(frames[index].text + between[index + 1] for index in indexes)
    return result


def _with_quoted_frames(traceback: Traceback) -> Iterator[TracebackEntry]:
    for entry in traceback.entries:
        if entry.file is not None:
            yield entry
            continue
        pieces = _QUOTED_FRAME.split(entry.text)
        yield TracebackEntry(pieces[0])
        for frame, file, after in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            yield from (TracebackEntry(frame, file), TracebackEntry(after))


def _frames_to_drop(frames: list[TracebackEntry], between: list[str]) -> set[int]:
    """Libraries' frames go first, then the program's from the outside in, except its last."""
    own = {
        index
        for index, frame in enumerate(frames)
        if origin(frame.file or "") not in (Origin.LIBRARY, Origin.TORCH)
    }
    kept = {0, max(own, default=0)} | {i for i in range(len(frames)) if between[i + 1] != "\n"}
    excess = "".join([*(frame.text for frame in frames), *between]).count("\n") + 1 - _MAX_LINES
    dropped: set[int] = set()
    for index in sorted(range(len(frames)), key=own.__contains__):
        if excess > 0 and index not in kept:
            # A run of dropped frames takes one line to mark.
            excess -= frames[index].text.count("\n") + len(dropped & {index - 1, index + 1})
            dropped.add(index)
    return dropped


def _shorten_lines(text: str) -> str:
    head = _MAX_LINE_LENGTH - _LINE_END_KEPT
    return "\n".join(
        line if len(line) <= _MAX_LINE_LENGTH else f"{line[:head]} ... {line[-_LINE_END_KEPT:]}"
        for line in text.split("\n")
    )


def _shorten_message(text: str) -> str:
    lines = text.split("\n")
    if (more := len(lines) - _MAX_MESSAGE_LINES) > 1:
        half = _MAX_MESSAGE_LINES // 2
        lines[half:-half] = [f"... {more} more lines"]
    return "\n".join(lines)
