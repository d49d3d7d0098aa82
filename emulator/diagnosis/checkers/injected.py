"""What only a fault can cause: cut links, lost stores and writes, and data spoilt in silence."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Blame, Finding, fold, minority, partition
from emulator.diagnosis.history import History
from emulator.model.faults.fault import ON_DATA, ON_THE_NETWORK, FaultKind
from emulator.model.trace.records import (
    Call,
    DataCorrupted,
    Group,
    Injection,
    KeyWait,
    StoreConnect,
    Wait,
)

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
    waits = graph.involved_waits
    return (
        _bad_link(history, graph, waits)
        or _lost_store(history, graph, waits)
        or _slow_store(history, graph)
        or _lost_write(history, graph, waits)
    )


def _bad_link(history: History, graph: WaitGraph, waits: Sequence[Wait]) -> Finding | None:
    if not history.trace.holdups:
        return None
    holdups = {rank: history.holdup(wait.subject, graph.time) for rank, wait in graph.waits.items()}
    # Nothing says whom a wait on a store is for, so any rank that is cut off may be the one.
    is_open_ended = any(isinstance(wait.subject, StoreConnect | KeyWait) for wait in waits)
    causes = (holdups[rank] for rank in (holdups if is_open_ended else [w.rank for w in waits]))
    cause = next((it for it in causes if it and it.fault.kind in ON_THE_NETWORK), None)
    if cause is None:
        return None
    fault, (link, blame) = cause.fault, _link_and_blame(cause, history.trace.world)
    held = [wait for wait in graph.waits.values() if holdups[wait.rank] is cause]
    waiting = wording.they(wording.first_alike(held), f"wait[s] {wording.awaited(held[0])}")
    code, advice = "slow-link", "It would have got through, but only after the timeout."
    if fault.kind is FaultKind.DELAY:
        message = f"{link} adds {wording.duration(fault.by)} while {waiting}"
    elif fault.kind is FaultKind.FLAP or cause.until < math.inf:
        outage = min(fault.down or math.inf, fault.lasts)
        message = f"{link} is down for {wording.duration(int(outage))} while {waiting}"
    else:
        message = f"{link} is down while {waiting}"
        code, advice = "link-down", "Every rank is alive and has made its call."
    rows = wording.rows([*held, *(wait for wait in waits if holdups[wait.rank] is not cause)])
    return Finding(code, message + wording.unsure(blame), rows, advice, blame.culprits, graph.time)


def _link_and_blame(cause: Injection, world: int) -> tuple[str, Blame]:
    fault, side = cause.fault, cause.victims
    if fault.part is not None:
        return fault.part.name, Blame(side if len(side) < world else (), is_certain=True)
    peers = fault.peers or tuple(sorted(set(range(world)).difference(side)))
    ends = (
        f"from {wording.ranks(side)} to" if fault.one_way else f"between {wording.ranks(side)} and"
    )
    return f"the link {ends} {wording.ranks(peers)}", minority([side, peers])


def _lost_store(history: History, graph: WaitGraph, waits: Sequence[Wait]) -> Finding | None:
    crashes = history.injections(FaultKind.STORE_CRASH, until=graph.time)
    users = [wait for wait in graph.failed.values() if not isinstance(wait.subject, Call)]
    if not crashes or not users or graph.frozen:
        return None
    needing = wording.they([wait.rank for wait in users], "need[s] it")
    message = f"the store's server died, and {needing}"
    advice = "Groups that are connected go on without the store. New groups and store calls fail."
    return Finding("store-lost", message, wording.rows(users), advice, (), graph.time)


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
    by = wording.duration(slowed[waits[0].rank].fault.by)
    waiting = wording.they(slowed, f"wait[s] {wording.awaited(waits[0])}")
    advice = "The answer would have come, but only after the timeout."
    message = f"the store takes {by} to answer while {waiting}"
    return Finding(
        "slow-store", message, wording.rows(waits), advice, tuple(sorted(slowed)), graph.time
    )


def _lost_write(history: History, graph: WaitGraph, waits: Sequence[Wait]) -> Finding | None:
    writes = history.injections(FaultKind.LOST_WRITE, until=graph.time)
    needed = {need for wait in waits for need in _needs(wait)} if writes else set()
    lost = [it for it in writes if not needed.isdisjoint(_with_folders(it.keys))]
    if not lost:
        return None
    missing = {each for it in lost for each in _with_folders(it.keys)}
    waiters = [wait for wait in graph.waits.values() if not missing.isdisjoint(_needs(wait))]
    writers = tuple(sorted({rank for it in lost for rank in it.victims}))
    waiting = wording.they(
        [wait.rank for wait in waiters], f"wait[s] {wording.awaited(waiters[0])}"
    )
    return Finding(
        "lost-write",
        f"what {wording.ranks(writers)} wrote to {lost[0].keys[0]!r} never arrived, and {waiting}",
        fold((it.victims[0], "made the write", it.site) for it in lost) + wording.rows(waiters),
        "A write to a store is not acknowledged. Read the key back, or write it again.",
        writers,
        graph.time,
    )


def _needs(wait: Wait) -> list[tuple[bool, str]]:
    subject = wait.subject
    if isinstance(subject, KeyWait) and subject.met_by is None:
        return _with_folders(subject.keys)
    return []


def _with_folders(keys: Sequence[str]) -> list[tuple[bool, str]]:
    """A barrier's counter and the key that it releases share a folder."""
    folders = filter(None, (key.rpartition("/")[0] for key in keys))
    return [*((False, key) for key in keys), *((True, folder) for folder in folders)]


def blame_the_disorder(history: History, finding: Finding) -> Finding:
    """Ranks that wait because another's call went missing are not the ones that diverged."""
    if finding.code not in ("deadlock", "left-early"):
        return finding
    earlier = history.injections(*_DISORDERS, until=finding.time)
    ranks = tuple(sorted({rank for it in earlier for rank in it.victims}))
    if not 0 < len(ranks) < history.trace.world or not set(ranks).isdisjoint(finding.culprits):
        return finding
    rows = fold((it.victims[0], _SPOILS[it.fault.kind], it.site) for it in earlier)
    return dataclasses.replace(finding, culprits=ranks, rows=rows + finding.rows)


def _exposure(history: History, mismatches: Sequence[Finding]) -> Callable[[Injection], bool]:
    """A call that led to an error or a mismatch is reported as that."""
    key_failed, groups_failed = -math.inf, dict[Group, int]()  # when one last did
    for failure in sorted(history.trace.failures, key=lambda it: it.impasse.time):
        if isinstance(subject := failure.wait.subject, Call):
            groups_failed[subject.group] = failure.impasse.time
        elif isinstance(subject, KeyWait):
            key_failed = failure.impasse.time
    in_order = sorted(groups_failed.items(), key=lambda entry: entry[1])
    until: dict[int | None, float] = {r: time for group, time in in_order for r in group.members}
    until |= {rank: math.inf for it in mismatches for row in it.rows for rank in row.ranks}

    def was_exposed(injection: Injection) -> bool:
        is_write = injection.fault.kind is FaultKind.LOST_WRITE
        last = key_failed if is_write else until.get(injection.rank, -math.inf)
        return injection.fault.kind not in ON_DATA and injection.time <= last

    return was_exposed


def find_spoilt_data(history: History, mismatches: Sequence[Finding]) -> Iterator[Finding]:
    harmful = {(rank, spoilt.fault) for rank, _, spoilt in history.remarks(DataCorrupted)}
    if not harmful:
        return
    firsts = {(it.rank, it.fault.index): it for it in reversed(history.injections(*_SPOILS))}
    was_exposed = _exposure(history, mismatches)
    spoilt = [it for key, it in reversed(firsts.items()) if key in harmful and not was_exposed(it)]
    spoilt.sort(key=lambda injection: injection.time)
    for alike in partition(spoilt, lambda it: it.fault.kind):
        first, ranks = alike[0], sorted({rank for it in alike for rank in it.victims})
        what = _SPOILS[first.fault.kind]
        yield Finding(
            "corrupted-data",
            f"{wording.ranks(ranks)} {what}, and wrong values went on with no error",
            fold((it.victims[0], what, it.site) for it in alike),
            "dryrank cannot see whether the program notices. If it checks and repairs its data, "
            "ignore this code and expect the right values.",
            tuple(ranks),
            first.time,
        )
