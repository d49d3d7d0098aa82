"""Sends and receives that the program let go of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, Row
from emulator.diagnosis.history import History
from emulator.model.trace.records import Call, Status, Wait

DROPPED_WORK = (
    "Gloo withdraws a send or receive when its Work is freed or its process ends. Keep the Work "
    "and call wait() on it."
)
_NEVER_WAITED = "never waited for"


def _was_let_go(history: History, message: Call) -> bool:
    if not (message.dropped or message.ended is None) or message.group.backend != "gloo":
        return False
    return message.dropped or history.trace.ends[message.rank].status is Status.FINISHED


def dropped_rows(history: History, waits: Iterable[Wait]) -> tuple[Row, ...]:
    """The abandoned sends and receives that these waits could have met."""
    lost = [call for call in history.messages if _was_let_go(history, call)]
    # By group, own position (or None for any) and peer's.
    waiting: defaultdict[Hashable, list[Call]] = defaultdict(list)
    for wait in waits if lost else ():
        if isinstance(call := wait.subject, Call):
            for position in (call.position, None):
                waiting[call.group, position, call.signature.peer].append(call)

    def is_missed(call: Call) -> bool:
        keys = ((call.group, call.signature.peer, peer) for peer in (call.position, None))
        return any(call.could_meet(other) for key in keys for other in waiting.get(key, ()))

    return wording.calls(filter(is_missed, lost), _NEVER_WAITED)


def find_dropped_work(history: History) -> Iterator[Finding]:
    if history.unfinished:
        return  # an exception frees Work too
    calls = [it for it in history.messages if _was_let_go(history, it)]
    calls = sorted((it for it in calls if not history.failures[it.rank]), key=lambda it: it.rank)
    if calls:
        ranks, rows = (
            tuple(sorted({call.rank for call in calls})),
            wording.calls(calls, _NEVER_WAITED),
        )
        message = (
            f"{wording.ranks(ranks)} let go of {wording.name(calls[0])} while it was in flight"
        )
        yield Finding("work-dropped", message, rows, DROPPED_WORK, ranks, calls[0].posted)
