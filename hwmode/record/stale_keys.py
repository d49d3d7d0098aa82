"""Gloo does not say whose address it read. A failure to connect under old keys tells enough."""

from __future__ import annotations

from collections.abc import Sequence

from emulator.model.trace.records import GroupJoin, StaleKey, Trace


def note_stale_keys(trace: Trace, before_restarts: Sequence[GroupJoin]) -> None:
    failed = [
        subject
        for failure in trace.failures
        if isinstance(subject := failure.wait.subject, GroupJoin)
        and "connectFullMesh" in (failure.message or "")
    ]
    for reader in failed:
        own = reader.enrolment
        alike = [it for it in trace.joinings if it.enrolment[:2] == own[:2]]
        old = [it for it in before_restarts if it.enrolment.prefix == own.prefix]
        old += [it for it in alike if it.rank != reader.rank and _is_superseded(it, alike)]
        # Of the ranks that failed, only one that came before a peer can have read its old address.
        came = {it.rank: it.posted for it in alike if it not in old}
        peers = [
            it for it in old if it.rank != reader.rank and it.enrolment.declared == own.declared
        ]
        if peers and reader is min(set(failed).intersection(alike), key=lambda it: it.posted):
            left_by = max(reversed(peers), key=lambda it: came.get(it.rank, trace.duration))
            key = f"{own.prefix}/cpu//0/{left_by.enrolment.position}"
            reader.stale = StaleKey(key, left_by, left_by not in alike, did_harm=True)


def _is_superseded(joining: GroupJoin, alike: Sequence[GroupJoin]) -> bool:
    return joining.group is not None and any(
        it.posted > joining.posted
        and it.group is not joining.group
        and it.rank in joining.group.members
        for it in alike
    )
