"""Sends and receives that the program let go of."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from emulator.diagnosis import words
from emulator.diagnosis.findings import Finding, Row, fold
from emulator.diagnosis.history import History
from emulator.trace.operations import POINT_TO_POINT
from emulator.trace.records import Call, Status, Wait

DROPPED_WORK = (
    "Gloo withdraws a send or receive when its Work is freed or its process ends. Keep the Work "
    "and call wait() on it."
)


def _was_let_go(history: History, call: Call) -> bool:
    if call.signature.kind not in POINT_TO_POINT or call.group.backend != "gloo":
        return False
    finished = history.fate(call.rank).status is Status.FINISHED
    return call.dropped or (finished and call.ended is None)


def _rows(calls: Iterable[Call]) -> tuple[Row, ...]:
    return fold((c.rank, f"never waited for {words.operation(c)}", c.site) for c in calls)


def dropped_rows(history: History, waits: Iterable[Wait]) -> tuple[Row, ...]:
    """The abandoned sends and receives that these waits could have met."""
    messages = [wait.subject for wait in waits if isinstance(wait.subject, Call)]
    lost = [call for call in history.trace.calls if _was_let_go(history, call)]
    return _rows(call for call in lost if any(call.could_meet(other) for other in messages))


def find_dropped_work(history: History) -> Iterator[Finding]:
    if any(end.status is not Status.FINISHED for end in history.trace.ends.values()):
        return  # an exception frees Work too
    clean = [rank for rank in range(history.trace.world) if not history.failures[rank]]
    calls = [call for rank in clean for call in history.calls[rank] if _was_let_go(history, call)]
    if calls:
        ranks = tuple(sorted({call.rank for call in calls}))
        message = f"{words.ranks(ranks)} let go of {words.name(calls[0])} while it was in flight"
        yield Finding("work-dropped", message, _rows(calls), DROPPED_WORK, ranks, calls[0].posted)
