"""Finds ranks that wait for each other, and advises by what they are waiting in."""

from __future__ import annotations

from collections.abc import Hashable

from emulator.diagnosis import wording
from emulator.diagnosis.checkers import connections
from emulator.diagnosis.checkers.memberships import NEW_GROUP_RULE, SPLIT_RULE
from emulator.diagnosis.checkers.messages import DROPPED_WORK, SEND_BUFFER, dropped_rows
from emulator.diagnosis.findings import Blame, Finding, minority, partition
from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.trace.calls import Call
from emulator.model.trace.rendezvous import GroupJoin
from emulator.model.trace.waits import WHOLE_GPU, RankWait

_SYNCHRONIZES = (
    "Synchronizing the whole GPU, or emptying its cache, also waits for the calls that the program "
    "has not waited for yet. Synchronize only the stream, or make that call later."
)


def find_deadlock(graph: WaitGraph) -> Finding | None:
    waits = [graph.waits[rank] for rank in graph.deadlocked()]
    if not waits:
        return None
    sides = sorted(partition(waits, _activity), key=len, reverse=True)
    blame = minority([wait.rank for wait in side] for side in sides)
    if moved := connections.ranks_on_another_gpu(waits):
        blame = Blame(moved, True)
    clauses = [
        wording.with_subject([wait.rank for wait in side], f"wait[s] {wording.awaited_by(side)}")
        for side in reversed(sides[:2])
    ]
    if len(sides) == 2:
        message = " while ".join(clauses)
    else:
        where = f" {wording.awaited_by(waits)}" if len(sides) == 1 else ""
        message = f"{wording.ranks([wait.rank for wait in waits])} wait for each other{where}"

    def describe(wait: RankWait, groups: int) -> str:
        whom = "" if groups else f", for {wording.ranks(graph.needs[wait.rank].absent)}"
        return wording.activity(wait, groups) + whom

    dropped = dropped_rows(graph.history, waits)
    code, advice = ("deadlock", DROPPED_WORK) if dropped else _code_and_advice(waits)
    rows = wording.rows(waits, describe, lambda wait: graph.needs[wait.rank].key) + dropped
    held = [wait.rank for wait in waits if wait.host_site and wait.host_site.api == WHOLE_GPU]
    if held:
        blame, advice = Blame(tuple(held), is_certain=True), _SYNCHRONIZES
    return Finding(code, message + blame.doubt, rows, advice, blame.culprits, graph.time)


def _activity(wait: RankWait) -> Hashable:
    """Returns a key that is equal for ranks which are on the same side of a deadlock."""
    match wait.subject:
        case Call(signature=signature) if signature.kind in POINT_TO_POINT:
            return signature.kind
        case Call() as call:
            return call.group, call.seq
        case GroupJoin() as join if join.is_pair or (join.is_split and join.site != join.made_at):
            return wait.site.api  # it connects for a message or a split, not for a collective
        case GroupJoin(group_spec=spec):
            return spec.rendezvous_key
    return wording.awaited(wait)


def _code_and_advice(waits: list[RankWait]) -> tuple[str, str]:
    joins = [wait.subject for wait in waits if isinstance(wait.subject, GroupJoin)]
    calls = [wait.subject for wait in waits if isinstance(wait.subject, Call)]
    kinds = {call.signature.kind for call in calls}
    if any(join.is_split for join in joins):
        return "group-mismatch", SPLIT_RULE
    if advice := connections.advice_on_a_deadlock(joins, calls):
        return "deadlock", advice
    if any(join.group_spec.declared for join in joins):
        return "group-mismatch", NEW_GROUP_RULE
    if len({join.group_spec.namespace for join in joins}) > 1:
        return "deadlock", "The ranks are not using the same store, or not the same prefix of it."
    if len(calls) < len(waits):
        return "deadlock", "Each side does what the other waits for only after its own wait."
    if kinds == {OpKind.SEND} and calls[0].group.traits.send_buffers:
        return "deadlock", SEND_BUFFER
    if kinds == {OpKind.SEND}:
        return "deadlock", (
            f"On {calls[0].group.traits.title} a send waits for its receive, however small it is. "
            "Let one rank receive first, or use isend or batch_isend_irecv."
        )
    if kinds == {OpKind.RECV}:
        return "deadlock", "Everyone receives before anyone sends. Let one rank send first."
    if kinds <= POINT_TO_POINT:
        return "deadlock", "A send meets a receive only if peer, tag and group all agree."
    if kinds & POINT_TO_POINT:
        return "deadlock", "Finish the sends and receives before the collective, on all ranks."
    return "deadlock", "Every member must make each call, and use the groups in the same order."
