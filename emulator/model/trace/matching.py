"""Which calls belong together, and how they can disagree.

The diagnosis and trimming both use these rules, so that trimming keeps what the diagnosis needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from emulator.model.operations import OPERATIONS, POINT_TO_POINT, OpKind, Signature
from emulator.model.trace.calls import Call, Group

Round = list[Call]  # the members' calls of one collective, in the order in which they were posted
Rounds = dict[int, Round]  # one group's, by sequence number

_WITH_SPLITS = frozenset(row.kind for row in OPERATIONS.values() if row.has_splits)

SPLITS = "splits"
TAG = "tag"
PARAMETERS = "parameters"
# What all sides of an operation must agree on. Splits take the place of size and shape.
ASPECTS: dict[str, Callable[[Signature], Hashable]] = {
    "operation": lambda side: (side.kind, side.pickled),
    "root": lambda side: side.root,
    "dtype": lambda side: side.dtype,
    "size": lambda side: None if side.kind in _WITH_SPLITS else side.numel,
    "reduce op": lambda side: side.reduce_op,
    "memory layout": lambda side: side.dim_order,
    "shape": lambda side: None if side.kind in _WITH_SPLITS else side.shapes,
}
_MESSAGE_ASPECTS = ("dtype", "size", "shape")
_ONE_NUMBER = {((),), ((1,),)}


def split_calls(calls: Iterable[Call]) -> tuple[dict[Group, Rounds], list[Call]]:
    """Returns the collectives by group, and the sends and receives."""
    rounds: defaultdict[Group, Rounds] = defaultdict(lambda: defaultdict(list))
    messages, signature, is_message = [], None, False
    for call in calls:
        if call.signature is not signature:  # consecutive calls often share one
            signature = call.signature
            is_message = signature.kind in POINT_TO_POINT
        if is_message:
            messages.append(call)
        else:
            rounds[call.group][call.seq].append(call)
    return dict(rounds), messages


def operation_key(call: Call) -> Hashable:
    """Returns a key that all sides of one collective or message share. A message's is its send."""
    kind = call.signature.kind
    if kind not in POINT_TO_POINT:
        return call.group, call.seq
    return call if call.partner is None or kind is OpKind.SEND else call.partner


def is_routine(calls: Round) -> bool:
    """Whether all members made the same call from the same line, and it succeeded for all."""
    first = calls[0]
    signature, site, marks, continues = first.signature, first.site, first.marks, first.continues
    training = first.training
    for call in calls:
        if (
            (call.signature is not signature and call.signature != signature)
            or (call.site is not site and call.site != site)
            or (call.marks is not marks and call.marks != marks)
            or (call.training is not training and call.training != training)
            or call.continues is not continues
            or call.ended is None
            or call.error is not None
        ):
            return False
    return not (signature.sends and any(split_conflicts(calls)))


def differences(calls: Round) -> tuple[str, ...]:
    """Returns the aspects in which the calls of a collective disagree."""
    signatures = {id(call.signature): call.signature for call in calls}.values()
    found = []
    if len(signatures) > 1:
        found = [name for name, read in ASPECTS.items() if len(set(map(read, signatures))) > 1]
    if all(side.kind in _WITH_SPLITS for side in signatures) and any(split_conflicts(calls)):
        found.append(SPLITS)
    if _moves_other_shards(calls):
        found.append(PARAMETERS)
    return tuple(found)


def _moves_other_shards(calls: Round) -> bool:
    shards = set(map(shards_of, calls)) - {None}
    return len(shards) > 1


def shards_of(call: Call) -> Hashable:
    """Returns which parameters FSDP gathers or reduces in this call, or None for any other call."""
    if call.training is None or call.training.shards is None:
        return None
    return call.training.shards, call.training.missing


def mismatch_key(calls: Round) -> Hashable:
    """Returns None if the calls agree. A mistake that a loop repeats has the same key each time."""
    if not (aspects := differences(calls)):
        return None
    went_through = any(call.error is None for call in calls)
    return aspects, frozenset(call.site.frames for call in calls), went_through


def message_differences(send: Call, recv: Call) -> tuple[str, ...]:
    sent, expected = send.signature, recv.signature
    found: tuple[str, ...] = ()
    # A single number cannot be laid out wrongly, and torch's pipelines send a scalar into [1].
    shapes_fit = sent.shapes == expected.shapes or {sent.shapes, expected.shapes} == _ONE_NUMBER
    if not shapes_fit or sent.dtype != expected.dtype:
        found = tuple(
            name for name in _MESSAGE_ASPECTS if ASPECTS[name](sent) != ASPECTS[name](expected)
        )
    is_tag_ignored = sent.tag != expected.tag and not send.group.traits.matches_tags
    return (*found, TAG) if is_tag_ignored else found


def message_mismatch_key(send: Call, recv: Call) -> Hashable:
    """Like `mismatch_key`, for a message between one pair of ranks."""
    aspects = message_differences(send, recv)
    return (aspects, send.group, send.rank, recv.rank, send.site, recv.site) if aspects else None


def split_conflicts(calls: Round) -> Iterator[tuple[Round, Round]]:
    """Yields senders and receivers of an all-to-all that disagree on the size between them.

    Calls that share a signature are compared together, which avoids comparing all pairs of ranks.
    """
    by_signature: defaultdict[int, Round] = defaultdict(list)
    for call in calls:
        if call.signature.sends:
            by_signature[id(call.signature)].append(call)
    for senders in by_signature.values():
        sends = senders[0].signature.sends
        for receivers in by_signature.values():
            receives = receivers[0].signature.receives
            if len(senders) == len(receivers) == 1:
                if sends[receivers[0].position] != receives[senders[0].position]:
                    yield senders, receivers
                continue
            senders_by_expected = _by_size(senders, receives)
            for sent, targets in _by_size(receivers, sends).items():
                for expected, sources in senders_by_expected.items():
                    if expected != sent:
                        yield sources, targets


def _by_size(calls: Round, sizes: Sequence[int]) -> dict[int, Round]:
    found = defaultdict(list)
    for call in calls:
        found[sizes[call.position]].append(call)
    return found


def _line_of(call: Call) -> Hashable:
    """One line of the user's may stand for many calls, which a library or FSDP makes."""
    return call.site.lines, call.training and call.training.shards


class Misalignments:
    """Finds where a skipped or extra call paired a group's collectives from different lines.

    Ranks may well call one collective from different lines on purpose. The round counts as
    misaligned only if a rank later reaches the line that another rank was at.
    """

    def __init__(self) -> None:
        # By a rank and another rank's line: the first round in which the two were at different
        # lines. It becomes None once the rank has reached that line.
        self._suspects: dict[tuple[int, Hashable], Round | None] = {}
        # By sequence number: the number of the round that confirmed it, and the misaligned round.
        self._confirmed: dict[int, tuple[int, Round]] = {}

    def add(self, calls: Round, are_from_one_line: bool = False) -> bool:
        """Takes a group's rounds in order. Returns whether this one changed what is known."""
        has_changed = False
        if self._suspects:
            for call in calls:
                if earlier := self._suspects.get(key := (call.rank, _line_of(call))):
                    self._confirmed.setdefault(earlier[0].seq, (call.seq, earlier))
                    self._suspects[key], has_changed = None, True
        if are_from_one_line:
            return has_changed
        # A root often has a line of its own, and ranks may take turns at being the root.
        others = [call for call in calls if call.position != call.signature.root]
        lines = dict.fromkeys(map(_line_of, others))
        if len(lines) > 1:
            for call in others:
                for line in lines:
                    if line != _line_of(call) and (call.rank, line) not in self._suspects:
                        self._suspects[call.rank, line], has_changed = calls, True
        return has_changed

    def first_confirmed_by(self, seq: int) -> Round:
        """Returns the first misaligned round that was evident by round `seq`, or an empty list."""
        in_order = (self._confirmed[number] for number in sorted(self._confirmed))
        return next((calls for confirmed_at, calls in in_order if confirmed_at <= seq), [])
