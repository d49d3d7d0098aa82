"""Ranks that disagree about who is in a group."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.mismatches import Awaited, Disagreement
from emulator.diagnosis.findings import Blame, Finding, fold, minority, partition
from emulator.diagnosis.history import History
from emulator.model.source import Site
from emulator.model.trace.records import GroupJoin, NewGroup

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
    if not (calls := history.remarks(NewGroup)):
        return
    alike = partition(history.trace.joinings, lambda joining: joining.enrolment.name)
    by_name = {each[0].enrolment.name: each for each in alike}
    for of_world in partition(calls, lambda call: call[2].world):
        for same_name in partition(of_world, lambda call: call[2].name):
            if found := _in_new_group(history, same_name, by_name.get(same_name[0][2].name, [])):
                yield found
                if found.finding.code == "group-mismatch":
                    break


def _in_default_group(history: History) -> Iterator[Disagreement]:
    failed = [j for j in history.trace.joinings if j.group is None and j.enrolment.is_default]
    for attempts in partition(failed, lambda joining: joining.enrolment[:2]):
        joinings = list({joining.rank: joining for joining in reversed(attempts)}.values())
        sizes = partition(joinings, lambda joining: joining.enrolment.size)
        shared = [c for c in partition(joinings, lambda j: j.enrolment.position) if len(c) > 1]
        if len(sizes) > 1:
            blame = minority([joining.rank for joining in camp] for camp in sizes)
            message = f"ranks disagree on the world size{wording.unsure(blame)}"
        elif shared:
            claimants = [joining for camp in shared for joining in camp]
            wrong = [j.rank for j in claimants if j.rank != j.enrolment.position]
            blame = Blame(tuple(sorted(wrong)), True)
            rivals = wording.ranks([joining.rank for joining in shared[-1]])
            message = f"{rivals} each claim to be rank {shared[-1][0].enrolment.position}"
        else:
            continue
        rows = fold((j.rank, _claim(j), j.site) for j in sorted(joinings, key=lambda j: j.rank))
        advice = "Take `rank` and `world_size` from RANK and WORLD_SIZE, or leave them out."
        time = max(joining.posted for joining in joinings)
        finding = Finding("rank-mismatch", message, rows, advice, blame.culprits, time)
        yield Disagreement(finding, partial(Awaited.includes_any, subjects=attempts), True)


def _claim(joining: GroupJoin) -> str:
    enrolment = joining.enrolment
    rank = "" if enrolment.position == joining.rank else f"rank={enrolment.position}, "
    return f"call[s] init_process_group({rank}world_size={enrolment.size})"


def _in_new_group(
    history: History, calls: list[tuple[int, int, NewGroup]], named: list[GroupJoin]
) -> Disagreement | None:
    """All the calls that torch gave one name, and the joinings under that name."""
    first, callers = calls[0][2], {rank for rank, _, _ in calls}
    camps = partition(calls, lambda call: call[2].members)
    everyone, ends = history.trace.groups[first.world].members, history.trace.ends
    skipped = history.finished(rank for rank in everyone if rank not in callers and rank in ends)
    if len(camps) == 1 and not skipped:
        return None
    moments = {(rank, time) for rank, time, _ in calls}
    joinings = [it for it in named if it.is_split or (it.rank, it.posted) in moments]
    failed = any(joining.group is None for joining in joinings)
    if len(camps) == 1 and failed:
        return None  # a member that never came is for the wait-for graph to explain
    # Groups of one name share their keys in the store. A group of one reads none, nor a split.
    is_split = bool(joinings) and all(joining.is_split for joining in joinings)
    joined = {call.members for _, _, call in calls if call.is_member}
    collide = len(joined) > 1 and max(map(len, joined)) > 1 and not is_split
    is_harmful = collide or failed
    if not (is_harmful or skipped) and all(it.site.api == "new_subgroups" for _, _, it in calls):
        return None  # torch divides each parent group apart, under the same names
    blame = minority([*([rank for rank, _, _ in camp] for camp in camps), skipped])
    if len(camps) > 1:
        message = f"ranks give different members to new_group call #{first.name}"
    else:
        message = f"{wording.ranks(skipped)} never made new_group call #{first.name}"
        blame = Blame(tuple(skipped), True)
    rows = fold(
        [
            *(
                (r, f"call[s] new_group({wording.listed(call.members)})", call.site)
                for r, _, call in calls
            ),
            *((rank, "finished without this call", Site()) for rank in skipped),
        ]
    )
    finding = Finding(
        "group-mismatch" if is_harmful else "new-group-differs",
        message + wording.unsure(blame),
        rows,
        NEW_GROUP_RULE,
        blame.culprits,
        min(time for _, time, _ in calls),
    )

    def explains(awaited: Awaited) -> bool:
        is_used = any(joining.group in awaited.furthest for joining in joinings)
        return is_harmful and (is_used or awaited.last_joining >= finding.time)

    was_refused = is_harmful and all(joining.group is None for joining in joinings)
    return Disagreement(finding, explains, was_refused)
