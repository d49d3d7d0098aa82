"""Matching: which send meets which receive."""

from __future__ import annotations

from collections import deque

from emulator.comm.groups import Member, Operation
from emulator.kernel.choices import Choices, Topic
from emulator.model.operations import Kind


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


def await_a_partner(operation: Operation) -> None:
    signature = operation.call.signature
    key = signature.kind, signature.peer, signature.tag
    operation.member.offers.setdefault(key, deque()).append(operation)


def withdraw(operation: Operation) -> None:
    member, signature = operation.member, operation.call.signature
    del member.messages[operation]
    _oldest(member, (signature.kind, signature.peer, signature.tag))


def _first_offer(peer: Member, operation: Operation) -> Operation | None:
    own = operation.call.signature
    wanted = Kind.RECV if own.kind is Kind.SEND else Kind.SEND
    found = (_oldest(peer, (wanted, to, own.tag)) for to in (operation.member.position, None))
    return min(filter(None, found), key=lambda offer: offer.call.seq, default=None)


def _oldest(member: Member, key: tuple[Kind, int | None, int]) -> Operation | None:
    queue = member.offers.get(key)
    while queue:
        if queue[0].call.partner is None and queue[0] in member.messages:
            return queue[0]
        queue.popleft()
    member.offers.pop(key, None)
    return None
