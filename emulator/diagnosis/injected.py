"""What only a fault can cause: cut links, lost stores and writes, and data spoilt in silence."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from emulator.diagnosis import words
from emulator.diagnosis.findings import Finding, fold, minority, partition
from emulator.diagnosis.history import History
from emulator.faults.model import ON_DATA, ON_THE_NETWORK, FaultKind
from emulator.trace.records import Call, Injection, KeyWait, Wait

if TYPE_CHECKING:
    from emulator.diagnosis.wait_graph import WaitGraph

_SPOILS = {
    FaultKind.BIT_FLIP: "had a bit flipped",
    FaultKind.NAN: "had a value turned into NaN",
    FaultKind.SKIP: "skipped a call",
    FaultKind.REPEAT: "repeated a call",
    FaultKind.SWAP: "swapped two calls",
}


def explain_by_a_fault(history: History, graph: WaitGraph) -> Finding | None:
    waits = [graph.waits[rank] for rank in graph.involved if rank in graph.waits]
    return (
        _bad_link(history, graph, waits)
        or _lost_store(history, graph, waits)
        or _lost_write(history, graph, waits)
    )


def _bad_link(history: History, graph: WaitGraph, waits: Sequence[Wait]) -> Finding | None:
    holdups = history.trace.holdups
    causes = [holdups[wait.subject] for wait in waits if wait.subject in holdups]
    cause = next((it for it in causes if it.fault.kind in ON_THE_NETWORK), None)
    if cause is None:
        return None
    fault, side = cause.fault, cause.victims
    peers = fault.peers or tuple(rank for rank in range(history.trace.world) if rank not in side)
    held = [wait for wait in graph.waits.values() if holdups.get(wait.subject) is cause]
    ends = f"from {words.ranks(side)} to" if fault.one_way else f"between {words.ranks(side)} and"
    link = f"the link {ends} {words.ranks(peers)}"
    alike = [wait.rank for wait in partition(held, words.awaited)[0]]
    waiting = words.they(alike, f"wait[s] {words.awaited(held[0])}")
    code, advice = "slow-link", "It would have got through, but only after the timeout."
    if fault.kind is FaultKind.DELAY:
        message = f"{link} adds {words.duration(fault.by)} while {waiting}"
    elif fault.kind is FaultKind.FLAP or cause.until < math.inf:
        outage = min(fault.down or math.inf, fault.lasts)
        message = f"{link} is down for {words.duration(int(outage))} while {waiting}"
    else:
        message = f"{link} is down while {waiting}"
        code, advice = "link-down", "Every rank is alive and has made its call."
    blame = minority([side, peers])
    rows = words.rows([*held, *(wait for wait in waits if wait not in held)])
    return Finding(code, message + words.unsure(blame), rows, advice, blame.culprits, graph.time)


def _lost_store(history: History, graph: WaitGraph, waits: Sequence[Wait]) -> Finding | None:
    crashes = history.injections(FaultKind.STORE_CRASH, until=graph.time)
    users = [wait for wait in graph.failed.values() if not isinstance(wait.subject, Call)]
    if not crashes or not users or graph.frozen:
        return None
    needing = words.they([wait.rank for wait in users], "need[s] it")
    message = f"the store's server died, and {needing}"
    advice = "Groups that are connected go on without the store. New groups and store calls fail."
    return Finding("store-lost", message, words.rows(users), advice, (), graph.time)


def _lost_write(history: History, graph: WaitGraph, waits: Sequence[Wait]) -> Finding | None:
    for lost in history.injections(FaultKind.LOST_WRITE, until=graph.time):
        if any(_depends_on(wait, lost) for wait in waits):
            waiters = [wait for wait in graph.waits.values() if _depends_on(wait, lost)]
            (writer,) = lost.victims
            waiting = f"wait[s] {words.awaited(waiters[0])}"
            return Finding(
                "lost-write",
                f"rank {writer}'s write of {lost.keys[0]!r} never reached the store, and "
                + words.they([wait.rank for wait in waiters], waiting),
                fold([(writer, "made the write", lost.site)]) + words.rows(waiters),
                "A write to a store is not acknowledged. Read the key back, or write it again.",
                lost.victims,
                graph.time,
            )
    return None


def _depends_on(wait: Wait, lost: Injection) -> bool:
    """A barrier's counter and the key that it releases share a folder."""
    if not isinstance(wait.subject, KeyWait) or wait.subject.met_by is not None:
        return False
    folders = {key.rpartition("/")[0] for key in lost.keys} - {""}
    return any(key in lost.keys or key.rpartition("/")[0] in folders for key in wait.subject.keys)


def find_spoilt_data(history: History, was_noticed: bool) -> Iterator[Finding]:
    """A call out of order that led to an error or a mismatch is reported as that."""
    spoilt = [
        it
        for it in history.injections(*_SPOILS)
        if it.fault.kind in ON_DATA or (it.spoils and not was_noticed)
    ]
    for alike in partition(spoilt, lambda it: it.fault.kind):
        first, ranks = alike[0], sorted({rank for it in alike for rank in it.victims})
        what = _SPOILS[first.fault.kind]
        yield Finding(
            "corrupted-data",
            f"{words.ranks(ranks)} {what}, and the backend passed the values on with no error",
            fold((it.victims[0], what, it.site) for it in alike),
            "dryrank cannot see whether the program notices. If it checks and repairs its data, "
            "ignore this code and expect the right values.",
            tuple(ranks),
            first.time,
        )
