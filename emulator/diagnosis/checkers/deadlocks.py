"""Ranks that wait for each other."""

from __future__ import annotations

from collections.abc import Hashable

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.dropped_work import DROPPED_WORK, dropped_rows
from emulator.diagnosis.checkers.memberships import NEW_GROUP_RULE, SPLIT_RULE
from emulator.diagnosis.checkers.messages import SEND_BUFFER
from emulator.diagnosis.findings import Finding, minority, partition
from emulator.diagnosis.history import History
from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.trace.records import Call, GroupJoin, Wait


def find_deadlock(history: History, graph: WaitGraph) -> Finding | None:
    waits = [graph.waits[rank] for rank in graph.deadlocked()]
    if not waits:
        return None
    camps = sorted(partition(waits, _activity), key=len, reverse=True)
    blame = minority([wait.rank for wait in camp] for camp in camps)
    clauses = [
        wording.they([wait.rank for wait in camp], f"wait[s] {wording.awaited_by(camp)}")
        for camp in reversed(camps[:2])
    ]
    if len(camps) == 2:
        message = " while ".join(clauses)
    else:
        where = f" {wording.awaited_by(waits)}" if len(camps) == 1 else ""
        message = f"{wording.ranks([wait.rank for wait in waits])} wait for each other{where}"

    def say(wait: Wait, groups: int) -> str:
        whom = "" if groups else f", for {wording.ranks(graph.needs[wait.rank].absent)}"
        return wording.doing(wait, groups) + whom

    dropped = dropped_rows(history, waits)
    code, advice = ("deadlock", DROPPED_WORK) if dropped else _remedy(waits)
    rows = wording.rows(waits, say, lambda wait: graph.needs[wait.rank].key) + dropped
    return Finding(code, message + wording.unsure(blame), rows, advice, blame.culprits, graph.time)


def _activity(wait: Wait) -> Hashable:
    match wait.subject:
        case Call(signature=signature) if signature.kind in POINT_TO_POINT:
            return signature.kind
        case Call() as call:
            return call.group, call.seq
        case GroupJoin(enrolment=enrolment) if enrolment.is_lazy and enrolment.prefix[-2:] != "/0":
            return wait.site.api  # for a message, or for a split
        case GroupJoin(enrolment=enrolment):
            return enrolment.meeting
    return wording.awaited(wait)


def _remedy(waits: list[Wait]) -> tuple[str, str]:
    joinings = [wait.subject for wait in waits if isinstance(wait.subject, GroupJoin)]
    calls = [wait.subject for wait in waits if isinstance(wait.subject, Call)]
    kinds = {call.signature.kind for call in calls}
    if any(joining.is_split for joining in joinings):
        return "group-mismatch", SPLIT_RULE
    if any(joining.is_in_a_first_call for joining in joinings):
        return "deadlock", (
            "The first call on a group, and the first message between two ranks, blocks until the "
            "others make theirs. Make them in the same order, or in one batch_isend_irecv."
        )
    if any(joining.enrolment.declared for joining in joinings):
        return "group-mismatch", NEW_GROUP_RULE
    if len({joining.enrolment[:2] for joining in joinings}) > 1:
        return "deadlock", "The ranks are not using the same store, or not the same prefix of it."
    if len(calls) < len(waits):
        return "deadlock", "Each side does what the other waits for only after its own wait."
    if kinds == {Kind.SEND} and calls[0].group.backend != "gloo":
        return "deadlock", SEND_BUFFER
    if kinds == {Kind.SEND}:
        return "deadlock", (
            "On Gloo a send waits for its receive, however small it is. Let one rank receive "
            "first, or use isend or batch_isend_irecv."
        )
    if kinds == {Kind.RECV}:
        return "deadlock", "Everyone receives before anyone sends. Let one rank send first."
    if kinds <= POINT_TO_POINT:
        return "deadlock", "A send meets a receive only if peer, tag and group all agree."
    if kinds & POINT_TO_POINT:
        return "deadlock", "Finish the sends and receives before the collective, on all ranks."
    return "deadlock", "Every member must make each call, and use the groups in the same order."
