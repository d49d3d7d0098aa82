"""Progress on a terminal, drawn by rich. Without a terminal, rich is not even imported."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from time import monotonic
from typing import TYPE_CHECKING, TextIO

from dryrank.files.streams import encodable
from dryrank.report.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

_BAR_WIDTH = 24
_REDRAW_INTERVAL = 0.1


@contextlib.contextmanager
def status_line(text: str) -> Iterator[None]:
    """Shows a line on stdout for as long as the block runs."""
    if not _is_terminal(sys.stdout):
        yield
        return
    with _display(sys.stdout) as display:
        display.add_task(encodable(printable(text), sys.stdout))
        yield


@contextlib.contextmanager
def exploration_bar(budget: float | None) -> Iterator[Callable[[int, float, str], None] | None]:
    """Gives a function that takes the runs made, their total and the stage of the search."""
    if not _is_terminal(sys.stderr):
        yield None
        return
    from rich.progress import BarColumn

    began, drawn_at, drawn_stage = monotonic(), -math.inf, ""
    with _display(sys.stderr, BarColumn(_BAR_WIDTH)) as display:
        task = display.add_task("", total=1)

        def update(done: int, total: float, stage: str) -> None:
            nonlocal drawn_at, drawn_stage
            if (now := monotonic()) < drawn_at + _REDRAW_INTERVAL and stage == drawn_stage:
                return
            drawn_at, drawn_stage = now, stage
            runs = f"{done:,}/{total:,}" if total < math.inf else f"{done:,}"
            fraction = max(done / total, (now - began) / (budget or math.inf))
            text = f"{runs} runs, {now - began:.0f} s, {stage}"
            display.update(task, completed=fraction, description=text, refresh=True)

        yield update


@contextlib.contextmanager
def reading_bar() -> Iterator[Callable[[int, int], None] | None]:
    """Gives a function that takes the bytes read and their total."""
    if not _is_terminal(sys.stderr):
        yield None
        return
    from rich.progress import BarColumn

    drawn_at = monotonic()
    with _display(sys.stderr, BarColumn(_BAR_WIDTH)) as display:
        task = display.add_task("reading", total=1)

        def update(done: int, total: int) -> None:
            nonlocal drawn_at
            if (now := monotonic()) >= drawn_at + _REDRAW_INTERVAL:
                drawn_at, text = now, f"{done >> 20:,} of {total >> 20:,} MiB of logs"
                display.update(task, completed=done / (total or 1), description=text, refresh=True)

        yield update


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


@contextlib.contextmanager
def _display(stream: TextIO, *columns: ProgressColumn) -> Iterator[Progress]:
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    # Ranks are forked from this process or run on its threads. So rich must start no thread,
    # replace no stream, and leave the cursor visible for a rank's debugger.
    with Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=Console(file=stream),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        display.console.show_cursor()
        yield display
