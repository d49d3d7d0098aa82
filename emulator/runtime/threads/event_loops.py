"""asyncio's event loop, whose timers run on the virtual clock."""

from __future__ import annotations

import asyncio
import selectors
from collections.abc import Callable
from time import monotonic
from typing import Any

from emulator.comm.protocol import Releaser
from emulator.runtime.blocking_calls import block_outside
from emulator.runtime.current_rank import driving
from emulator.runtime.externals import ExternalWaits
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import this_thread
from emulator.runtime.thread_order import Ordering
from emulator.runtime.thread_tasks import wake
from emulator.runtime.threads.waits import Awaited, wait

Select = Callable[[Any, float | None], list[Any]]


def _select_in_order(select: Select, selector: Any, timeout: float | None = None) -> list[Any]:
    events = _select(select, selector, timeout)
    if thread := this_thread.task:
        thread.part(Ordering).acquire(selector)
    return events


def _select(select: Select, selector: Any, timeout: float | None) -> list[Any]:
    loop: Any = asyncio._get_running_loop()
    if (rank := driving()) is None or rank.thread.is_outside:
        return select(selector, timeout)
    is_the_loops = getattr(loop, "_selector", None) is selector
    if timeout is not None and timeout <= 0:
        if is_the_loops:
            rank.thread.part(ExternalWaits).charge_failed_poll()
        return select(selector, timeout)
    rank.thread.part(Ordering).may_have_polled()
    if not is_the_loops:
        return block_outside(rank, lambda: select(selector, timeout), timeout, Releaser.UNKNOWN)
    if len(selector.get_map()) > 1:  # beside the socket through which other threads wake the loop
        return _select_outside(rank, select, selector, timeout)
    events: list[Any] = []

    def attempt(seconds: float | None) -> bool:
        events[:] = select(selector, seconds)
        return bool(events)

    wait(Awaited(id(selector), "in asyncio's event loop"), attempt, timeout)
    return events


def _select_outside(rank: Rank, select: Select, selector: Any, timeout: float | None) -> list[Any]:
    """The next timer is due once the loop has waited that long for it, in however many calls."""
    timer = None if timeout is None else asyncio.get_running_loop()._scheduled[0]  # type: ignore[attr-defined]
    last_timer, waited = vars(selector).get("dryrank_waited", (None, 0))
    waited, began = waited if timer is last_timer else 0, monotonic()
    left = None if timeout is None else max(timeout - waited, 0)
    events = block_outside(rank, lambda: select(selector, left), timeout, Releaser.UNKNOWN, waited)
    selector.dryrank_waited = timer, waited + monotonic() - began
    return events


def _wake_loop(write: Callable[[Any], None], loop: Any) -> None:
    if (thread := this_thread.task) and loop._selector is not None:
        thread.part(Ordering).release(loop._selector)
    write(loop)
    wake(id(loop._selector))


def install(patches: Patches) -> None:
    patches.wrap(selectors.DefaultSelector, "select", _select_in_order)
    patches.wrap(asyncio.selector_events.BaseSelectorEventLoop, "_write_to_self", _wake_loop)
