"""Calls that belong together, and the ways in which they can be at odds.

The diagnosis and trimming both judge by these, so that trimming keeps what the diagnosis needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from emulator.model.operations import POINT_TO_POINT, Kind, Signature
from emulator.model.source import Frame
from emulator.model.trace.records import Call, Group

# The members' calls of one collective, in the order posted.
Round = list[Call]
Rounds = dict[int, Round]  # of one group, by their number

SPLITS = "splits"
TAG = "tag"
# What all sides of an operation must agree on.
ASPECTS: dict[str, Callable[[Signature], Hashable]] = {
    "operation": lambda it: (it.kind, it.pickled),
    "root": lambda it: it.root,
    "dtype": lambda it: it.dtype,
    "size": lambda it: None if it.kind is Kind.ALL_TO_ALL else it.numel,
    "reduce op": lambda it: it.reduce_op,
    "memory layout": lambda it: it.dim_order,
    "shape": lambda it: None if it.kind is Kind.ALL_TO_ALL else it.shapes,
}
_OF_A_MESSAGE = ("dtype", "size", "shape")


def sort_out(calls: Iterable[Call]) -> tuple[dict[Group, Rounds], list[Call]]:
    """The collectives by group, and the sends and receives."""
    rounds: defaultdict[Group, Rounds] = defaultdict(lambda: defaultdict(list))
    messages, signature, is_message = [], None, False
    for call in calls:
        if call.signature is not signature:
            signature = call.signature
            is_message = signature.kind in POINT_TO_POINT
        if is_message:
            messages.append(call)
        else:
            rounds[call.group][call.seq].append(call)
    return dict(rounds), messages


def meeting_of(call: Call) -> Hashable:
    """What calls share that would have to end together if no send were buffered."""
    kind = call.signature.kind
    if kind not in POINT_TO_POINT:
        return call.group, call.seq
    return call if call.partner is None or kind is Kind.SEND else call.partner


def is_plain(calls: Round) -> bool:
    """Whether all made the same call in the same way, and it has gone through for all."""
    first = calls[0]
    signature, site, marks, continues = first.signature, first.site, first.marks, first.continues
    for call in calls:
        if (
            (call.signature is not signature and call.signature != signature)
            or (call.site is not site and call.site != site)
            or (call.marks is not marks and call.marks != marks)
            or call.continues is not continues
            or call.ended is None
            or call.error is not None
        ):
            return False
    return not (signature.sends and any(quarrels(calls)))


def differences(calls: Round) -> tuple[str, ...]:
    signatures = {id(call.signature): call.signature for call in calls}.values()
    found = []
    if len(signatures) > 1:
        found = [name for name, of in ASPECTS.items() if len(set(map(of, signatures))) > 1]
    if all(it.kind is Kind.ALL_TO_ALL for it in signatures) and any(quarrels(calls)):
        found.append(SPLITS)
    return tuple(found)


def discord(calls: Round) -> Hashable:
    """None if they agree. A loop makes the same mistake again and again, and gets the same key."""
    if not (aspects := differences(calls)):
        return None
    went_through = any(call.error is None for call in calls)
    return aspects, frozenset(call.site.frames for call in calls), went_through


def message_differences(send: Call, recv: Call) -> tuple[str, ...]:
    ours, theirs = send.signature, recv.signature
    found: tuple[str, ...] = ()
    # One number cannot be laid out wrongly. torch's own pipelines send a scalar into shape [1].
    is_alike = ours.shapes == theirs.shapes or {ours.shapes, theirs.shapes} == {((),), ((1,),)}
    if not is_alike or ours.dtype != theirs.dtype:
        found = tuple(
            name for name in _OF_A_MESSAGE if ASPECTS[name](ours) != ASPECTS[name](theirs)
        )
    return (*found, TAG) if ours.tag != theirs.tag and send.group.backend == "nccl" else found


def message_discord(send: Call, recv: Call) -> Hashable:
    """As `discord`, between one pair of ranks."""
    aspects = message_differences(send, recv)
    return (aspects, send.group, send.rank, recv.rank, send.site, recv.site) if aspects else None


def quarrels(calls: Round) -> Iterator[tuple[Round, Round]]:
    """In an all-to-all: senders, and receivers that each expect another size from each of them."""
    alike: defaultdict[int, Round] = defaultdict(list)
    for call in calls:
        if call.signature.sends:
            alike[id(call.signature)].append(call)
    for senders in alike.values():
        sends = senders[0].signature.sends
        for receivers in alike.values():
            receives = receivers[0].signature.receives
            if len(senders) == len(receivers) == 1:
                if sends[receivers[0].position] != receives[senders[0].position]:
                    yield senders, receivers
                continue
            by_expected = _by_size(senders, receives)
            for sent, theirs in _by_size(receivers, sends).items():
                yield from ((ours, theirs) for size, ours in by_expected.items() if size != sent)


def _by_size(calls: Round, sizes: Sequence[int]) -> dict[int, Round]:
    found = defaultdict(list)
    for call in calls:
        found[sizes[call.position]].append(call)
    return found


class Slips:
    """Where a skipped or extra call paired a group's collectives from different lines.

    Ranks may well call one collective from different lines. It is a slip if one rank comes to
    the other's line later on.
    """

    def __init__(self) -> None:
        # By a rank and another's line: the first round that had the two apart, until it has come.
        self._apart: dict[tuple[int, tuple[Frame, ...]], Round | None] = {}
        self._shown: dict[int, tuple[int, Round]] = {}  # by seq, with the seq that showed it

    def note(self, calls: Round, are_alike: bool = False) -> bool:
        """Takes the rounds in order. False if this one could as well have been left out."""
        is_news = False
        for call in calls if self._apart else ():
            if earlier := self._apart.get(key := (call.rank, call.site.frames)):
                self._shown.setdefault(earlier[0].seq, (call.seq, earlier))
                self._apart[key], is_news = None, True
        if are_alike:
            return is_news
        # A root often has a line of its own, and the role may go round.
        others = [call for call in calls if call.position != call.signature.root]
        places = {call.site.frames for call in others}
        for call in others if len(places) > 1 else ():
            for place in places:
                if place != call.site.frames and (call.rank, place) not in self._apart:
                    self._apart[call.rank, place], is_news = calls, True
        return is_news

    def first_shown_by(self, seq: int) -> Round:
        slips = (calls for _, (shown, calls) in sorted(self._shown.items()) if shown <= seq)
        return next(slips, [])
