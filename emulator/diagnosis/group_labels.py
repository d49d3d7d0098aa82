"""Tells apart groups that have the same members: by their names, or by the lines that made them."""

from __future__ import annotations

import os
from collections import Counter

from emulator.diagnosis.findings import partition
from emulator.diagnosis.history import History
from emulator.model.source import CallSite
from emulator.model.trace.calls import Group
from emulator.model.trace.rank_events import NewGroupCall

_Key = tuple[str, tuple[int, ...]]  # torch's name for a group, and its members


def label_groups(history: History) -> None:
    """Sets `label` on the groups that need one, and on their joins."""
    trace = history.trace
    # A group of two backends has two records with one name.
    alike = [
        [group for group in same if not (group.is_default or group.dimension)]
        for same in partition(trace.groups, lambda group: group.members)
        if len({group.name for group in same}) > 1
    ]
    if not any(alike):
        return
    origins, labels = _origins(history), dict[_Key, str]()
    for groups in alike:
        labels |= _distinct_labels(groups, origins)
    for group in trace.groups:
        if not group.is_default:
            group.label = labels.get((group.name, group.members), "")
    if trace.failures:  # only the diagnosis of a failure mentions ranks that are connecting
        for join in trace.group_joins:
            if not join.is_pair:
                join.label = labels.get((join.group_spec.name, join.group_spec.declared), "")


def _origins(history: History) -> dict[_Key, str]:
    found: dict[_Key, str] = {}
    # Only each group's first member is asked, because a long list of members is slow to hash.
    for rank, _, call in history.events(NewGroupCall):
        if call.members[:1] == (rank,):
            is_named = call.description != "undefined"
            origin = call.description if is_named else _made_at(call.site)
            found.setdefault((call.name, call.members), origin)
    for join in history.trace.group_joins:  # splits, and groups that only their members make
        if (spec := join.group_spec).position == 0:
            found.setdefault((spec.name, spec.declared), _made_at(join.made_at or join.site))
    return found


def _made_at(site: CallSite) -> str:
    frames = site.frames[:1]
    return "".join(f"made at {os.path.basename(frame.file)}:{frame.line}" for frame in frames)


def _distinct_labels(groups: list[Group], origins: dict[_Key, str]) -> dict[_Key, str]:
    """Groups with the same origin, as from a loop, are numbered in the order of their making."""
    labels = {(key := (group.name, group.members)): origins.get(key, "") for group in groups}
    totals, so_far = Counter(labels.values()), Counter[str]()
    for key, origin in labels.items():
        if origin and totals[origin] > 1:
            so_far[origin] += 1
            labels[key] = f"#{so_far[origin]} {origin}"
    return labels
