"""Messages on NCCL and UCC that got through by luck, or to the wrong receive."""

from __future__ import annotations

from collections.abc import Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, partition
from emulator.diagnosis.history import History
from emulator.model.trace.buffering import Knot, StreamOrder
from emulator.model.trace.matching import TAG

SEND_BUFFER = (
    "A send that outgrows its connection's buffer waits for the receive, and holds up all that "
    "follows on its stream. Let one rank receive first, or use batch_isend_irecv."
)


def find_ignored_tags(history: History) -> Iterator[Finding]:
    crossed = [pair for pair, aspects in history.odd_messages if TAG in aspects]
    crossed.sort(key=lambda pair: (pair[1].posted, pair[1].rank))
    for alike in partition(crossed, lambda pair: pair[1].site.frames):
        (send, recv), calls = alike[0], [call for pair in alike for call in pair]
        yield Finding(
            "tags-ignored",
            f"rank {recv.rank}'s receive with tag {recv.signature.tag} got what rank {send.rank} "
            f"sent with tag {send.signature.tag}",
            wording.calls(calls),
            "NCCL ignores tags, and pairs messages in the order in which they were posted.",
            tuple(sorted({recv.rank for _, recv in alike})),
            recv.posted,
        )


def find_reliance_on_buffers(history: History) -> Iterator[Finding]:
    if not any(call.was_buffered for call in history.messages):
        return
    knots = sorted(StreamOrder(history.trace.calls).knots(), key=Knot.order)
    for knot, *_ in partition(knots, Knot.lines):
        ranks, rows = tuple(sorted({send.rank for send in knot.sends})), wording.calls(knot.sends)
        message = f"{wording.ranks(ranks)} would hang in a send if the message were larger"
        yield Finding("relies-on-buffering", message, rows, SEND_BUFFER, ranks, knot.order()[0])
