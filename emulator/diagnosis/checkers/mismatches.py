"""Ranks that disagree about an operation."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from emulator.diagnosis import wording
from emulator.diagnosis.findings import (
    Blame,
    Finding,
    MismatchLocation,
    fold,
    merge,
    minority,
    partition,
)
from emulator.diagnosis.history import History
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.trace import matching
from emulator.model.trace.matching import Round, Rounds
from emulator.model.trace.records import Call, Group, GroupJoin, Subject


class Awaited:
    """What some ranks are waiting for, ready for many disagreements to look up."""

    def __init__(self, subjects: Iterable[Subject]) -> None:
        self.subjects = set(subjects)
        self.furthest: dict[Group, int] = {}  # the highest number of a collective; 0 for messages
        for call in (it for it in self.subjects if isinstance(it, Call)):
            seq = 0 if call.signature.kind in POINT_TO_POINT else call.seq
            if seq >= self.furthest.get(call.group, 0):
                self.furthest[call.group] = seq
        joinings = (it.posted for it in self.subjects if isinstance(it, GroupJoin))
        self.last_joining = max(joinings, default=-math.inf)

    def includes_any(self, subjects: Iterable[Subject]) -> bool:
        return not self.subjects.isdisjoint(subjects)


class Disagreement(NamedTuple):
    finding: Finding
    explains: Callable[[Awaited], bool]  # whether it is why one of those is awaited in vain
    was_refused: bool  # every call ended in an error, so no wrong values got through


_KIND, _SIZE, _SHAPE = "operation", "size", "shape"
# For each aspect, its code and the advice.
_FINDINGS = {
    _KIND: (
        "kind-mismatch",
        "Every member must make the same collectives in the same order. Look for a branch or a "
        "loop that depends on the rank or on its data.",
    ),
    "root": ("root-mismatch", "`src` and `dst` must be the same on all."),
    "dtype": (
        "dtype-mismatch",
        "A backend moves bytes and never converts. Give the tensor an explicit dtype.",
    ),
    _SIZE: (
        "size-mismatch",
        "Pad the tensors to one size, or check that all ranks go through them in the same order.",
    ),
    "reduce op": (
        "reduce-op-mismatch",
        "A backend lets this through, and reduces each part with whichever op touches it.",
    ),
    "memory layout": (
        "layout-mismatch",
        "Elements are paired by their place in memory. Call .contiguous() first.",
    ),
    _SHAPE: (
        "shape-differs",
        "The sizes agree, so this works element by element in memory order. "
        "Check that it is meant.",
    ),
    matching.SPLITS: (
        "split-mismatch",
        "Each output split must equal the peer's input split. Exchange the sizes first.",
    ),
}


def advice_on_ddp(call: Call) -> str | None:
    """For a call that DDP made on some ranks only."""
    if call.site.via != "DistributedDataParallel":
        return None
    if call.signature.kind is Kind.ALL_GATHER:
        return "Building DistributedDataParallel is a collective. Do it on every rank."
    uneven = "Ranks ran a different number of steps. Give them equal batches, or use Join."
    if call.signature.kind is Kind.BROADCAST:
        return f"{uneven} To evaluate on some ranks only, call the wrapper's .module."
    return uneven


def find_mismatches(history: History, silenced: Collection[str]) -> Iterator[Disagreement]:
    for group in sorted(history.rounds, key=lambda group: group.id):
        yield from _in_collectives(history, history.rounds[group], silenced)
    yield from _in_messages(history, silenced)


def across_groups(alike: Sequence[Finding]) -> Finding:
    """The first, joined by those that groups of other ranks meet at the same step.

    One that comes later, or in a group that overlaps, may only follow from it.
    """
    first = alike[0]
    if first.scene is None:
        return first
    twins, covered = [first], set(first.scene.members)
    for other in alike[1:]:
        scene = other.scene
        if scene and scene.seq == first.scene.seq and covered.isdisjoint(scene.members):
            twins.append(other)
            covered.update(scene.members)
    if len(twins) == 1:
        return first
    rows = {id(row): row for it in twins for row in it.rows}  # all share the ranks' last words
    return dataclasses.replace(
        first,
        message=f"{first.message}; likewise on {wording.count(len(twins) - 1, 'more group')}",
        rows=merge(list(rows.values())),
        culprits=tuple(sorted({rank for it in twins for rank in it.culprits})),
    )


def _in_collectives(
    history: History, rounds: Rounds, silenced: Collection[str]
) -> Iterator[Disagreement]:
    """Only the first that matters: after it, ranks are out of step and all else follows."""
    seen: set[Hashable] = {None}
    for calls in rounds.values():
        if matching.is_plain(calls):
            continue
        if (discord := matching.discord(calls)) not in seen:
            seen.add(discord)
            went_through = any(call.error is None for call in calls)
            for aspect in matching.differences(calls):
                if not (_FINDINGS[aspect][0] in silenced and went_through):
                    yield _in_round(history, aspect, sorted(calls, key=lambda call: call.rank))
                    if aspect != _SHAPE:
                        return
        if any(call.error is not None for call in calls) and _is_broken(history, calls):
            return


def _is_broken(history: History, calls: Round) -> bool:
    """Whether a connection was lost here, unlike when all ranks have a bad argument refused."""
    return not history.failed_subjects.isdisjoint(calls)


def _in_round(history: History, aspect: str, calls: Round) -> Disagreement:
    finding = _in_splits(calls) if aspect == matching.SPLITS else _between(history, aspect, calls)
    group, seq = calls[0].group, calls[0].seq
    finding = dataclasses.replace(finding, scene=MismatchLocation(group.members, seq))

    def explains(awaited: Awaited) -> bool:
        return aspect != _SHAPE and awaited.furthest.get(group, 0) >= seq

    return Disagreement(finding, explains, all(call.error is not None for call in calls))


def _between(history: History, aspect: str, calls: Round) -> Finding:
    signatures = {id(call.signature): call.signature for call in calls}
    values = {key: matching.ASPECTS[aspect](signature) for key, signature in signatures.items()}
    camps = sorted(partition(calls, lambda it: values[id(it.signature)]), key=len, reverse=True)
    usual, odd = camps[0][0], camps[1][0]
    group, came = usual.group, {call.rank for call in calls}
    gone = history.finished(set(group.members) - came)
    blame = minority([*([call.rank for call in camp] for camp in camps), gone])
    if aspect == _KIND:
        theirs, others = ([call.rank for call in camp] for camp in (camps[1], camps[0]))
        message = (
            f"{wording.they(theirs, f'call[s] {wording.name(odd)}')} while "
            f"{wording.they(others, f'call[s] {wording.name(usual)}')}, "
            f"as collective #{usual.seq} on {wording.group(group)}"
        )
    elif blame.is_certain:
        differs = f"differ[s] from the others in the {aspect} of {wording.place(usual)}"
        message = wording.they(blame.culprits, differs)
    else:
        message = f"{wording.ranks(came)} disagree on the {aspect} of {wording.place(usual)}"
    rows = wording.calls(call for camp in camps for call in camp) + fold(
        map(history.last_seen, gone)
    )
    code, advice = _FINDINGS[aspect]
    if aspect == _KIND:
        advice = advice_on_ddp(odd) or advice_on_ddp(usual) or advice
    elif usual.signature.pickled and aspect == _SIZE:
        advice = "The list of objects must have the same length on every rank."
    blamed = set(blame.culprits)
    return Finding(
        code,
        message + wording.unsure(blame),
        history.earlier_slip(group, usual.seq) + rows,
        advice,
        blame.culprits,
        min((call.posted for call in calls if call.rank in blamed), default=odd.posted),
    )


def _in_splits(calls: Round) -> Finding:
    quarrels = list(matching.quarrels(calls))
    parties = {call.rank for sides in quarrels for side in sides for call in side}
    # A rank that is party to every quarrel, with more than one other, is the odd one out.
    odd = parties.intersection(
        *({it[0].rank for it in sides if len(it) == 1} for sides in quarrels)
    )
    blame = Blame(tuple(odd), True) if len(odd) == 1 else Blame(tuple(sorted(parties)), False)
    pairs = ((senders[0], receivers[0]) for senders, receivers in quarrels)
    sender, receiver = min(pairs, key=lambda pair: (pair[0].rank, pair[1].rank))
    message = (
        f"rank {sender.rank} sends {sender.signature.sends[receiver.position]} bytes to rank "
        f"{receiver.rank}, which expects {receiver.signature.receives[sender.position]}, "
        f"in {wording.place(sender)}{wording.unsure(blame)}"
    )

    def text(call: Call) -> str:
        sends, receives = map(wording.listed, (call.signature.sends, call.signature.receives))
        return f"send[s] {sends} bytes, expecting {receives}"

    alike = partition((c for c in calls if c.rank in parties), lambda c: (id(c.signature), c.site))
    rows = merge([([call.rank for call in it], text(it[0]), it[0].site) for it in alike])
    (code, advice), time = _FINDINGS[matching.SPLITS], max(sender.posted, receiver.posted)
    return Finding(code, message, rows, advice, blame.culprits, time)


def _in_messages(history: History, silenced: Collection[str]) -> Iterator[Disagreement]:
    """Pairs that make the same mistake, with the same consequence, are one disagreement."""
    alike: dict[tuple[str, bool, Hashable], list[tuple[Call, Call]]] = {}
    undone = {failure.wait.subject for failure in history.undoings.values()}
    for (send, recv), aspects in history.odd_messages:
        heard = (it for it in aspects if it in _FINDINGS)
        if aspect := next(
            (it for it in heard if recv.error or _FINDINGS[it][0] not in silenced), ""
        ):
            was_refused = send.error is not None and recv.error is not None
            rest = (
                send.group,
                send.site.frames,
                recv.site.frames,
                was_refused and undone.isdisjoint((send, recv)),
            )
            alike.setdefault((aspect, was_refused, rest), []).append((send, recv))
    for (aspect, was_refused, _), pairs in alike.items():
        first = min(pairs, key=lambda pair: max(call.posted for call in pair))
        calls = [] if aspect == _SHAPE else [call for pair in pairs for call in pair]
        explains = functools.partial(Awaited.includes_any, subjects=calls)
        yield Disagreement(_in_message(*first, aspect), explains, was_refused)


def _in_message(send: Call, recv: Call, aspect: str) -> Finding:
    blame = minority([[send.rank], [recv.rank]])
    message = (
        f"rank {send.rank} and rank {recv.rank} disagree on the {aspect} of a message "
        f"on {wording.group(send.group)}{wording.unsure(blame)}"
    )
    advice = "The receiver's tensor must be like the sender's. Send its shape first."
    rows, time = wording.calls((send, recv)), max(send.posted, recv.posted)
    scene = MismatchLocation(send.group.members, send.seq)
    return Finding(_FINDINGS[aspect][0], message, rows, advice, blame.culprits, time, scene=scene)
