"""Resolves the part of the cluster that a fault names."""

from __future__ import annotations

import re
from typing import Annotated

from emulator.network import part_names, parts
from emulator.network.cluster import default_cluster
from emulator.network.parts import ClusterPart
from emulator.scenario import values
from emulator.scenario.base import BadValue, Scope, shown, the_one_given
from emulator.scenario.values import ParsedBy

_LEAST_SHARE = 1e-6


def _ends(value: object, _: Scope) -> tuple[str, str]:
    ends = re.split(r"\s*(?:,|<?-+>|\s-+\s|--)\s*", value) if isinstance(value, str) else value
    if not (isinstance(ends, list) and len(ends) == 2):
        raise BadValue(f"expected its two ends, as in [node0/nic1, leaf1], not {shown(value)}")
    return values.text(ends[0]), values.text(ends[1])


LinkEnds = Annotated[tuple[str, str], ParsedBy(_ends, {"type": ["array", "string"]})]


def named_part(
    scope: Scope,
    link: tuple[str, str] | None,
    nic: str | None,
    switch: str | None,
    node: int | None,
) -> ClusterPart:
    cluster = scope.cluster or default_cluster(scope.world, scope.nodes)
    if nic is not None and node is not None and "node" not in nic.lower():
        nic, node = f"node{node}/nic{nic.lower().removeprefix('nic')}", None
    given = the_one_given(link=link, nic=nic, switch=switch, node=node)
    try:
        if link is not None:
            return part_names.named_link(cluster, *link)
        if nic is not None:
            return part_names.named_nic(cluster, nic)
        if switch is not None:
            return part_names.named_switch(cluster, switch)
    except part_names.NoSuchPartError as error:
        raise BadValue(str(error), str(given)) from None
    if node is None:
        raise BadValue("say which part it hits, with `link`, `nic`, `switch` or `node`")
    return parts.node(cluster, node)


def share_left(written: str, part: ClusterPart) -> float:
    """Returns the fraction of the part's bandwidth that a percentage or a rate stands for."""
    try:
        is_share = written.endswith("%") or values.number(written) is not None
        share = values.fraction(written) if is_share else values.rate(written) / 8e9 / part.rate
    except BadValue:
        cause = f"expected a share such as 10%, or a rate such as 40Gbps, not {shown(written)}"
        raise BadValue(cause, "to") from None
    if share > 1:
        raise BadValue(f"{part.name} has only {part.rate * 8:g}Gbps to begin with", "to")
    if share < _LEAST_SHARE:
        raise BadValue("that leaves next to nothing; use `cut`", "to")
    return share
