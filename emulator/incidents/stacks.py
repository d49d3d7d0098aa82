"""Reading call sites from a dump's stacks, whose paths come from another machine."""

from __future__ import annotations

import re
from collections.abc import Iterable

from emulator.incidents import fields
from emulator.model.source import CallSite, Frame, library_call
from emulator.model.trace.callers import API_FILE, BACKWARD, DDP, caller_in, preferred_caller

# A report shows the line that a frame names, so a dump must not be able to name just any file.
_SOURCE = re.compile(r".*\.(py|ya?ml)|<[^/]*>")
_TORCH = re.compile(r"(?:^|.*/(?:site|dist)-packages/|.*/pytorch/)torch/(?!testing/_internal)(.*)")
_LIBRARY = re.compile(r"(^|/)(site|dist)-packages/")
_STANDARD_LIBRARY = re.compile(
    r"^<frozen |(^|/)lib(64)?/python3[.\dt]*/(?!(site|dist)-packages/)|(^|/)typing_extensions\.py$"
)


def read_frame(recorded: object) -> Frame:
    frame = fields.mapping(recorded)
    line = frame.get("line")
    return Frame(
        fields.text(frame.get("filename", "")).replace("\\\\", "/"),
        line if isinstance(line, int) and 0 <= line < 2**31 else 0,
        fields.text(frame.get("name", "")),
    )


def site_of(frames: Iterable[Frame]) -> CallSite:
    api = via = None
    user_frames: list[Frame] = []
    library_frames: list[Frame] = []
    for frame in frames:
        if not _SOURCE.fullmatch(frame.file) or _STANDARD_LIBRARY.search(frame.file):
            continue
        if not (in_torch := _TORCH.match(frame.file)):
            if not _LIBRARY.search(frame.file):
                user_frames.append(frame)
            elif not user_frames:
                library_frames.append(frame)
        elif user_frames or library_frames:
            continue
        elif caller := caller_in(in_torch[1]):
            if frame.function == BACKWARD and via is None and api is None:
                caller = DDP  # its reducer has no Python frame
            via = preferred_caller(via, caller)
        elif in_torch[1] == API_FILE and via is None and frame.function[:1].isalpha():
            api = frame.function
    library = library_call(library_frames, api)
    return CallSite(tuple(user_frames or library_frames), api, via, library=library)
