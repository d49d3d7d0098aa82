"""Finds messages that reached the wrong receive, got through by luck, or lost their Work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, Row, fold, partition
from emulator.diagnosis.history import History
from emulator.model.trace.buffering import LatentDeadlock, StreamOrder
from emulator.model.trace.calls import Call
from emulator.model.trace.matching import TAG
from emulator.model.trace.waits import RankWait, Status

SEND_BUFFER = (
    "A send that outgrows its connection's buffer waits for the receive, and holds up all that "
    "follows on its stream. Let one rank receive first, or use batch_isend_irecv."
)
DROPPED_WORK = (
    "Gloo withdraws a send or receive when its Work is freed or its process ends. Keep the Work "
    "and call wait() on it."
)
_NEVER_WAITED = "never waited for"


def find_ignored_tags(history: History) -> Iterator[Finding]:
    crossed = [pair for pair, aspects in history.mismatched_messages if TAG in aspects]
    crossed.sort(key=lambda pair: (pair[1].posted, pair[1].rank))
    for at_one_line in partition(crossed, lambda pair: pair[1].site.frames):
        (send, recv), calls = at_one_line[0], [call for pair in at_one_line for call in pair]
        yield Finding(
            "tags-ignored",
            f"rank {recv.rank}'s receive with tag {recv.signature.tag} got what rank {send.rank} "
            f"sent with tag {send.signature.tag}",
            wording.calls(calls),
            f"{send.group.traits.title} ignores tags, and pairs messages in the order in which "
            "they were posted.",
            tuple(sorted({recv.rank for _, recv in at_one_line})),
            recv.posted,
        )


def find_reliance_on_buffers(history: History) -> Iterator[Finding]:
    if not any(call.was_buffered for call in history.messages):
        return
    deadlocks = StreamOrder(history.trace.calls).latent_deadlocks()
    in_order = sorted(deadlocks, key=LatentDeadlock.sort_key)
    for deadlock, *_ in partition(in_order, LatentDeadlock.lines):
        ranks = tuple(sorted({send.rank for send in deadlock.sends}))
        rows, time = wording.calls(deadlock.sends), deadlock.sort_key()[0]
        message = f"{wording.ranks(ranks)} would hang in a send if the message were larger"
        yield Finding("relies-on-buffering", message, rows, SEND_BUFFER, ranks, time)


def find_unreceived_messages(history: History) -> Iterator[Finding]:
    if history.unfinished or history.trace.failures:
        return  # a rank that failed has left its messages behind, and is the real cause
    sends = [call for call in history.trace.calls if call.was_buffered and call.partner is None]
    for at_one_line in partition(sends, lambda send: send.site.frames[:1]):
        first = at_one_line[0]
        senders = tuple(sorted({send.rank for send in at_one_line}))
        receivers = sorted({rank for send in at_one_line for rank in _receivers(send)})
        yield Finding(
            "never-received",
            f"{wording.ranks(receivers)} never received "
            f"{wording.count(len(at_one_line), 'message')} from {wording.ranks(senders)}",
            wording.calls(at_one_line) + fold(history.last_seen(r, first.group) for r in receivers),
            "The send ended only because it fitted a buffer. A larger one would hang, and a later "
            "receive would get this message in place of its own.",
            senders,
            first.posted,
        )


def _receivers(sent: Call) -> set[int]:
    """Of a message, or of a broadcast that its root could finish alone."""
    return set(sent.group.members) - {sent.rank} if sent.peer is None else {sent.peer}


def _was_dropped(history: History, message: Call) -> bool:
    is_open = message.dropped or message.ended is None
    if not (is_open and message.group.traits.cancels_dropped_messages):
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
        rows, name = wording.calls(calls, _NEVER_WAITED), wording.name(calls[0])
        message = f"{wording.ranks(ranks)} let go of {name} while it was in flight"
        yield Finding("work-dropped", message, rows, DROPPED_WORK, ranks, calls[0].posted)
