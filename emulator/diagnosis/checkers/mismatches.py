"""Finds ranks that disagree about a collective or a message."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterator, Sequence

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.hazards import SHARED_GROUP_ADVICE
from emulator.diagnosis.disagreements import Awaited, Disagreement
from emulator.diagnosis.findings import (
    Blame,
    Finding,
    MismatchLocation,
    fold,
    merge,
    minority,
    partition,
)
from emulator.diagnosis.gradients import explain_by_the_model
from emulator.diagnosis.history import History
from emulator.model.operations import OpKind
from emulator.model.trace import matching
from emulator.model.trace.callers import DDP
from emulator.model.trace.calls import Call
from emulator.model.trace.matching import Round, Rounds

SPLITS_ADVICE = "Each output split must equal the peer's input split. Exchange the sizes first."
_KIND, _SIZE, _SHAPE = "operation", "size", "shape"
# For each aspect in which calls can differ: the code and the advice.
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
    matching.PARAMETERS: (
        "parameter-mismatch",
        "The sizes happen to agree, so FSDP mixes the shards of different parameters.",
    ),
    matching.SPLITS: ("split-mismatch", SPLITS_ADVICE),
}


def advice_on_ddp(call: Call) -> str | None:
    """Returns advice for a call that DDP made on only some ranks, or None for any other call."""
    if call.site.via != DDP:
        return None
    if call.signature.kind is OpKind.ALL_GATHER:
        return "Building DistributedDataParallel is a collective. Do it on every rank."
    uneven = "Ranks ran a different number of steps. Give them equal batches, or use Join."
    if call.signature.kind is OpKind.BROADCAST:
        return f"{uneven} To evaluate on some ranks only, call the wrapper's .module."
    return uneven


def find_mismatches(history: History, silenced: Collection[str]) -> Iterator[Disagreement]:
    for group in sorted(history.rounds, key=lambda group: group.id):
        yield from _in_collectives(history, history.rounds[group], silenced)
    yield from _in_messages(history, silenced)


def merge_across_groups(findings: Sequence[Finding]) -> Finding:
    """Merges into the first finding those of disjoint groups at the same sequence number.

    The rest are dropped: one that comes later, or in an overlapping group, may be a consequence.
    """
    first = findings[0]
    if first.location is None:
        return first
    twins, covered = [first], set(first.location.members)
    for other in findings[1:]:
        location = other.location
        if location and location.seq == first.location.seq and covered.isdisjoint(location.members):
            twins.append(other)
            covered.update(location.members)
    if len(twins) == 1:
        return first
    rows = {id(row): row for twin in twins for row in twin.rows}  # some rows are shared objects
    return dataclasses.replace(
        first,
        message=f"{first.message}; likewise on {wording.count(len(twins) - 1, 'more group')}",
        rows=merge(list(rows.values())),
        culprits=tuple(sorted({rank for twin in twins for rank in twin.culprits})),
    )


def _in_collectives(
    history: History, rounds: Rounds, silenced: Collection[str]
) -> Iterator[Disagreement]:
    """Stops at the first harmful mismatch: the ranks are then out of step, and the rest follows."""
    seen: set[Hashable] = {None}
    for calls in rounds.values():
        if matching.is_routine(calls):
            continue
        if (mismatch := matching.mismatch_key(calls)) not in seen:
            seen.add(mismatch)
            went_through = any(call.error is None for call in calls)
            for aspect in matching.differences(calls):
                if not (_FINDINGS[aspect][0] in silenced and went_through):
                    yield _in_round(history, aspect, sorted(calls, key=lambda call: call.rank))
                    if aspect != _SHAPE:
                        return
        # A failed wait loses the connection. A backend that just refuses an argument does not.
        has_error = any(call.error is not None for call in calls)
        if has_error and not history.failed_subjects.isdisjoint(calls):
            return


def _in_round(history: History, aspect: str, calls: Round) -> Disagreement:
    is_of_splits = aspect == matching.SPLITS
    finding = _splits_finding(calls) if is_of_splits else _aspect_finding(history, aspect, calls)
    group, seq = calls[0].group, calls[0].seq
    finding = dataclasses.replace(finding, location=MismatchLocation(group.members, seq))

    def explains(awaited: Awaited) -> bool:
        return aspect != _SHAPE and awaited.last_seq.get(group, 0) >= seq

    return Disagreement(finding, explains, all(call.error is not None for call in calls))


def _sides(aspect: str, calls: Round) -> list[Round]:
    if aspect == matching.PARAMETERS:
        return partition(calls, matching.shards_of)
    signatures = {id(call.signature): call.signature for call in calls}
    values = {key: matching.ASPECTS[aspect](signature) for key, signature in signatures.items()}
    return partition(calls, lambda call: values[id(call.signature)])


def _aspect_finding(history: History, aspect: str, calls: Round) -> Finding:
    sides = sorted(_sides(aspect, calls), key=len, reverse=True)
    usual, odd = sides[0][0], sides[1][0]
    group, callers = usual.group, {call.rank for call in calls}
    gone = history.finished(set(group.members) - callers)
    blame = minority([*([call.rank for call in side] for side in sides), gone])
    if aspect == _KIND:
        theirs, others = ([call.rank for call in side] for side in (sides[1], sides[0]))
        message = (
            f"{wording.with_subject(theirs, f'call[s] {wording.name(odd)}')} while "
            f"{wording.with_subject(others, f'call[s] {wording.name(usual)}')}, "
            f"as collective #{usual.seq} on {wording.group(group)}{wording.in_training(usual)}"
        )
    elif blame.is_certain:
        differs = f"differ[s] from the others in the {aspect} of {wording.place(usual)}"
        message = wording.with_subject(blame.culprits, differs)
    else:
        message = f"{wording.ranks(callers)} disagree on the {aspect} of {wording.place(usual)}"
    rows = history.misalignment_rows(group, usual.seq)
    rows += wording.calls(call for side in sides for call in side)
    rows += fold(map(history.last_seen, gone))
    code, advice = _FINDINGS[aspect]
    if _is_between_threads(history, odd, usual):
        advice = SHARED_GROUP_ADVICE
    elif explanation := explain_by_the_model(history, calls, gone):
        rows, advice = rows + explanation.rows, explanation.advice
    elif aspect == _KIND:
        advice = advice_on_ddp(odd) or advice_on_ddp(usual) or advice
    elif usual.signature.pickled and aspect == _SIZE:
        advice = "The list of objects must have the same length on every rank."
    blamed = set(blame.culprits)
    time = min((call.posted for call in calls if call.rank in blamed), default=odd.posted)
    return Finding(code, message + blame.doubt, rows, advice, blame.culprits, time)


def _is_between_threads(history: History, one: Call, other: Call) -> bool:
    """Whether the calls come from different threads, and one rank uses the group from both."""
    threads = {one.site.thread, other.site.thread}
    return len(threads) > 1 and any(
        threads <= {it.site.thread for it in history.calls[call.rank] if it.group is call.group}
        for call in (one, other)
    )


def _splits_finding(calls: Round) -> Finding:
    conflicts = list(matching.split_conflicts(calls))
    parties = {call.rank for sides in conflicts for side in sides for call in side}
    # If exactly one rank is in every conflict, it is the odd one out.
    odd = parties.intersection(
        *({side[0].rank for side in sides if len(side) == 1} for sides in conflicts)
    )
    blame = Blame(tuple(odd), True) if len(odd) == 1 else Blame(tuple(sorted(parties)), False)
    pairs = ((senders[0], receivers[0]) for senders, receivers in conflicts)
    sender, receiver = min(pairs, key=lambda pair: (pair[0].rank, pair[1].rank))
    message = (
        f"rank {sender.rank} sends {sender.signature.sends[receiver.position]} bytes to rank "
        f"{receiver.rank}, which expects {receiver.signature.receives[sender.position]}, "
        f"in {wording.place(sender)}{blame.doubt}"
    )

    def text(call: Call) -> str:
        sends, receives = map(wording.listed, (call.signature.sends, call.signature.receives))
        return f"send[s] {sends} bytes, expecting {receives}"

    involved = (call for call in calls if call.rank in parties)
    classes = partition(involved, lambda call: (id(call.signature), call.site))
    rows = merge([([call.rank for call in same], text(same[0]), same[0].site) for same in classes])
    (code, advice), time = _FINDINGS[matching.SPLITS], max(sender.posted, receiver.posted)
    return Finding(code, message, rows, advice, blame.culprits, time)


def _in_messages(history: History, silenced: Collection[str]) -> Iterator[Disagreement]:
    """Pairs that make the same mistake with the same consequence count as one disagreement."""
    mistakes: dict[tuple[str, bool, Hashable], list[tuple[Call, Call]]] = {}
    fatal = {failure.wait.subject for failure in history.fatal_failures.values()}
    for (send, recv), aspects in history.mismatched_messages:
        reported = (
            aspect
            for aspect in aspects
            if aspect in _FINDINGS and (recv.error or _FINDINGS[aspect][0] not in silenced)
        )
        if aspect := next(reported, ""):
            was_refused = send.error is not None and recv.error is not None
            was_survived = was_refused and fatal.isdisjoint((send, recv))
            context = send.group, send.site.frames, recv.site.frames, was_survived
            mistakes.setdefault((aspect, was_refused, context), []).append((send, recv))
    for (aspect, was_refused, _), pairs in mistakes.items():
        first = min(pairs, key=lambda pair: max(call.posted for call in pair))
        calls = [] if aspect == _SHAPE else [call for pair in pairs for call in pair]
        explains = functools.partial(Awaited.includes_any, subjects=calls)
        yield Disagreement(_message_finding(*first, aspect), explains, was_refused)


def _message_finding(send: Call, recv: Call, aspect: str) -> Finding:
    blame = minority([[send.rank], [recv.rank]])
    message = (
        f"rank {send.rank} and rank {recv.rank} disagree on the {aspect} of a message "
        f"on {wording.group(send.group)}{blame.doubt}"
    )
    advice = "The receiver's tensor must be like the sender's. Send its shape first."
    rows, time = wording.calls((send, recv)), max(send.posted, recv.posted)
    code, location = _FINDINGS[aspect][0], MismatchLocation(send.group.members, send.seq)
    return Finding(code, message, rows, advice, blame.culprits, time, location=location)
