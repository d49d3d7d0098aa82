"""Showing on the terminal where the ranks are, when a run has gone silent."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from time import monotonic

from dryrank.report.sentences import render_rank_locations
from emulator.engine import progress
from emulator.model.trace.waits import RankLocations

_SHOW_INTERVAL = 60.0  # real seconds


@contextlib.contextmanager
def showing_progress(
    show: Callable[[str], None], last_output: Callable[[], float] = lambda: -math.inf
) -> Iterator[None]:
    """`last_output` is when the terminal last got anything, by `time.monotonic`."""
    shown_at = -math.inf

    def watch(silent: float, locations: Callable[[], RankLocations]) -> None:
        nonlocal shown_at
        now = monotonic()
        is_quiet = now - last_output() > progress.LONG_SILENCE
        if is_quiet and now - shown_at > min(_SHOW_INTERVAL, silent):
            shown_at = now
            heading = f"dryrank: no rank has communicated for {silent:.0f} s"
            show(render_rank_locations(f"{heading}; this is where they are", locations()))

    token = progress.watcher.set(watch)
    try:
        yield
    finally:
        progress.watcher.reset(token)


def showing_progress_on_a_terminal() -> contextlib.AbstractContextManager[None]:
    """Serves calls from Python. The command and the pytest plugin have set their own watcher."""
    if progress.watcher.get() or not os.isatty(2):
        return contextlib.nullcontext()
    return showing_progress(lambda text: print(text, end="\n\n", file=sys.__stderr__, flush=True))
