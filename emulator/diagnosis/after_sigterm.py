"""Notices of ranks that did not end well after the launcher's SIGTERM. No verdict rests on them."""

from __future__ import annotations

import os
from collections import defaultdict

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.crashes import ending
from emulator.model.job import TEARDOWN_GRACE
from emulator.model.source import Frame
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import RankEnd


def notices_after_sigterm(trace: Trace) -> list[str]:
    ranks_by_text: defaultdict[str, list[int]] = defaultdict(list)
    for rank, end in sorted(trace.ends_after_sigterm.items()):
        if text := _describe(end, end.time - trace.ends[rank].time):
            ranks_by_text[text].append(rank)
    return [
        f"After the launcher's SIGTERM, {wording.ranks(ranks)} {text}."
        for text, ranks in ranks_by_text.items()
    ]


def _describe(end: RankEnd, took: int) -> str | None:
    if (error := end.error) is None:
        return None
    if error.type == "SIGKILL" and took >= TEARDOWN_GRACE:
        grace = wording.duration(TEARDOWN_GRACE)
        return f"did not end within {grace}, and got SIGKILL{_at(error.frames)}"
    is_raised = error.traceback and error.type != "SystemExit"
    return ending(error).rstrip(".") + _at(error.frames) if is_raised else None


def _at(frames: tuple[Frame, ...]) -> str:
    return f" at {os.path.basename(frames[0].file)}:{frames[0].line}" if frames else ""
