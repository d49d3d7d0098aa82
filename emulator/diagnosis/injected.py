"""What only a fault can cause: cut links, lost stores and writes, and data spoilt in silence."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from emulator.diagnosis import words
from emulator.diagnosis.findings import Blame, Finding, fold, minority, partition
from emulator.diagnosis.history import History
from emulator.faults.model import ON_DATA, ON_THE_NETWORK, FaultKind
from emulator.trace.records import Call, Connecting, Injection, KeyWait, Spoilt, Wait

if TYPE_CHECKING:
    from emulator.diagnosis.wait_graph import WaitGraph

_SPOILS = {
    FaultKind.BIT_FLIP: "had a bit flipped",
    FaultKind.NAN: "had a value turned into NaN",
    FaultKind.SKIP: "skipped a call",
    FaultKind.REPEAT: "repeated a call",
    FaultKind.SWAP: "swapped two calls",
    FaultKind.WRONG_SHAPE: "made a call with another shape",
    FaultKind.WRONG_DTYPE: "made a call with another dtype",
    FaultKind.LOST_WRITE: "lost a write to the store",
}
_DISORDERS = (FaultKind.SKIP, FaultKind.REPEAT, FaultKind.SWAP)
_TIMERS_RUN_OVER = 1.1  # real ones do


def explain_by_a_fault(history: History, graph: WaitGraph) -> Finding | None:
    waits = [graph.waits[rank] for rank in graph.involved if rank in graph.waits]
    return (
        _bad_link(history, graph, waits)
        or _lost_store(history, graph, waits)
        or _slow_store(history, graph)
        or _lost_write(history, graph, waits)
    )


def _bad_link(history: History, graph: WaitGraph, waits: Sequence[Wait]) -> Finding | None:
    holdups = {rank: history.holdup(wait.subject, graph.time) for rank, wait in graph.waits.items()}
    # Nothing says whom a wait on a store is for, so any rank that is cut off may be the one.
    is_open_ended = any(isinstance(wait.subject, Connecting | KeyWait) for wait in waits)
    causes = (holdups[rank] for rank in (holdups if is_open_ended else [w.rank for w in waits]))
    cause = next((it for it in causes if it and it.fault.kind in ON_THE_NETWORK), None)
    if cause is None:
        return None
    fault, (link, blame) = cause.fault, _link_and_blame(cause, history.trace.world)
    held = [wait for wait in graph.waits.values() if holdups[wait.rank] is cause]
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
    rows = words.rows([*held, *(wait for wait in waits if holdups[wait.rank] is not cause)])
    return Finding(code, message + words.unsure(blame), rows, advice, blame.culprits, graph.time)


def _link_and_blame(cause: Injection, world: int) -> tuple[str, Blame]:
    fault, side = cause.fault, cause.victims
    if fault.part is not None:
        return fault.part.name, Blame(side if len(side) < world else (), is_certain=True)
    peers = fault.peers or tuple(sorted(set(range(world)).difference(side)))
    ends = f"from {words.ranks(side)} to" if fault.one_way else f"between {words.ranks(side)} and"
    return f"the link {ends} {words.ranks(peers)}", minority([side, peers])


def _lost_store(history: History, graph: WaitGraph, waits: Sequence[Wait]) -> Finding | None:
    crashes = history.injections(FaultKind.STORE_CRASH, until=graph.time)
    users = [wait for wait in graph.failed.values() if not isinstance(wait.subject, Call)]
    if not crashes or not users or graph.frozen:
        return None
    needing = words.they([wait.rank for wait in users], "need[s] it")
    message = f"the store's server died, and {needing}"
    advice = "Groups that are connected go on without the store. New groups and store calls fail."
    return Finding("store-lost", message, words.rows(users), advice, (), graph.time)


def _slow_store(history: History, graph: WaitGraph) -> Finding | None:
    slowed = {
        rank: it
        for it in history.injections(FaultKind.STORE_SLOW, until=graph.time)
        for rank in it.victims
        if isinstance((wait := graph.failed.get(rank)) and wait.subject, KeyWait)
        and wait is not None
        and wait.since < it.until
        and graph.time - wait.since <= it.fault.by * _TIMERS_RUN_OVER
    }
    if not slowed:
        return None
    waits = [graph.failed[rank] for rank in slowed]
    by = words.duration(slowed[waits[0].rank].fault.by)
    waiting = words.they(slowed, f"wait[s] {words.awaited(waits[0])}")
    advice = "The answer would have come, but only after the timeout."
    message = f"the store takes {by} to answer while {waiting}"
    return Finding(
        "slow-store", message, words.rows(waits), advice, tuple(sorted(slowed)), graph.time
    )


def _lost_write(history: History, graph: WaitGraph, waits: Sequence[Wait]) -> Finding | None:
    writes = history.injections(FaultKind.LOST_WRITE, until=graph.time)
    lost = [it for it in writes if any(_depends_on(wait, it) for wait in waits)]
    if not lost:
        return None
    waiters = [wait for wait in graph.waits.values() if any(_depends_on(wait, it) for it in lost)]
    writers = tuple(sorted({rank for it in lost for rank in it.victims}))
    waiting = words.they([wait.rank for wait in waiters], f"wait[s] {words.awaited(waiters[0])}")
    return Finding(
        "lost-write",
        f"what {words.ranks(writers)} wrote to {lost[0].keys[0]!r} never arrived, and {waiting}",
        fold((it.victims[0], "made the write", it.site) for it in lost) + words.rows(waiters),
        "A write to a store is not acknowledged. Read the key back, or write it again.",
        writers,
        graph.time,
    )


def _depends_on(wait: Wait, lost: Injection) -> bool:
    """A barrier's counter and the key that it releases share a folder."""
    if not isinstance(wait.subject, KeyWait) or wait.subject.met_by is not None:
        return False
    folders = {key.rpartition("/")[0] for key in lost.keys} - {""}
    return any(key in lost.keys or key.rpartition("/")[0] in folders for key in wait.subject.keys)


def blame_the_disorder(history: History, finding: Finding) -> Finding:
    """Ranks that wait because another's call went missing are not the ones that diverged."""
    earlier = history.injections(*_DISORDERS, until=finding.time)
    ranks = tuple(sorted({rank for it in earlier for rank in it.victims}))
    if finding.code not in ("deadlock", "left-early") or not 0 < len(ranks) < history.trace.world:
        return finding
    if not set(ranks).isdisjoint(finding.culprits):
        return finding
    rows = fold((it.victims[0], _SPOILS[it.fault.kind], it.site) for it in earlier)
    return dataclasses.replace(finding, culprits=ranks, rows=rows + finding.rows)


def _was_exposed(history: History, injection: Injection, mismatches: Sequence[Finding]) -> bool:
    """A call that led to an error or a mismatch is reported as that."""
    if injection.fault.kind in ON_DATA:
        return False
    later = [it.wait.subject for it in history.trace.failures if it.impasse.time >= injection.time]
    if injection.fault.kind is FaultKind.LOST_WRITE:
        return any(isinstance(subject, KeyWait) for subject in later)
    ranks = [subject.group.members for subject in later if isinstance(subject, Call)]
    ranks += [row.ranks for finding in mismatches for row in finding.rows]
    return any(injection.rank in involved for involved in ranks)


def find_spoilt_data(history: History, mismatches: Sequence[Finding]) -> Iterator[Finding]:
    harmful = {(rank, spoilt.fault) for rank, _, spoilt in history.remarks(Spoilt)}
    firsts = {(it.rank, it.fault.index): it for it in reversed(history.injections(*_SPOILS))}
    spoilt = [
        injection
        for key, injection in reversed(firsts.items())
        if key in harmful and not _was_exposed(history, injection, mismatches)
    ]
    spoilt.sort(key=lambda injection: injection.time)
    for alike in partition(spoilt, lambda it: it.fault.kind):
        first, ranks = alike[0], sorted({rank for it in alike for rank in it.victims})
        what = _SPOILS[first.fault.kind]
        yield Finding(
            "corrupted-data",
            f"{words.ranks(ranks)} {what}, and wrong values went on with no error",
            fold((it.victims[0], what, it.site) for it in alike),
            "dryrank cannot see whether the program notices. If it checks and repairs its data, "
            "ignore this code and expect the right values.",
            tuple(ranks),
            first.time,
        )
