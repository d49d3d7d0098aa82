"""Finds what only a fault can cause: cut links, lost stores and writes, and corrupted data."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Blame, Finding, Row, fold, minority, partition
from emulator.diagnosis.history import History
from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.faults.fault import (
    FAULTS,
    ON_DATA,
    ON_THE_NETWORK,
    FaultEffect,
    FaultKind,
    kinds_with,
)
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.injections import Injection
from emulator.model.trace.rank_events import DataCorrupted
from emulator.model.trace.rendezvous import KeyWait, StoreConnect
from emulator.model.trace.waits import RankWait

_CAN_CORRUPT = [kind for kind, spec in FAULTS.items() if spec.damage]
_TIMER_SLACK = 1.1  # a real timer fires a little late


def explain_by_a_fault(graph: WaitGraph) -> Finding | None:
    return _bad_link(graph) or _lost_store(graph) or _slow_store(graph) or _lost_write(graph)


def _bad_link(graph: WaitGraph) -> Finding | None:
    history, waits = graph.history, graph.involved_waits
    if not history.trace.blocked_by:
        return None
    blockers = {
        rank: history.blocking_fault(wait.subject, graph.time) for rank, wait in graph.waits.items()
    }
    # A wait on a store names no peer, so any rank that is cut off may be the one that it needs.
    is_open_ended = any(isinstance(wait.subject, StoreConnect | KeyWait) for wait in waits)
    causes = blockers.values() if is_open_ended else (blockers[wait.rank] for wait in waits)
    on_network = (firing for firing in causes if firing and firing.fault.kind in ON_THE_NETWORK)
    if (cause := next(on_network, None)) is None:
        return None
    fault, (link, blame) = cause.fault, _link_and_blame(cause, history.trace.world)
    blocked = [wait for wait in graph.waits.values() if blockers[wait.rank] is cause]
    waiting = wording.waiting(wording.first_alike(blocked), blocked[0])
    code, advice = "slow-link", "It would have got through, but only after the timeout."
    if fault.kind is FaultKind.DELAY:
        message = f"{link} adds {wording.duration(fault.by)} while {waiting}"
    elif fault.kind is FaultKind.FLAP or cause.until < math.inf:
        outage = min(fault.down or math.inf, fault.lasts)
        message = f"{link} is down for {wording.duration(int(outage))} while {waiting}"
    else:
        message = f"{link} is down while {waiting}"
        code, advice = "link-down", "Every rank is alive and has made its call."
    rows = wording.rows([*blocked, *(wait for wait in waits if blockers[wait.rank] is not cause)])
    return Finding(code, message + blame.doubt, rows, advice, blame.culprits, graph.time)


def _link_and_blame(cause: Injection, world: int) -> tuple[str, Blame]:
    fault, side = cause.fault, cause.victims
    if fault.part is not None:
        return fault.part.name, Blame(side if len(side) < world else (), is_certain=True)
    peers = fault.peers or tuple(sorted(set(range(world)).difference(side)))
    link = "the link from {} to {}" if fault.one_way else "the link between {} and {}"
    return link.format(wording.ranks(side), wording.ranks(peers)), minority([side, peers])


def _lost_store(graph: WaitGraph) -> Finding | None:
    crashes = graph.history.injections(FaultKind.STORE_CRASH, until=graph.time)
    users = [wait for wait in graph.failed.values() if not isinstance(wait.subject, Call)]
    if not crashes or not users or graph.frozen:
        return None
    needing = wording.with_subject([wait.rank for wait in users], "need[s] it")
    message = f"the store's server died, and {needing}"
    advice = "Groups that are connected go on without the store. New groups and store calls fail."
    return Finding("store-lost", message, wording.rows(users), advice, (), graph.time)


def _slow_store(graph: WaitGraph) -> Finding | None:
    slowed = {
        rank: firing
        for firing in graph.history.injections(FaultKind.STORE_SLOW, until=graph.time)
        for rank in firing.victims
        if (wait := graph.failed.get(rank))
        and isinstance(wait.subject, KeyWait)
        and wait.since < firing.until
        and graph.time - wait.since <= firing.fault.by * _TIMER_SLACK
    }
    if not slowed:
        return None
    waits = [graph.failed[rank] for rank in slowed]
    by = wording.duration(slowed[waits[0].rank].fault.by)
    message = f"the store takes {by} to answer while {wording.waiting(slowed, waits[0])}"
    advice = "The answer would have come, but only after the timeout."
    culprits = tuple(sorted(slowed))
    return Finding("slow-store", message, wording.rows(waits), advice, culprits, graph.time)


def _lost_write(graph: WaitGraph) -> Finding | None:
    writes = graph.history.injections(FaultKind.LOST_WRITE, until=graph.time)
    waits = graph.involved_waits if writes else ()
    needed = {need for wait in waits for need in _awaited_keys(wait)}
    lost = [firing for firing in writes if not needed.isdisjoint(_with_prefixes(firing.keys))]
    if not lost:
        return None
    missing = {key for firing in lost for key in _with_prefixes(firing.keys)}
    waiters = [wait for wait in graph.waits.values() if not missing.isdisjoint(_awaited_keys(wait))]
    writers = tuple(sorted({rank for firing in lost for rank in firing.victims}))
    waiting = wording.waiting([wait.rank for wait in waiters], waiters[0])
    write = f"what {wording.ranks(writers)} wrote to {lost[0].keys[0]!r}"
    rows = fold((firing.victims[0], "made the write", firing.site) for firing in lost)
    rows += wording.rows(waiters)
    advice = "A write to a store is not acknowledged. Read the key back, or write it again."
    message = f"{write} never arrived, and {waiting}"
    return Finding("lost-write", message, rows, advice, writers, graph.time)


def _awaited_keys(wait: RankWait) -> list[tuple[bool, str]]:
    subject = wait.subject
    if isinstance(subject, KeyWait) and subject.set_by is None:
        return _with_prefixes(subject.keys)
    return []


def _with_prefixes(keys: Sequence[str]) -> list[tuple[bool, str]]:
    """Returns the keys and their prefixes, each with whether it is a prefix.

    A barrier's counter and the key that releases the barrier are related only by their prefix.
    """
    prefixes = filter(None, (key.rpartition("/")[0] for key in keys))
    return [*((False, key) for key in keys), *((True, prefix) for prefix in prefixes)]


def blame_reordered_calls(history: History, finding: Finding) -> Finding:
    """Moves the blame from the waiting ranks to one whose call a fault skipped or moved."""
    if finding.code not in ("deadlock", "left-early"):
        return finding
    earlier = history.injections(*kinds_with(FaultEffect.REORDERS), until=finding.time)
    ranks = tuple(sorted({rank for firing in earlier for rank in firing.victims}))
    if not 0 < len(ranks) < history.trace.world or not set(ranks).isdisjoint(finding.culprits):
        return finding
    return dataclasses.replace(finding, culprits=ranks, rows=_damage_rows(earlier) + finding.rows)


def _damage_rows(firings: list[Injection]) -> tuple[Row, ...]:
    return fold((f.victims[0], FAULTS[f.fault.kind].damage, f.site) for f in firings)


def _exposure(history: History, mismatches: Sequence[Finding]) -> Callable[[Injection], bool]:
    """Returns a test for whether a fault led to an error or a mismatch, which then reports it."""
    key_failed, groups_failed = -math.inf, dict[Group, int]()  # the latest failure of each
    for failure in sorted(history.trace.failures, key=lambda failure: failure.snapshot.time):
        if isinstance(subject := failure.wait.subject, Call):
            groups_failed[subject.group] = failure.snapshot.time
        elif isinstance(subject, KeyWait):
            key_failed = failure.snapshot.time
    exposed_until: dict[int | None, float] = {}
    for group, time in sorted(groups_failed.items(), key=lambda entry: entry[1]):
        exposed_until |= dict.fromkeys(group.members, time)
    for row in (row for found in mismatches for row in found.rows):
        exposed_until |= dict.fromkeys(row.ranks, math.inf)

    def was_exposed(injection: Injection) -> bool:
        is_write = injection.fault.kind is FaultKind.LOST_WRITE
        last = key_failed if is_write else exposed_until.get(injection.rank, -math.inf)
        return injection.fault.kind not in ON_DATA and injection.time <= last

    return was_exposed


def find_corrupted_data(history: History, mismatches: Sequence[Finding]) -> Iterator[Finding]:
    harmful = {(rank, event.fault) for rank, _, event in history.events(DataCorrupted)}
    if not harmful:
        return
    firsts = {
        (firing.rank, firing.fault.index): firing
        for firing in reversed(history.injections(*_CAN_CORRUPT))
    }
    was_exposed = _exposure(history, mismatches)
    harmed = (firing for key, firing in reversed(firsts.items()) if key in harmful)
    corrupting = sorted((f for f in harmed if not was_exposed(f)), key=lambda firing: firing.time)
    for of_kind in partition(corrupting, lambda firing: firing.fault.kind):
        first, ranks = of_kind[0], sorted({rank for firing in of_kind for rank in firing.victims})
        what = FAULTS[first.fault.kind].damage
        yield Finding(
            "corrupted-data",
            f"{wording.ranks(ranks)} {what}, and wrong values went on with no error",
            _damage_rows(of_kind),
            "dryrank cannot see whether the program notices. If it checks and repairs its data, "
            "ignore this code and expect the right values.",
            tuple(ranks),
            first.time,
        )
