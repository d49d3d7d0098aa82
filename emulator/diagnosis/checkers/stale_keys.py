"""Finds ranks that read an address which an earlier group left in the store."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from emulator.diagnosis.disagreements import Awaited, Disagreement
from emulator.diagnosis.findings import Finding, fold, partition
from emulator.diagnosis.history import History
from emulator.model.trace.rendezvous import GroupJoin, StaleKey

_RACE = "A rank that comes before its peer reads the peer's old address. "
_AFTER_A_RESTART = (
    "torchrun's store outlives a restart, with all its keys. " + _RACE + "Give each attempt keys "
    'of its own: take the store from `next(dist.rendezvous("env://"))`, and pass '
    '`store=dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)` to '
    "init_process_group."
)
_AFTER_DESTROYING = (
    "Destroying a group leaves its keys in the store. " + _RACE + "A barrier does not help. Give "
    "each group keys of its own: pass `store=dist.PrefixStore(a_new_name, store)` to "
    "init_process_group."
)


def find_stale_keys(history: History) -> Iterator[Disagreement]:
    trace = history.trace
    reads = [
        (join, join.stale)
        for join in trace.group_joins
        if join.stale and join.posted <= trace.duration
    ]
    if not reads:
        return
    groups = partition(trace.group_joins, lambda join: join.group_spec.namespace)
    by_namespace = {same[0].group_spec.namespace: same for same in groups}
    for related in partition(reads, lambda read: (read[0].group_spec.namespace, read[1].did_harm)):
        first, stale = related[0]
        joins = by_namespace[first.group_spec.namespace] if stale.did_harm else []
        failed = [join for join in joins if join.group is None or join.stale]
        if not history.failed_subjects.isdisjoint(failed):
            explains = functools.partial(Awaited.includes_any, subjects=failed)
            yield Disagreement(_finding("stale-key", related), explains, was_refused=True)
        elif first.group is not None:
            yield Disagreement(_finding("keys-reused", related), lambda _: False, was_refused=False)


def _finding(code: str, reads: list[tuple[GroupJoin, StaleKey]]) -> Finding:
    first, stale = reads[0]
    whose = "the attempt before a restart" if stale.is_from_earlier_attempt else "an earlier group"
    luck = "" if stale.did_harm else ", and connected only by luck"
    entries = [
        (join.rank, f"read the old address of rank {key.left_by.rank}", join.site)
        for join, key in reads
    ]
    writers = (key.left_by for _, key in reads)
    entries += [(join.rank, "had published it for the old group", join.site) for join in writers]
    return Finding(
        code,
        f"rank {first.rank} read the store key {stale.key!r}, left over from {whose}{luck}",
        fold(entries),
        _AFTER_A_RESTART if stale.is_from_earlier_attempt else _AFTER_DESTROYING,
        tuple(sorted({rank for rank, _, _ in entries})),
        first.posted,
    )
