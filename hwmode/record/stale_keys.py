"""Detecting a rank that read a peer's old address from the store.

Gloo does not say which address it read, so this is inferred from a failure to connect under keys
that an earlier group had used.
"""

from __future__ import annotations

from collections.abc import Sequence

from emulator.model.trace.rendezvous import GroupJoin, StaleKey
from emulator.model.trace.trace import Trace


def note_stale_keys(trace: Trace, earlier_attempts: Sequence[GroupJoin]) -> None:
    failed = [
        subject
        for failure in trace.failures
        if isinstance(subject := failure.wait.subject, GroupJoin)
        and "connectFullMesh" in (failure.message or "")
    ]
    for reader in failed:
        spec = reader.group_spec
        same_keys = [join for join in trace.group_joins if join.group_spec[:2] == spec[:2]]
        old = [join for join in earlier_attempts if join.group_spec.prefix == spec.prefix]
        old += [join for join in same_keys if _is_superseded(join, same_keys)]
        old = [join for join in old if join.rank != reader.rank]
        peers = [join for join in old if join.group_spec.declared == spec.declared]
        # Of the ranks that failed, only one that came before a peer can have read its old address.
        first_to_fail = min(set(failed).intersection(same_keys), key=lambda join: join.posted)
        if peers and reader is first_to_fail:
            arrivals = {join.rank: join.posted for join in same_keys if join not in old}
            writer = max(reversed(peers), key=lambda join: arrivals.get(join.rank, trace.duration))
            key = f"{spec.prefix}/cpu//0/{writer.group_spec.position}"
            reader.stale = StaleKey(key, writer, writer not in same_keys, did_harm=True)


def _is_superseded(earlier: GroupJoin, same_keys: Sequence[GroupJoin]) -> bool:
    return earlier.group is not None and any(
        join.posted > earlier.posted
        and join.group is not earlier.group
        and join.rank in earlier.group.members
        for join in same_keys
    )
