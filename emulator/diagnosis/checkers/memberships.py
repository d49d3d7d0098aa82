"""Finds groups that were set up by ranks that disagree, or from stale keys in the store."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from emulator.diagnosis import wording
from emulator.diagnosis.disagreements import Awaited, Disagreement
from emulator.diagnosis.findings import Blame, Finding, fold, group_by, minority, partition
from emulator.diagnosis.history import History
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import NewGroupCall
from emulator.model.trace.rendezvous import GroupJoin, StaleKey

NEW_GROUP_RULE = (
    "Every rank must call new_group for every group, in the same order, even for groups that it "
    "is not in: torch names groups by counting the calls."
)
SPLIT_RULE = (
    "NCCL makes this group by splitting its parent, so every rank of the parent must make the "
    "call, in the same order: also those that stay outside, and with use_local_synchronization too."
)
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


def find_membership_conflicts(history: History) -> Iterator[Disagreement]:
    yield from _in_default_group(history)
    if not (calls := history.events(NewGroupCall)):
        return
    joins = (join for join in history.trace.group_joins if not join.is_transport)
    by_name = group_by(joins, lambda join: join.group_spec.name)
    for of_world in partition(calls, lambda call: call[2].world):
        for same_name in partition(of_world, lambda call: call[2].name):
            if found := _in_new_group(history, same_name, by_name[same_name[0][2].name]):
                yield found
                if found.finding.code == "group-mismatch":
                    break


def _in_default_group(history: History) -> Iterator[Disagreement]:
    unformed = (join for join in history.trace.group_joins if join.group is None)
    failed = [join for join in unformed if join.group_spec.is_default]
    for attempts in partition(failed, lambda join: join.group_spec.namespace):
        joins = list({join.rank: join for join in reversed(attempts)}.values())
        sizes = partition(joins, lambda join: join.group_spec.size)
        by_position = partition(joins, lambda join: join.group_spec.position)
        shared = [claims for claims in by_position if len(claims) > 1]
        if len(sizes) > 1:
            blame = minority([join.rank for join in side] for side in sizes)
            message = f"ranks disagree on the world size{blame.doubt}"
        elif shared:
            claimants = [join for side in shared for join in side]
            wrong = [join.rank for join in claimants if join.rank != join.group_spec.position]
            blame = Blame(tuple(sorted(wrong)), True)
            rivals = wording.ranks([join.rank for join in shared[-1]])
            message = f"{rivals} each claim to be rank {shared[-1][0].group_spec.position}"
        else:
            continue
        joins.sort(key=lambda join: join.rank)
        rows = fold((join.rank, _claim(join), join.site) for join in joins)
        advice = "Take `rank` and `world_size` from RANK and WORLD_SIZE, or leave them out."
        time = max(join.posted for join in joins)
        finding = Finding("rank-mismatch", message, rows, advice, blame.culprits, time)
        yield Disagreement(finding, partial(Awaited.includes_any, subjects=attempts), True)


def _claim(join: GroupJoin) -> str:
    spec = join.group_spec
    rank = "" if spec.position == join.rank else f"rank={spec.position}, "
    return f"call[s] init_process_group({rank}world_size={spec.size})"


def _in_new_group(
    history: History, calls: list[tuple[int, int, NewGroupCall]], named: list[GroupJoin]
) -> Disagreement | None:
    """Checks all the calls that torch gave one name. `named` has the joins under that name."""
    first, callers = calls[0][2], {rank for rank, _, _ in calls}
    sides = partition(calls, lambda call: call[2].members)
    everyone, ends = history.trace.groups[first.world].members, history.trace.ends
    skipped = history.finished(rank for rank in everyone if rank not in callers and rank in ends)
    if len(sides) == 1 and not skipped:
        return None
    call_times = {(rank, time) for rank, time, _ in calls}
    joins = [join for join in named if join.is_split or (join.rank, join.posted) in call_times]
    failed = any(join.group is None for join in joins)
    if len(sides) == 1 and failed:
        return None  # the wait-for graph explains a member that never came
    # Groups of one name share their keys in the store, but a group of one or a split reads none.
    is_split = bool(joins) and all(join.is_split for join in joins)
    joined = {call.members for _, _, call in calls if call.is_member}
    collide = len(joined) > 1 and max(map(len, joined)) > 1 and not is_split
    is_harmful = collide or failed
    if not (is_harmful or skipped) and all(c.site.api == "new_subgroups" for _, _, c in calls):
        return None  # torch divides each parent group separately, and reuses the names
    blame = minority([*([rank for rank, _, _ in side] for side in sides), skipped])
    if len(sides) > 1:
        message = f"ranks give different members to new_group call #{first.name}"
    else:
        message = f"{wording.ranks(skipped)} never made new_group call #{first.name}"
        blame = Blame(tuple(skipped), True)
    entries = [
        (rank, f"call[s] new_group({wording.listed(call.members)})", call.site)
        for rank, _, call in calls
    ]
    rows = fold([*entries, *((rank, "finished without this call", CallSite()) for rank in skipped)])
    code = "group-mismatch" if is_harmful else "new-group-differs"
    time = min(time for _, time, _ in calls)
    finding = Finding(code, message + blame.doubt, rows, NEW_GROUP_RULE, blame.culprits, time)

    def explains(awaited: Awaited) -> bool:
        is_used = any(join.group in awaited.last_seq for join in joins)
        return is_harmful and (is_used or awaited.last_join_time >= finding.time)

    was_refused = is_harmful and all(join.group is None for join in joins)
    return Disagreement(finding, explains, was_refused)


def find_stale_keys(history: History) -> Iterator[Disagreement]:
    trace = history.trace
    reads = [(j, j.stale) for j in trace.group_joins if j.stale and j.posted <= trace.duration]
    if not reads:
        return
    by_namespace = group_by(trace.group_joins, lambda join: join.group_spec.namespace)
    for related in partition(reads, lambda read: (read[0].group_spec.namespace, read[1].did_harm)):
        first, stale = related[0]
        joins = by_namespace[first.group_spec.namespace] if stale.did_harm else []
        failed = [join for join in joins if join.group is None or join.stale]
        if not history.failed_subjects.isdisjoint(failed):
            explains = partial(Awaited.includes_any, subjects=failed)
            yield Disagreement(_stale_key("stale-key", related), explains, was_refused=True)
        elif first.group is not None:
            yield Disagreement(
                _stale_key("keys-reused", related), lambda _: False, was_refused=False
            )


def _stale_key(code: str, reads: list[tuple[GroupJoin, StaleKey]]) -> Finding:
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
