"""Finds ranks that disagree about who is in a group."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from emulator.diagnosis import wording
from emulator.diagnosis.disagreements import Awaited, Disagreement
from emulator.diagnosis.findings import Blame, Finding, fold, minority, partition
from emulator.diagnosis.history import History
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import NewGroupCall
from emulator.model.trace.rendezvous import GroupJoin

NEW_GROUP_RULE = (
    "Every rank must call new_group for every group, in the same order, even for groups that it "
    "is not in: torch names groups by counting the calls."
)
SPLIT_RULE = (
    "NCCL makes this group by splitting its parent, so every rank of the parent must make the "
    "call, in the same order: also those that stay outside, and with use_local_synchronization too."
)


def find_membership_conflicts(history: History) -> Iterator[Disagreement]:
    yield from _in_default_group(history)
    if not (calls := history.events(NewGroupCall)):
        return
    groups = partition(history.trace.group_joins, lambda join: join.group_spec.name)
    by_name = {joins[0].group_spec.name: joins for joins in groups}
    for of_world in partition(calls, lambda call: call[2].world):
        for same_name in partition(of_world, lambda call: call[2].name):
            if found := _in_new_group(history, same_name, by_name.get(same_name[0][2].name, [])):
                yield found
                if found.finding.code == "group-mismatch":
                    break


def _in_default_group(history: History) -> Iterator[Disagreement]:
    failed = [
        join
        for join in history.trace.group_joins
        if join.group is None and join.group_spec.is_default
    ]
    for attempts in partition(failed, lambda join: join.group_spec.namespace):
        joins = list({join.rank: join for join in reversed(attempts)}.values())
        sizes = partition(joins, lambda join: join.group_spec.size)
        by_position = partition(joins, lambda join: join.group_spec.position)
        shared = [claims for claims in by_position if len(claims) > 1]
        if len(sizes) > 1:
            blame = minority([join.rank for join in side] for side in sizes)
            message = f"ranks disagree on the world size{wording.doubt_clause(blame)}"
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
    finding = Finding(
        "group-mismatch" if is_harmful else "new-group-differs",
        message + wording.doubt_clause(blame),
        rows,
        NEW_GROUP_RULE,
        blame.culprits,
        min(time for _, time, _ in calls),
    )

    def explains(awaited: Awaited) -> bool:
        is_used = any(join.group in awaited.last_seq for join in joins)
        return is_harmful and (is_used or awaited.last_join_time >= finding.time)

    was_refused = is_harmful and all(join.group is None for join in joins)
    return Disagreement(finding, explains, was_refused)
