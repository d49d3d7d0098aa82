"""Matching: which send meets which receive."""

from __future__ import annotations

from emulator.engine.choices import Choices, Topic
from emulator.engine.groups import Member, Operation
from emulator.trace.operations import Kind


def find_partner(operation: Operation, choices: Choices) -> Operation | None:
    """First in, first out for each peer and tag. Which peer a wildcard takes is a choice."""
    member, signature = operation.member, operation.call.signature
    members = member.group.members
    peers = members if signature.peer is None else [members[signature.peer]]
    offers = [offer for peer in peers if (offer := _first_offer(peer, operation))]
    if not offers:
        return None
    offers.sort(key=lambda offer: offer.call.posted)
    return offers[choices.pick(len(offers), Topic.SENDER, operation.call)]


def _first_offer(peer: Member, operation: Operation) -> Operation | None:
    own = operation.call.signature
    wanted = Kind.RECV if own.kind is Kind.SEND else Kind.SEND
    for candidate in peer.messages:
        theirs = candidate.call.signature
        addressed = theirs.peer in (operation.member.position, None)
        is_free = candidate.call.partner is None
        if theirs.kind is wanted and theirs.tag == own.tag and addressed and is_free:
            return candidate
    return None
