"""The cluster as a networkx graph, whose vertices have the names that faults use."""

from __future__ import annotations

from collections.abc import Iterable

import networkx as nx

from emulator.network.cluster import Cluster, Tier, link


def graph_of(cluster: Cluster, nodes: Iterable[int] | None = None) -> nx.Graph[str]:
    """Returns the whole graph, or the part with these nodes, their leaves and the spines."""
    graph: nx.Graph[str] = nx.Graph()
    leaves: set[int] = set()
    for node in range(cluster.nodes) if nodes is None else nodes:
        _add_node(graph, cluster, node)
        leaves.update(map(cluster.leaf_of, cluster.nics_in(node)))
    spines = [f"spine{spine}" for spine in range(cluster.spines_in_use)]
    graph.add_nodes_from(spines, kind="spine")
    rate = cluster.nic * cluster.uplink_capacity / cluster.spines
    for leaf in sorted(leaves):
        for spine in spines:
            _add_link(graph, f"leaf{leaf}", spine, "network", rate, link(Tier.UPLINK, leaf))
    return graph


def _add_node(graph: nx.Graph[str], cluster: Cluster, node: int) -> None:
    switch, timing = f"node{node}/{cluster.local_switch}", cluster.timing
    local = "nvlink" if timing.has_nvlink else "pcie"
    graph.add_node(switch, kind=cluster.local_switch)
    for gpu in cluster.gpus_in(node):
        name, ranks = cluster.gpu_name(gpu), cluster.ranks_on(range(gpu, gpu + 1))
        graph.add_node(name, kind="gpu", rank=next(iter(ranks), None))
        _add_link(graph, name, switch, local, timing.local_bandwidth, link(Tier.LOCAL, gpu))
        for nic in cluster.nics_of(gpu):
            source = name if timing.has_nvlink else switch
            rate = min(timing.pcie, cluster.nic)
            number = cluster.pcie_link(gpu, nic)
            _add_link(graph, source, cluster.nic_name(nic), "pcie", rate, number)
    for nic in cluster.nics_in(node):
        name, leaf = cluster.nic_name(nic), f"leaf{cluster.leaf_of(nic)}"
        graph.add_nodes_from([(name, {"kind": "nic"}), (leaf, {"kind": "leaf"})])
        _add_link(graph, name, leaf, "network", cluster.nic, link(Tier.NIC, nic))


def _add_link(
    graph: nx.Graph[str], one: str, other: str, kind: str, rate: float, number: int
) -> None:
    graph.add_edge(one, other, kind=kind, bandwidth=rate * 1e9, link=number)
