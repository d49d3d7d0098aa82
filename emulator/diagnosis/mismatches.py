"""Ranks that disagree about an operation."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import NamedTuple

from emulator.diagnosis import words
from emulator.diagnosis.findings import Blame, Finding, fold, minority, partition
from emulator.diagnosis.history import History
from emulator.trace.operations import Kind, Signature
from emulator.trace.records import Call, Group, Subject


class Disagreement(NamedTuple):
    finding: Finding
    explains: Callable[[Subject], bool]
    was_refused: bool  # every call ended in an error, so no wrong values got through


class _Aspect(NamedTuple):
    code: str
    noun: str
    of: Callable[[Signature], Hashable]
    advice: str


def _unless_split(value: Hashable, signature: Signature) -> Hashable:
    return None if signature.kind is Kind.ALL_TO_ALL else value


_KIND = _Aspect(
    "kind-mismatch",
    "operation",
    lambda s: (s.kind, s.pickled),
    "Every member must make the same collectives in the same order. Look for a branch or a loop "
    "that depends on the rank or on its data.",
)
_DTYPE = _Aspect(
    "dtype-mismatch",
    "dtype",
    lambda s: s.dtype,
    "A backend moves bytes and never converts. Give the tensor an explicit dtype.",
)
_SIZE = _Aspect(
    "size-mismatch",
    "size",
    lambda s: _unless_split(s.numel, s),
    "Pad the tensors to one size, or check that all ranks go through them in the same order.",
)
_SHAPE = _Aspect(
    "shape-differs",
    "shape",
    lambda s: _unless_split(s.shapes, s),
    "The sizes agree, so this works element by element in memory order. Check that it is meant.",
)
_ASPECTS = (
    _KIND,
    _Aspect("root-mismatch", "root", lambda s: s.root, "`src` and `dst` must be the same on all."),
    _DTYPE,
    _SIZE,
    _Aspect(
        "reduce-op-mismatch",
        "reduce op",
        lambda s: s.reduce_op,
        "A backend lets this through, and reduces each part with whichever op touches it.",
    ),
    _Aspect(
        "layout-mismatch",
        "memory layout",
        lambda s: s.dim_order,
        "Elements are paired by their place in memory. Call .contiguous() first.",
    ),
    _SHAPE,
)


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
    for group, rounds in history.rounds.items():
        yield from _in_collectives(history, group, rounds, silenced)
    for call in history.trace.calls:
        if call.signature.kind is Kind.SEND and call.partner is not None:
            yield from itertools.islice(_in_message(call, call.partner, silenced), 1)


def _in_collectives(
    history: History, group: Group, rounds: list[dict[int, Call]], silenced: Collection[str]
) -> Iterator[Disagreement]:
    """Only the first that matters: after it, ranks are out of step and all else follows."""
    for by_rank in rounds:
        calls = [call for _, call in sorted(by_rank.items())]
        if len({call.signature for call in calls}) > 1:
            for found in _differences(history, calls):
                went_through = any(call.error is None for call in calls)
                if not (found.finding.code in silenced and went_through):
                    yield found
                    if found.finding.code != _SHAPE.code:
                        return
        if any(call.error is not None for call in calls) and _is_broken(history, calls):
            return


def _is_broken(history: History, calls: list[Call]) -> bool:
    """Whether a connection was lost here, unlike when all ranks have a bad argument refused."""
    return any(f.wait.subject is call for call in calls for f in history.failures[call.rank])


def _differences(history: History, calls: list[Call]) -> Iterator[Disagreement]:
    for aspect in _ASPECTS:
        camps = partition(calls, lambda call, of=aspect.of: of(call.signature))  # type: ignore[misc]
        if len(camps) > 1:
            yield _between_camps(history, aspect, camps)
    if all(call.signature.kind is Kind.ALL_TO_ALL for call in calls):
        yield from _in_splits(calls)


def _between_camps(history: History, aspect: _Aspect, camps: list[list[Call]]) -> Disagreement:
    camps.sort(key=len, reverse=True)
    calls = [call for camp in camps for call in camp]
    usual, odd = camps[0][0], camps[1][0]
    group, came = usual.group, {call.rank for call in calls}
    gone = history.finished(set(group.members) - came)
    blame = minority([*([call.rank for call in camp] for camp in camps), gone])
    if aspect is _KIND:
        theirs, others = ([call.rank for call in camp] for camp in (camps[1], camps[0]))
        message = (
            f"{words.they(theirs, f'call[s] {words.name(odd)}')} while "
            f"{words.they(others, f'call[s] {words.name(usual)}')}, "
            f"as collective #{usual.seq} on {words.group(group)}"
        )
    elif blame.is_certain:
        differs = f"differ[s] from the others in the {aspect.noun} of {words.place(usual)}"
        message = words.they(blame.culprits, differs)
    else:
        message = f"{words.ranks(came)} disagree on the {aspect.noun} of {words.place(usual)}"

    def text(call: Call) -> str:
        order = call.signature.dim_order
        layout = f", with dimensions in memory as {list(order)}" if order else ""
        return f"call[s] {words.operation(call)}{layout}"

    rows = fold([*((c.rank, text(c), c.site) for c in calls), *map(history.last_seen, gone)])
    advice = aspect.advice
    if aspect is _KIND:
        advice = advice_on_ddp(odd) or advice_on_ddp(usual) or advice
    elif usual.signature.pickled and aspect is _SIZE:
        advice = "The list of objects must have the same length on every rank."
    finding = Finding(
        aspect.code,
        message + words.unsure(blame),
        history.earlier_slip(group, usual.seq) + rows,
        advice,
        blame.culprits,
        min((call.posted for call in calls if call.rank in blame.culprits), default=odd.posted),
    )
    return _about(calls, finding)


def _about(calls: list[Call], finding: Finding) -> Disagreement:
    first = calls[0]

    def explains(subject: Subject) -> bool:
        if finding.code == _SHAPE.code or not isinstance(subject, Call):
            return False
        if first.partner is not None or subject.signature.kind in (Kind.SEND, Kind.RECV):
            return subject in calls
        return subject.group is first.group and subject.seq >= first.seq

    return Disagreement(finding, explains, all(call.error is not None for call in calls))


def _in_splits(calls: list[Call]) -> Iterator[Disagreement]:
    sized = [call for call in calls if call.signature.sends]
    pairs = [
        (sender, receiver)
        for sender, receiver in itertools.product(sized, sized)
        if sender.signature.sends[receiver.position] != receiver.signature.receives[sender.position]
    ]
    if not pairs:
        return
    # A rank that is party to every quarrel, with more than one other, is the odd one out.
    quarrels = {frozenset((sender.rank, receiver.rank)) for sender, receiver in pairs}
    parties = Counter(rank for quarrel in quarrels for rank in quarrel)
    odd = tuple(rank for rank, times in parties.items() if times == len(quarrels))
    blame = Blame(odd, True) if len(odd) == 1 else Blame(tuple(sorted(parties)), False)
    sender, receiver = pairs[0]
    message = (
        f"rank {sender.rank} sends {sender.signature.sends[receiver.position]} bytes to rank "
        f"{receiver.rank}, which expects {receiver.signature.receives[sender.position]}, "
        f"in {words.place(sender)}{words.unsure(blame)}"
    )
    rows = fold(
        (
            c.rank,
            f"send[s] {list(c.signature.sends)} bytes, expecting {list(c.signature.receives)}",
            c.site,
        )
        for c in sized
        if c.rank in parties
    )
    advice = "Each output split must equal the peer's input split. Exchange the sizes first."
    time = max(sender.posted, receiver.posted)
    yield _about(calls, Finding("split-mismatch", message, rows, advice, blame.culprits, time))


def _in_message(send: Call, recv: Call, silenced: Collection[str]) -> Iterator[Disagreement]:
    for aspect in (_DTYPE, _SIZE, _SHAPE):
        differs = aspect.of(send.signature) != aspect.of(recv.signature)
        if differs and (aspect.code not in silenced or recv.error):
            blame = minority([[send.rank], [recv.rank]])
            message = (
                f"rank {send.rank} and rank {recv.rank} disagree on the {aspect.noun} of a message "
                f"on {words.group(send.group)}{words.unsure(blame)}"
            )
            rows = fold((c.rank, f"call[s] {words.operation(c)}", c.site) for c in (send, recv))
            advice = "The receiver's tensor must be like the sender's. Send its shape first."
            time = max(send.posted, recv.posted)
            finding = Finding(aspect.code, message, rows, advice, blame.culprits, time)
            yield _about([send, recv], finding)
