"""The links that an operation's traffic crosses, computed from the cluster's regular shape."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from emulator.network.cluster import Cluster, Tier, link

UP, DOWN = 0, 1  # away from the GPU, and towards it
BOTH = UP, DOWN


class LinkGroup(NamedTuple):
    """Links of one tier that an operation loads equally."""

    tier: Tier
    links: Sequence[int]
    directions: tuple[int, ...]
    is_local: bool  # their load follows the bytes within nodes, not the bytes between nodes
    weight: float = 1  # their load, relative to that of the operation's busiest link
    connections: float = 1  # on each link; only an uplink has several


class TrafficPath:
    def __init__(self, groups: Iterable[LinkGroup]) -> None:
        self.link_groups = [group for group in groups if group.links]

    def links(self) -> set[int]:
        return {number for group in self.link_groups for number in group.links}

    def through(self, links: frozenset[int]) -> list[LinkGroup]:
        """Returns the path's groups of links that include any of these links."""
        return [group for group in self.link_groups if not links.isdisjoint(group.links)]


def _gpus_by_node(cluster: Cluster, ranks: Iterable[int]) -> list[list[int]]:
    found: defaultdict[int, list[int]] = defaultdict(list)
    for gpu in map(cluster.gpu_of, ranks):
        found[gpu // cluster.gpus_per_node if cluster.nodes > 1 else 0].append(gpu)
    return list(found.values())


def _links(tier: Tier, indices: Iterable[int]) -> list[int]:
    return [link(tier, index) for index in indices]


def _nics(cluster: Cluster, gpus: Iterable[int]) -> list[int]:
    return sorted({nic for gpu in gpus for nic in cluster.nics_of(gpu)})


def _links_to_leaves(
    cluster: Cluster, gpus: Sequence[int], directions: tuple[int, ...], weight: float = 1
) -> list[LinkGroup]:
    pcie_links = {cluster.pcie_link(gpu, nic) for gpu in gpus for nic in cluster.nics_of(gpu)}
    timing, nics = cluster.timing, _links(Tier.NIC, _nics(cluster, gpus))
    # Without NVLink, a GPU's one link carries what goes to the network too.
    local = [] if timing.has_nvlink else _links(Tier.LOCAL, gpus)
    utilization = min(timing.network_bandwidth / timing.local_bandwidth, 1)
    return [
        LinkGroup(Tier.LOCAL, local, directions, False, weight * utilization),
        LinkGroup(Tier.PCIE, sorted(pcie_links), directions, False, weight),
        LinkGroup(Tier.NIC, nics, directions, False, weight),
    ]


def _uplinks(connections: dict[int, float], directions: tuple[int, ...]) -> list[LinkGroup]:
    by_count: defaultdict[float, list[int]] = defaultdict(list)
    for leaf, count in connections.items():
        by_count[count].append(leaf)
    return [
        LinkGroup(Tier.UPLINK, _links(Tier.UPLINK, leaves), directions, False, connections=count)
        for count, leaves in by_count.items()
    ]


def _uplinks_of_ring(
    cluster: Cluster, nics: list[list[int]], is_all_to_all: bool
) -> list[LinkGroup]:
    """A node's kth NIC sends to the next node's kth, so traffic keeps to its rail where it can."""
    leaves = [[cluster.leaf_of(nic) for nic in of_node] for of_node in nics]
    leaving: Counter[int] = Counter()
    arriving: Counter[int] = Counter()
    for sources, targets in zip(leaves, [*leaves[1:], leaves[0]], strict=True):
        if sources == targets:
            continue
        for k in range(max(len(sources), len(targets))):
            if (source := sources[k % len(sources)]) != (target := targets[k % len(targets)]):
                leaving[source] += 1
                arriving[target] += 1
    connections: dict[int, float] = dict(leaving | arriving)
    if is_all_to_all:
        attached = Counter(leaf for of_node in leaves for leaf in of_node)
        near = Counter(leaf for of_node in leaves for leaf in set(of_node))
        for leaf, count in connections.items():
            remote = (len(leaves) - near[leaf]) / (len(leaves) - 1)
            connections[leaf] = max(attached[leaf] * remote, count)
    return _uplinks(connections, BOTH)


def among(cluster: Cluster, ranks: Collection[int], is_all_to_all: bool = False) -> TrafficPath:
    """Returns the path of NCCL's rings and trees, which use the NICs of all the members."""
    nodes = _gpus_by_node(cluster, ranks)
    neighbours = [gpu for gpus in nodes if len(gpus) > 1 for gpu in gpus]
    groups = [LinkGroup(Tier.LOCAL, _links(Tier.LOCAL, neighbours), BOTH, True)]
    if len(nodes) > 1:
        alone = [gpus[0] for gpus in nodes if len(gpus) == 1]
        groups += _links_to_leaves(cluster, alone, BOTH)
        groups += _links_to_leaves(cluster, neighbours, BOTH)[1:]
        nics = [_nics(cluster, gpus) for gpus in nodes]
        groups += _uplinks_of_ring(cluster, nics, is_all_to_all)
    return TrafficPath(groups)


def star(cluster: Cluster, centre: int, others: Iterable[int], is_outward: bool) -> TrafficPath:
    """Returns the path of messages between one rank and each of the others."""
    gpu, home = cluster.gpu_of(centre), cluster.node_of(centre)
    here, there = ((UP,), (DOWN,)) if is_outward else ((DOWN,), (UP,))
    near: list[int] = []
    far: list[int] = []
    for rank in others:
        if rank != centre:
            (near if cluster.node_of(rank) == home else far).append(cluster.gpu_of(rank))
    groups = []
    if near:
        groups.append(LinkGroup(Tier.LOCAL, [link(Tier.LOCAL, gpu)], here, True))
        groups.append(LinkGroup(Tier.LOCAL, _links(Tier.LOCAL, near), there, True, 1 / len(near)))
    if far:
        groups += _links_to_leaves(cluster, [gpu], here)
        groups += _links_to_leaves(cluster, far, there, 1 / len(far))
        near_leaves = set(map(cluster.leaf_of, cluster.nics_of(gpu)))
        if far_leaves := set(map(cluster.leaf_of, _nics(cluster, far))) - near_leaves:
            groups += _uplinks(dict.fromkeys(sorted(near_leaves), 1), here)
            groups += _uplinks(dict.fromkeys(sorted(far_leaves), 1 / len(far_leaves)), there)
    return TrafficPath(groups)


def of_sockets(cluster: Cluster, ranks: Iterable[int]) -> TrafficPath:
    """Returns the path of TCP traffic, which uses each node's first NIC, and none within a node."""
    nodes = dict.fromkeys(map(cluster.node_of, ranks))
    if len(nodes) < 2:
        return TrafficPath([])
    nics = [cluster.nics_in(node)[0] for node in nodes]
    first = LinkGroup(Tier.NIC, _links(Tier.NIC, nics), BOTH, False)
    return TrafficPath([first, *_uplinks_of_ring(cluster, [[nic] for nic in nics], False)])


class GroupPlacement(NamedTuple):
    """How a group is placed on the cluster, as far as that matters for its speed."""

    ranks: int
    nodes: int
    most_per_node: int
    fewest_per_node: int
    nics: int  # that the members use, on the node where they use fewest


def placement_of(cluster: Cluster, ranks: Collection[int]) -> GroupPlacement:
    nodes = _gpus_by_node(cluster, ranks)
    layouts = {tuple(gpu % cluster.gpus_per_node for gpu in gpus) for gpus in nodes}
    counts, nics = list(map(len, layouts)), min(len(_nics(cluster, gpus)) for gpus in layouts)
    return GroupPlacement(len(ranks), len(nodes), max(counts), min(counts), nics)
