"""Finds the part of a cluster that a user names, such as node0/nic1 or leaf0."""

from __future__ import annotations

import re
from typing import NamedTuple

from emulator.network import parts
from emulator.network.cluster import Cluster, Tier, tier_of
from emulator.network.parts import ClusterPart

_NAME = re.compile(r"(?:node(?P<node>\d{1,9})[/:.]?)?(?P<kind>[a-z]+)(?P<number>\d{1,9})?")
_EXAMPLES = "node0/gpu1, node0/nic1, node0/{switch}, leaf0 and spine0"
_MOST_NEIGHBOURS_LISTED = 5


class NoSuchPartError(ValueError):
    pass


class _ParsedName(NamedTuple):
    kind: str
    number: int  # counted through the whole cluster; for a node's own switch, the node's number
    name: str  # in its standard spelling


def _parse(cluster: Cluster, text: str) -> _ParsedName:
    found = _NAME.fullmatch(re.sub(r"[\s_-]", "", text.lower()))
    kind, is_in_a_node = (found["kind"], found["node"] is not None) if found else ("", False)
    if is_in_a_node:
        counts = {"gpu": cluster.gpus_per_node, "nic": cluster.nics_per_node}
    else:
        counts = {"leaf": cluster.leaves, "spine": cluster.spines_in_use}
    is_local_switch = is_in_a_node and kind == cluster.local_switch
    is_known = is_local_switch or kind in counts
    if found is None or not is_known or is_local_switch != (found["number"] is None):
        examples = _EXAMPLES.format(switch=cluster.local_switch)
        raise NoSuchPartError(f"unknown part {text[:60]!r}; parts have names such as {examples}")
    node = _in_range("node", int(found["node"] or 0), cluster.nodes, "")
    prefix = f"node{node}/" if is_in_a_node else ""
    if is_local_switch:
        return _ParsedName(kind, node, prefix + kind)
    number = _in_range(kind, int(found["number"]), counts[kind], prefix)
    return _ParsedName(kind, node * counts[kind] + number, f"{prefix}{kind}{number}")


def _in_range(kind: str, number: int, count: int, prefix: str) -> int:
    if number < count:
        return number
    if not count:
        raise NoSuchPartError(f"there is no {kind}{number}: one leaf joins all the nodes")
    existing = f"only {kind}0" if count == 1 else f"{kind}0 to {kind}{count - 1}"
    where = prefix.rstrip("/") or "the cluster"
    raise NoSuchPartError(f"there is no {prefix}{kind}{number}: {where} has {existing}")


def named_nic(cluster: Cluster, text: str) -> ClusterPart:
    found = _parse(cluster, text)
    if found.kind != "nic":
        raise NoSuchPartError(f"{found.name} is no NIC; those have names such as node0/nic0")
    return parts.nic(cluster, found.number)


def named_switch(cluster: Cluster, text: str) -> ClusterPart:
    found = _parse(cluster, text)
    switches = {"leaf": parts.leaf, "spine": parts.spine, cluster.local_switch: parts.local_switch}
    if found.kind not in switches:
        choices = f"a leaf, a spine or node0/{cluster.local_switch}"
        raise NoSuchPartError(f"{found.name} is no switch; name {choices}")
    return switches[found.kind](cluster, found.number)


def named_link(cluster: Cluster, one: str, other: str) -> ClusterPart:
    from emulator.network.graph import graph_of  # late, because networkx is slow to import

    ends = [_parse(cluster, text) for text in (one, other)]
    graph = graph_of(cluster, {_nearby_node(cluster, end) for end in ends})
    near, far = (end.name for end in sorted(ends, key=lambda end: graph.degree[end.name]))
    if not graph.has_edge(near, far):
        neighbours = list(graph[near])
        if len(neighbours) > _MOST_NEIGHBOURS_LISTED:
            neighbours[_MOST_NEIGHBOURS_LISTED:] = ["..."]
        listed = ", ".join(neighbours)
        raise NoSuchPartError(f"no link joins {near} and {far}; {near} has links to {listed}")
    edge = graph.edges[near, far]
    rate = cluster.nic if edge["kind"] == "network" else edge["bandwidth"] / 1e9
    name = f"the link between {ends[0].name} and {ends[1].name}"
    return ClusterPart(name, frozenset([edge["link"]]), _ranks_behind(cluster, edge["link"]), rate)


def _nearby_node(cluster: Cluster, end: _ParsedName) -> int:
    """Returns a node whose part of the graph includes this end."""
    if end.kind == "leaf":
        return cluster.nics_under(end.number)[0] // cluster.nics_per_node
    per_node = {"gpu": cluster.gpus_per_node, "nic": cluster.nics_per_node, cluster.local_switch: 1}
    return end.number // per_node[end.kind] if end.kind in per_node else 0


def _ranks_behind(cluster: Cluster, link: int) -> tuple[int, ...]:
    tier, index = tier_of(link)
    if tier is Tier.LOCAL or (tier is Tier.PCIE and cluster.has_pcie_link_per_gpu):
        return tuple(cluster.ranks_on(range(index, index + 1)))
    return (parts.leaf if tier is Tier.UPLINK else parts.nic)(cluster, index).ranks
