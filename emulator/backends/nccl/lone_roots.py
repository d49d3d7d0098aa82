"""The root of a small broadcast needs no receiver: its data fits the buffer that a send uses.

How far a real root gets ahead of receivers that are only late is not known, so it waits for those.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from emulator.backends.in_flight import AnyOperation, LiveGroup, MatchedCollective, Member
from emulator.backends.nccl.rules import SEND_SLOTS
from emulator.model.operations import OpKind


class LoneRoots:
    """Ends the broadcasts of a root once all the other members have left its group."""

    def __init__(
        self,
        buffer_size: Callable[[AnyOperation], int],
        transfer: Callable[[list[AnyOperation]], None],
    ) -> None:
        self._buffer_size, self._transfer = buffer_size, transfer
        self._gone = defaultdict[LiveGroup, set[int]](set)  # positions
        self._buffered = defaultdict[LiveGroup, list[int]](list)  # the sizes that nobody will read

    def note_a_departure(self, member: Member) -> None:
        group = member.group
        self._gone[group].add(member.position)
        if len(self._gone[group]) == group.size - 1:
            for collective in list(group.collectives.values()):
                self.try_to_end(collective)

    def try_to_end(self, collective: MatchedCollective) -> None:
        if len(collective.present) != 1 or not self._gone:
            return
        (operation,) = collective.present.values()
        call, group = operation.call, operation.member.group
        signature, gone = call.signature, self._gone.get(group, ())
        is_a_root = signature.kind is OpKind.BROADCAST and signature.root == call.position
        is_alone = len(gone) == group.size - 1 > 0 and call.position not in gone
        if not (is_a_root and is_alone) or call.was_buffered or call.error is not None:
            return
        sizes = [*self._buffered[group], signature.nbytes]
        if len(sizes) <= SEND_SLOTS and sum(sizes) <= self._buffer_size(operation):
            self._buffered[group], call.was_buffered = sizes, True
            self._transfer([operation])
