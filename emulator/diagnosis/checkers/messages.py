"""Finds messages on streams that got through by luck, or that reached the wrong receive."""

from __future__ import annotations

from collections.abc import Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, partition
from emulator.diagnosis.history import History
from emulator.model.trace.buffering import LatentDeadlock, StreamOrder
from emulator.model.trace.matching import TAG

SEND_BUFFER = (
    "A send that outgrows its connection's buffer waits for the receive, and holds up all that "
    "follows on its stream. Let one rank receive first, or use batch_isend_irecv."
)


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
    deadlocks = sorted(
        StreamOrder(history.trace.calls).latent_deadlocks(), key=LatentDeadlock.sort_key
    )
    for deadlock, *_ in partition(deadlocks, LatentDeadlock.lines):
        ranks = tuple(sorted({send.rank for send in deadlock.sends}))
        rows, time = wording.calls(deadlock.sends), deadlock.sort_key()[0]
        message = f"{wording.ranks(ranks)} would hang in a send if the message were larger"
        yield Finding("relies-on-buffering", message, rows, SEND_BUFFER, ranks, time)
