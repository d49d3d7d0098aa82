"""Which ranks a wait could not reach, because of a fault on the network between them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.faults.fault import ON_THE_NETWORK
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.calls import Call
from emulator.model.trace.injections import Injection
from emulator.model.trace.rendezvous import GroupJoin
from emulator.model.trace.waits import RankWait


class CutWait(NamedTuple):
    """The ranks of one operation that are on one side of a link, and those on the other."""

    waiting: list[int]
    beyond: list[int]
    is_on_the_hit_side: bool


def cut_waits(graph: WaitGraph) -> list[CutWait]:
    found: dict[Hashable, CutWait] = {}
    sides: dict[Injection, set[int]] = {}
    for rank, wait in graph.waits.items():
        cause = graph.history.blocking_fault(wait.subject, graph.time)
        if cause is None or cause.fault.kind not in ON_THE_NETWORK:
            continue
        if cause not in sides:
            sides[cause] = set(cause.victims)
        operation, partners = _partners(graph, wait)
        is_hit = rank in sides[cause]
        if (key := (cause, operation, is_hit)) not in found:
            beyond = [other for other in partners if (other in sides[cause]) != is_hit]
            # A switch has ranks on all sides, and it is not known which of them it parts.
            found[key] = CutWait([], beyond or list(partners), is_hit)
        found[key].waiting.append(rank)
    return list(found.values())


def _partners(graph: WaitGraph, wait: RankWait) -> tuple[Hashable, Sequence[int]]:
    """Returns a key for what the rank waits in, and the ranks that it must reach for that."""
    match wait.subject:
        case Call() as call if call.signature.kind in POINT_TO_POINT and call.peer is not None:
            return call, [call.peer]
        case Call() as call:
            return call.group, call.group.members
        case GroupJoin(group_spec=spec):
            return spec.name, spec.declared or range(min(spec.size, graph.history.trace.world))
    return None, ()  # a store's server is not always a rank
