"""The cluster as a networkx graph, whose vertices have the names that faults use."""

from __future__ import annotations

from collections.abc import Iterable

import networkx as nx

from emulator.network.cluster import Cluster, Tier, link
from emulator.network.parts import gpu_name, nic_name


def graph_of(cluster: Cluster, nodes: Iterable[int] | None = None) -> nx.Graph[str]:
    """Of all nodes, or of these with their leaves and the spines."""
    graph: nx.Graph[str] = nx.Graph()
    leaves: set[int] = set()
    for node in range(cluster.nodes) if nodes is None else nodes:
        _add_node(graph, cluster, node)
        leaves.update(map(cluster.leaf_of, cluster.nics_in(node)))
    spines = [f"spine{spine}" for spine in range(cluster.spines * (cluster.leaves > 1))]
    graph.add_nodes_from(spines, kind="spine")
    rate = cluster.nic * cluster.uplink_capacity / cluster.spines
    for leaf in sorted(leaves):
        for spine in spines:
            _join(graph, f"leaf{leaf}", spine, "network", rate, link(Tier.UPLINK, leaf))
    return graph


def _add_node(graph: nx.Graph[str], cluster: Cluster, node: int) -> None:
    hub, timing = f"node{node}/{cluster.hub}", cluster.timing
    local = "nvlink" if timing.has_nvlink else "pcie"
    graph.add_node(hub, kind=cluster.hub)
    for gpu in cluster.gpus_in(node):
        name, ranks = gpu_name(cluster, gpu), cluster.ranks_on(range(gpu, gpu + 1))
        graph.add_node(name, kind="gpu", rank=next(iter(ranks), None))
        _join(graph, name, hub, local, timing.local_bandwidth, link(Tier.LOCAL, gpu))
        for nic in cluster.nics_of(gpu):
            source = name if timing.has_nvlink else hub
            rate = min(timing.feed, cluster.nic)
            _join(graph, source, nic_name(cluster, nic), "pcie", rate, cluster.feed(gpu, nic))
    for nic in cluster.nics_in(node):
        name, leaf = nic_name(cluster, nic), f"leaf{cluster.leaf_of(nic)}"
        graph.add_nodes_from([(name, {"kind": "nic"}), (leaf, {"kind": "leaf"})])
        _join(graph, name, leaf, "network", cluster.nic, link(Tier.NIC, nic))


def _join(graph: nx.Graph[str], one: str, other: str, kind: str, rate: float, number: int) -> None:
    graph.add_edge(one, other, kind=kind, bandwidth=rate * 1e9, link=number)
