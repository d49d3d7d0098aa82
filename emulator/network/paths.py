"""Which links an operation's traffic crosses. It follows from the structure, with no search."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from emulator.network.cluster import Cluster, Tier, link

UP, DOWN = 0, 1  # away from the GPU, and towards it
BOTH = UP, DOWN


class Stretch(NamedTuple):
    """Links of one tier that an operation loads alike."""

    tier: Tier
    links: Sequence[int]
    directions: tuple[int, ...]
    is_local: bool  # whether their load follows the bytes within nodes, or those between
    weight: float = 1  # of the load on the busiest
    connections: float = 1  # on each; only an uplink has several


class Path:
    def __init__(self, stretches: Iterable[Stretch]) -> None:
        self.stretches = [stretch for stretch in stretches if stretch.links]

    def links(self) -> set[int]:
        return {number for stretch in self.stretches for number in stretch.links}

    def through(self, links: frozenset[int]) -> list[Stretch]:
        return [stretch for stretch in self.stretches if not links.isdisjoint(stretch.links)]


def _by_node(cluster: Cluster, ranks: Iterable[int]) -> list[list[int]]:
    """Their GPUs."""
    found: defaultdict[int, list[int]] = defaultdict(list)
    for gpu in map(cluster.gpu_of, ranks):
        found[gpu // cluster.gpus_per_node if cluster.nodes > 1 else 0].append(gpu)
    return list(found.values())


def _links(tier: Tier, indices: Iterable[int]) -> list[int]:
    return [link(tier, index) for index in indices]


def _nics(cluster: Cluster, gpus: Iterable[int]) -> list[int]:
    return sorted({nic for gpu in gpus for nic in cluster.nics_of(gpu)})


def _to_the_leaves(
    cluster: Cluster, gpus: Sequence[int], directions: tuple[int, ...], weight: float = 1
) -> list[Stretch]:
    feeds = {cluster.feed(gpu, nic) for gpu in gpus for nic in cluster.nics_of(gpu)}
    timing, nics = cluster.timing, _links(Tier.NIC, _nics(cluster, gpus))
    # Without NVLink, a GPU's one link carries what goes to the network too.
    own = [] if timing.has_nvlink else _links(Tier.LOCAL, gpus)
    filled = min(timing.network_bandwidth / timing.local_bandwidth, 1)
    return [
        Stretch(Tier.LOCAL, own, directions, False, weight * filled),
        Stretch(Tier.FEED, sorted(feeds), directions, False, weight),
        Stretch(Tier.NIC, nics, directions, False, weight),
    ]


def _uplinks(connections: dict[int, float], directions: tuple[int, ...]) -> list[Stretch]:
    alike: defaultdict[float, list[int]] = defaultdict(list)
    for leaf, count in connections.items():
        alike[count].append(leaf)
    return [
        Stretch(Tier.UPLINK, _links(Tier.UPLINK, leaves), directions, False, connections=count)
        for count, leaves in alike.items()
    ]


def _round_the_nodes(cluster: Cluster, nics: list[list[int]], is_all_to_all: bool) -> list[Stretch]:
    """A node's kth NIC sends to the next node's kth, and so keeps to its rail where it can."""
    leaves = [[cluster.leaf_of(nic) for nic in own] for own in nics]
    leaving: Counter[int] = Counter()
    coming: Counter[int] = Counter()
    for sources, targets in zip(leaves, [*leaves[1:], leaves[0]], strict=True):
        for k in range(max(len(sources), len(targets)) if sources != targets else 0):
            if (source := sources[k % len(sources)]) != (target := targets[k % len(targets)]):
                leaving[source] += 1
                coming[target] += 1
    connections: dict[int, float] = dict(leaving | coming)
    if is_all_to_all:
        attached = Counter(leaf for own in leaves for leaf in own)
        near = Counter(leaf for own in leaves for leaf in set(own))
        for leaf, count in connections.items():
            afar = (len(leaves) - near[leaf]) / (len(leaves) - 1)
            connections[leaf] = max(attached[leaf] * afar, count)
    return _uplinks(connections, BOTH)


def among(cluster: Cluster, ranks: Collection[int], is_all_to_all: bool = False) -> Path:
    """Of NCCL's rings and trees, which use the NICs of all the members."""
    nodes = _by_node(cluster, ranks)
    neighbours = [gpu for gpus in nodes if len(gpus) > 1 for gpu in gpus]
    stretches = [Stretch(Tier.LOCAL, _links(Tier.LOCAL, neighbours), BOTH, True)]
    if len(nodes) > 1:
        alone = [gpus[0] for gpus in nodes if len(gpus) == 1]
        stretches += _to_the_leaves(cluster, alone, BOTH)
        stretches += _to_the_leaves(cluster, neighbours, BOTH)[1:]
        stretches += _round_the_nodes(cluster, [_nics(cluster, it) for it in nodes], is_all_to_all)
    return Path(stretches)


def star(cluster: Cluster, centre: int, others: Iterable[int], is_outward: bool) -> Path:
    """Of messages between one rank and each of the others."""
    gpu, home = cluster.gpu_of(centre), cluster.node_of(centre)
    here, there = ((UP,), (DOWN,)) if is_outward else ((DOWN,), (UP,))
    near: list[int] = []
    far: list[int] = []
    for rank in others:
        if rank != centre:
            (near if cluster.node_of(rank) == home else far).append(cluster.gpu_of(rank))
    stretches = []
    if near:
        stretches.append(Stretch(Tier.LOCAL, [link(Tier.LOCAL, gpu)], here, True))
        stretches.append(Stretch(Tier.LOCAL, _links(Tier.LOCAL, near), there, True, 1 / len(near)))
    if far:
        stretches += _to_the_leaves(cluster, [gpu], here)
        stretches += _to_the_leaves(cluster, far, there, 1 / len(far))
        own = set(map(cluster.leaf_of, cluster.nics_of(gpu)))
        if theirs := set(map(cluster.leaf_of, _nics(cluster, far))) - own:
            stretches += _uplinks(dict.fromkeys(sorted(own), 1), here)
            stretches += _uplinks(dict.fromkeys(sorted(theirs), min(1 / len(theirs), 1)), there)
    return Path(stretches)


def of_sockets(cluster: Cluster, ranks: Iterable[int]) -> Path:
    """Gloo uses one interface, the node's first, and none within a node."""
    nodes = dict.fromkeys(map(cluster.node_of, ranks))
    if len(nodes) < 2:
        return Path([])
    nics = [cluster.nics_in(node)[0] for node in nodes]
    first = Stretch(Tier.NIC, _links(Tier.NIC, nics), BOTH, False)
    return Path([first, *_round_the_nodes(cluster, [[nic] for nic in nics], False)])


class Spread(NamedTuple):
    """How a group lies on the cluster, as far as that matters for its speed."""

    ranks: int
    nodes: int
    most: int  # ranks on one node
    fewest: int
    nics: int  # of the node that has fewest


def spread_of(cluster: Cluster, ranks: Collection[int]) -> Spread:
    nodes = _by_node(cluster, ranks)
    layouts = {tuple(gpu % cluster.gpus_per_node for gpu in gpus) for gpus in nodes}
    counts, nics = list(map(len, layouts)), min(len(_nics(cluster, gpus)) for gpus in layouts)
    return Spread(len(ranks), len(nodes), max(counts), min(counts), nics)
