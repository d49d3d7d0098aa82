"""Between a dump's stacks, whose paths are another machine's, and sites."""

from __future__ import annotations

import re
from collections.abc import Iterable

from emulator.incidents import fields
from emulator.model.source import Frame, Site
from emulator.model.trace.callers import API_FILE, BACKWARD, CALLERS, DDP, PLUMBING, RANKING

# A report shows the line that a frame names, so a dump must not be able to name just any file.
_SOURCE = re.compile(r".*\.(py|ya?ml)|<[^/]*>")
_TORCH = re.compile(r"(?:^|.*/(?:site|dist)-packages/|.*/pytorch/)torch/(?!testing/_internal)(.*)")
_LIBRARY = re.compile(r"(^|/)(site|dist)-packages/")
_PYTHONS_OWN = re.compile(
    r"^<frozen |(^|/)lib(64)?/python3[.\dt]*/(?!(site|dist)-packages/)|(^|/)typing_extensions\.py$"
)


def read_frame(written: object) -> Frame:
    frame = fields.mapping(written)
    line = frame.get("line")
    return Frame(
        fields.text(frame.get("filename", "")).replace("\\\\", "/"),
        line if isinstance(line, int) and 0 <= line < 2**31 else 0,
        fields.text(frame.get("name", "")),
    )


def site_of(frames: Iterable[Frame]) -> Site:
    api = via = None
    own: list[Frame] = []
    installed: list[Frame] = []
    for frame in frames:
        if not _SOURCE.fullmatch(frame.file) or _PYTHONS_OWN.search(frame.file):
            continue
        if not (within := _TORCH.match(frame.file)):
            (installed if _LIBRARY.search(frame.file) else own).append(frame)
        elif own or installed:
            continue
        elif not within[1].startswith(PLUMBING):
            caller = next(name for path, name in CALLERS.items() if within[1].startswith(path))
            if frame.function == BACKWARD and via is None and api is None:
                caller = DDP  # its reducer has no Python frame
            via = min(via or caller, caller, key=RANKING.__getitem__)
        elif within[1] == API_FILE and via is None and frame.function[:1].isalpha():
            api = frame.function
    return Site(tuple(own or installed), api, via)


def stack_of(site: Site) -> list[dict[str, object]]:
    """A trace keeps only the user's frames. Of torch's, two without a line stand for the rest."""
    frames = list(site.frames)
    if site.via is not None:
        path = next(path for path, name in CALLERS.items() if name == site.via)
        file = path if path.endswith(".py") else f"{path}__init__.py"
        frames.insert(0, Frame(f"torch/{file}", 0, "<module>"))
    if site.api is not None:
        frames.insert(0, Frame(f"torch/{API_FILE}", 0, site.api))
    return [{"name": it.function, "filename": it.file, "line": it.line} for it in frames]
