"""Finds sends and receives that were cancelled because the program dropped their Work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, Row
from emulator.diagnosis.history import History
from emulator.model.trace.calls import Call
from emulator.model.trace.waits import RankWait, Status

DROPPED_WORK = (
    "Gloo withdraws a send or receive when its Work is freed or its process ends. Keep the Work "
    "and call wait() on it."
)
_NEVER_WAITED = "never waited for"


def _was_dropped(history: History, message: Call) -> bool:
    if (
        not (message.dropped or message.ended is None)
        or not message.group.traits.cancels_dropped_messages
    ):
        return False
    return message.dropped or history.trace.ends[message.rank].status is Status.FINISHED


def dropped_rows(history: History, waits: Iterable[RankWait]) -> tuple[Row, ...]:
    """Returns rows for the dropped sends and receives that could have matched these waits."""
    dropped = [call for call in history.messages if _was_dropped(history, call)]
    if not dropped:
        return ()
    # By group, position and peer. The position None is for receives from any source.
    waiting: defaultdict[Hashable, list[Call]] = defaultdict(list)
    for wait in waits:
        if isinstance(call := wait.subject, Call):
            for position in (call.position, None):
                waiting[call.group, position, call.signature.peer].append(call)

    def is_missed(call: Call) -> bool:
        keys = ((call.group, call.signature.peer, peer) for peer in (call.position, None))
        return any(call.could_match(other) for key in keys for other in waiting.get(key, ()))

    return wording.calls(filter(is_missed, dropped), _NEVER_WAITED)


def find_dropped_work(history: History) -> Iterator[Finding]:
    if history.unfinished:
        return  # an exception drops Work too, and is the real cause
    dropped = (call for call in history.messages if _was_dropped(history, call))
    calls = [call for call in dropped if not history.failures[call.rank]]
    if calls:
        calls.sort(key=lambda call: call.rank)
        ranks = tuple(sorted({call.rank for call in calls}))
        rows = wording.calls(calls, _NEVER_WAITED)
        message = (
            f"{wording.ranks(ranks)} let go of {wording.name(calls[0])} while it was in flight"
        )
        yield Finding("work-dropped", message, rows, DROPPED_WORK, ranks, calls[0].posted)
