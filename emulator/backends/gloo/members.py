"""A member of a Gloo group: its worker threads, its messages and its peers' closed connections."""

from __future__ import annotations

import bisect
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from emulator.backends.gloo import rules
from emulator.backends.in_flight import Member, Operation
from emulator.model.operations import OpKind
from emulator.model.trace.waits import Failure

OfferKey = tuple[OpKind, int | None, int]  # the kind, the peer and the tag


class Closure(NamedTuple):
    """Why a member's connections are gone."""

    message: str  # what its peers are told
    timeout: Failure | None = None  # its own timeout, if that closed them


class Connections:
    """Which members of one group have closed theirs, and which others may notice."""

    def __init__(self) -> None:
        self.closed: dict[int, Closure] = {}  # by position
        self.closed_in_order: list[int] = []
        self.last_closed_at = -1
        self.unannounced: list[int] = []  # closed since the others last checked
        self.correspondents: defaultdict[int | None, set[int]] = defaultdict(set)  # by their peer
        self.to_check: set[int] = set()  # members that may yet fail for a closure already announced

    def close(self, position: int, closure: Closure) -> None:
        self.closed[position] = closure
        bisect.insort(self.closed_in_order, position)
        self.unannounced.append(position)


@dataclass(eq=False, slots=True)
class GlooMember(Member):
    connections: Connections  # shared by the group
    worker_threads: int = rules.WORKER_THREADS  # how many collectives run at a time
    queued: deque[GlooOperation] = field(default_factory=deque)  # collectives with no worker yet
    running: list[GlooOperation] = field(default_factory=list)
    # The sends and receives in flight, each with the timeout of the wait for it.
    messages: dict[GlooOperation, int] = field(default_factory=dict)
    # The same, in the order of posting. Those that are over are removed when they reach the front.
    offers: dict[OfferKey, deque[GlooOperation]] = field(default_factory=dict)


GlooOperation = Operation[GlooMember]
