"""Between which ranks an operation's data must pass, for a member to finish."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from emulator.backends.gloo import routes
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.trace.calls import Call, Group

Hop = tuple[int, int]  # from one rank to another


class Spokes(NamedTuple):
    """The hops between a rank and all the others of a group, which can be too many to list."""

    rank: int
    group: Group


class Mesh(NamedTuple):
    """The hops that a rank needs in order to connect a Gloo group.

    Each member dials those before it, in order. So a cut between two members also holds up those
    in between, which wait to be dialled.
    """

    rank: int
    group: Group


@dataclass(frozen=True)
class Socket:
    """One way of a Gloo connection. Unlike a store's, it runs through the cluster's parts."""

    source: int
    target: int


Hops = Collection[Hop] | Spokes | Mesh | Socket


def common_route(call: Call) -> Hashable | None:
    """Returns a key for the hops of this call, if every member needs the same ones."""
    signature, group = call.signature, call.group
    if signature.kind in POINT_TO_POINT or call.hops is not None:
        return None
    if group.traits.uses_streams:
        return group, signature.kind, signature.root
    is_for_all = signature.root is None and routes.is_alike_for_all(signature, len(group.members))
    return (group, signature.kind, None) if is_for_all else None


def hops_on_a_stream(call: Call) -> Iterator[Hop]:
    """A collective is taken to be a ring, unless the backend knows better."""
    members = call.group.members
    if call.hops is not None:
        yield from ((members[source], members[target]) for source, target in call.hops)
    elif call.signature.kind not in POINT_TO_POINT:
        for position in range(len(members) if len(members) > 1 else 0):
            yield members[position - 1], members[position]
            yield members[position], members[position - 1]
    elif not call.was_buffered and call.peer not in (None, call.rank):
        assert call.peer is not None
        yield call.peer, call.rank  # a sender waits for word that the receiver is ready
        if call.signature.kind is OpKind.RECV:
            yield call.rank, call.peer


def sending_side(call: Call) -> Call:
    """Returns the send of a matched receive, which may have room for more than is sent."""
    return call.partner if call.signature.kind is OpKind.RECV and call.partner else call
