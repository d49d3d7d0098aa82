"""The parts of a cluster that can fail: the links of each, and the ranks that depend on it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from emulator.network.cluster import Cluster, Tier, link, tier_of


class ClusterPart(NamedTuple):
    name: str
    links: frozenset[int]
    ranks: tuple[int, ...]  # those that are behind the part; none is behind a spine
    rate: float  # of each of its links


def _with_nics(cluster: Cluster, name: str, nics: Iterable[int], *more_links: int) -> ClusterPart:
    links = frozenset([*(link(Tier.NIC, nic) for nic in nics), *more_links])
    ranks = {rank for nic in nics for rank in cluster.ranks_on(cluster.gpus_of(nic))}
    return ClusterPart(name, links, tuple(sorted(ranks)), cluster.nic)


def nic(cluster: Cluster, number: int) -> ClusterPart:
    return _with_nics(cluster, cluster.nic_name(number), [number])


def node(cluster: Cluster, number: int) -> ClusterPart:
    """Returns a node as the others see it: its NICs, without the links inside it."""
    return _with_nics(cluster, f"node{number}", cluster.nics_in(number))


def leaf(cluster: Cluster, number: int) -> ClusterPart:
    uplink = link(Tier.UPLINK, number)
    return _with_nics(cluster, f"leaf{number}", cluster.nics_under(number), uplink)


def spine(cluster: Cluster, number: int) -> ClusterPart:
    links = frozenset(link(Tier.UPLINK, index) for index in range(cluster.leaves))
    return ClusterPart(f"spine{number}", links, (), cluster.nic)


def local_switch(cluster: Cluster, node: int) -> ClusterPart:
    gpus, name = cluster.gpus_in(node), f"node{node}/{cluster.local_switch}"
    links = frozenset(link(Tier.LOCAL, gpu) for gpu in gpus)
    return ClusterPart(name, links, tuple(cluster.ranks_on(gpus)), cluster.timing.local_bandwidth)


def owners_of(cluster: Cluster, links: Collection[int]) -> Iterator[ClusterPart]:
    """Yields the NICs, nodes and switches that these links belong to."""
    by_tier: dict[Tier, list[int]] = {tier: [] for tier in Tier}
    for tier, index in map(tier_of, sorted(links)):
        by_tier[tier].append(index)
    nics, gpus = by_tier[Tier.NIC], by_tier[Tier.LOCAL]
    for number in nics:
        yield nic(cluster, number)
    if cluster.nics_per_node > 1:
        for number in sorted({index // cluster.nics_per_node for index in nics}):
            yield node(cluster, number)
    for number in sorted({gpu // cluster.gpus_per_node for gpu in gpus}):
        yield local_switch(cluster, number)
    for number in sorted(set(map(cluster.leaf_of, nics))):
        yield leaf(cluster, number)
    if by_tier[Tier.UPLINK]:
        yield spine(cluster, 0)._replace(name="the spines")


def serving_only(cluster: Cluster, ranks: Collection[int]) -> ClusterPart | None:
    """Returns the part that exactly these ranks are behind, if there is one."""
    first = min(ranks)
    first_nic = cluster.nics_of(cluster.gpu_of(first))[0]
    candidates = (
        node(cluster, cluster.node_of(first)),
        nic(cluster, first_nic),
        leaf(cluster, cluster.leaf_of(first_nic)),
    )
    return next((part for part in candidates if set(part.ranks) == set(ranks)), None)
