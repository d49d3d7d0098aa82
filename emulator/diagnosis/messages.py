"""Messages on NCCL and UCC that got through by luck, or to the wrong receive."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from emulator.diagnosis import words
from emulator.diagnosis.findings import Finding, fold, partition
from emulator.diagnosis.history import History
from emulator.trace.operations import POINT_TO_POINT, Kind
from emulator.trace.records import Call

SEND_BUFFER = (
    "A send that outgrows its connection's buffer waits for the receive, and holds up all that "
    "follows on its stream. Let one rank receive first, or use batch_isend_irecv."
)


def find_ignored_tags(history: History) -> Iterator[Finding]:
    crossed = [
        (call.partner, call)
        for call in history.trace.calls
        if call.signature.kind is Kind.RECV and call.group.backend == "nccl"
        if call.partner is not None and call.partner.signature.tag != call.signature.tag
    ]
    for alike in partition(crossed, lambda pair: pair[1].site.frames):
        (send, recv), calls = alike[0], [call for pair in alike for call in pair]
        yield Finding(
            "tags-ignored",
            f"rank {recv.rank}'s receive with tag {recv.signature.tag} got what rank {send.rank} "
            f"sent with tag {send.signature.tag}",
            fold((it.rank, f"call[s] {words.operation(it)}", it.site) for it in calls),
            "NCCL ignores tags, and pairs messages in the order in which they were posted.",
            tuple(sorted({recv.rank for _, recv in alike})),
            recv.posted,
        )


def _meeting(call: Call) -> Hashable:
    """Calls that would have to end together if no send were buffered."""
    if call.signature.kind not in POINT_TO_POINT:
        return call.group, call.seq
    return call if call.signature.kind is Kind.SEND or call.partner is None else call.partner


def find_reliance_on_buffers(history: History) -> Iterator[Finding]:
    orders = [(call, earlier) for call in history.trace.calls for earlier in call.after]
    if not any(earlier.was_buffered for _, earlier in orders):
        return
    import networkx as nx

    graph: nx.DiGraph[Hashable] = nx.DiGraph()
    graph.add_edges_from((_meeting(call), _meeting(earlier)) for call, earlier in orders)
    for cycle in nx.strongly_connected_components(graph):
        sends = [it for it in cycle if isinstance(it, Call) and it.was_buffered and it.partner]
        if sends and len(cycle) > 1:
            sends.sort(key=lambda send: (send.rank, send.seq))
            ranks = sorted({send.rank for send in sends})
            rows = fold((it.rank, f"call[s] {words.operation(it)}", it.site) for it in sends)
            message = f"{words.ranks(ranks)} would hang in a send if the message were larger"
            time = min(send.posted for send in sends)
            yield Finding("relies-on-buffering", message, rows, SEND_BUFFER, tuple(ranks), time)
