"""Which send matches which receive on Gloo."""

from __future__ import annotations

from collections import deque

from emulator.backends.gloo.members import GlooMember, GlooOperation, OfferKey
from emulator.kernel.choices import Choices, Topic
from emulator.model.operations import OpKind


def find_partner(operation: GlooOperation, choices: Choices) -> GlooOperation | None:
    """First in, first out for each peer and tag. A receive from any source chooses its peer."""
    members, peer = operation.member.group.members, operation.call.signature.peer
    peers = members.values() if peer is None else [members[peer]]
    offers = [offer for member in peers if (offer := _first_offer(member, operation))]
    if not offers:
        return None
    offers.sort(key=lambda offer: offer.call.posted)
    return offers[choices.pick(len(offers), Topic.SENDER, operation.call)]


def offer(operation: GlooOperation) -> None:
    """Leaves an unmatched send or receive where its partner will find it."""
    operation.member.offers.setdefault(_key(operation), deque()).append(operation)


def withdraw(operation: GlooOperation) -> None:
    del operation.member.messages[operation]
    _oldest(operation.member, _key(operation))


def _key(operation: GlooOperation) -> OfferKey:
    signature = operation.call.signature
    return signature.kind, signature.peer, signature.tag


def _first_offer(peer: GlooMember, operation: GlooOperation) -> GlooOperation | None:
    own = operation.call.signature
    wanted = OpKind.RECV if own.kind is OpKind.SEND else OpKind.SEND
    found = (_oldest(peer, (wanted, target, own.tag)) for target in (operation.call.position, None))
    return min(filter(None, found), key=lambda offer: offer.call.seq, default=None)


def _oldest(member: GlooMember, key: OfferKey) -> GlooOperation | None:
    """Returns the oldest unmatched offer, and removes the spent ones in front of it."""
    queue = member.offers.get(key)
    while queue:
        if queue[0].call.partner is None and queue[0] in member.messages:
            return queue[0]
        queue.popleft()
    member.offers.pop(key, None)
    return None
