"""Ranks that read the address of a group that is gone."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from emulator.diagnosis.checkers.mismatches import Awaited, Disagreement
from emulator.diagnosis.findings import Finding, fold, partition
from emulator.diagnosis.history import History
from emulator.model.trace.records import GroupJoin, StaleKey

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
    reads = [(it, it.stale) for it in trace.joinings if it.stale and it.posted <= trace.duration]
    meetings = partition(trace.joinings if reads else (), lambda it: it.enrolment[:2])
    by_prefix = {each[0].enrolment[:2]: each for each in meetings}
    for alike in partition(reads, lambda read: (read[0].enrolment[:2], read[1].did_harm)):
        first, stale = alike[0]
        joinings = by_prefix[first.enrolment[:2]] if stale.did_harm else []
        failed = [it for it in joinings if it.group is None or it.stale]
        if not history.failed_subjects.isdisjoint(failed):
            explains = functools.partial(Awaited.includes_any, subjects=failed)
            yield Disagreement(_finding("stale-key", alike), explains, was_refused=True)
        elif first.group is not None:
            yield Disagreement(_finding("keys-reused", alike), lambda _: False, was_refused=False)


def _finding(code: str, reads: list[tuple[GroupJoin, StaleKey]]) -> Finding:
    first, stale = reads[0]
    whose = "the attempt before a restart" if stale.is_from_before else "an earlier group"
    luck = "" if stale.did_harm else ", and connected only by luck"
    entries = [
        *((it.rank, f"read the old address of rank {s.left_by.rank}", it.site) for it, s in reads),
        *((s.left_by.rank, "had published it for the old group", s.left_by.site) for _, s in reads),
    ]
    return Finding(
        code,
        f"rank {first.rank} read the store key {stale.key!r}, left over from {whose}{luck}",
        fold(entries),
        _AFTER_A_RESTART if stale.is_from_before else _AFTER_DESTROYING,
        tuple(sorted({rank for rank, _, _ in entries})),
        first.posted,
    )
