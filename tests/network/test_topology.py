import itertools

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dryrank
from emulator.network import hardware, part_names, parts, paths
from emulator.network.cluster import Tier, tier_of
from emulator.network.graph import graph_of
from emulator.scenario.cluster import build

SHAPES = st.fixed_dictionaries(
    {
        "gpu": st.sampled_from(["h100", "a100-pcie"]),
        "nodes": st.integers(1, 5),
        "gpus_per_node": st.integers(1, 4),
        "nics_per_node": st.integers(1, 6),
        "nodes_per_leaf": st.integers(1, 3),
        "rails": st.booleans(),
        "spines": st.integers(1, 2),
    }
)


def cluster_of(keys):
    return build(keys, keys["nodes"] * keys["gpus_per_node"], keys["nodes"])


def searched(cluster, graph, source, target):
    """The links of all the shortest paths between two ranks. Nothing is forwarded by a GPU."""
    ends = [cluster.gpu_name(cluster.gpu_of(rank)) for rank in (source, target)]
    if cluster.node_of(source) == cluster.node_of(target):
        kinds = {cluster.local_switch}
        ways = nx.all_shortest_paths(
            nx.subgraph_view(
                graph, filter_node=lambda it: it in ends or graph.nodes[it]["kind"] in kinds
            ),
            *ends,
        )
    else:
        nics = [cluster.nics_of(cluster.gpu_of(rank)) for rank in (source, target)]
        own = {*ends, *(cluster.nic_name(nic) for each in nics for nic in each)}
        own |= {f"node{cluster.node_of(rank)}/pcie" for rank in (source, target)}
        ways = nx.all_shortest_paths(
            nx.subgraph_view(graph, filter_node=lambda it: it in own or "/" not in it), *ends
        )
    return {graph.edges[hop]["link"] for way in ways for hop in itertools.pairwise(way)}


@settings(max_examples=30)
@given(SHAPES)
def test_a_message_takes_the_shortest_way_through_the_graph(keys):
    keys["nics_per_node"] = min(keys["nics_per_node"], keys["gpus_per_node"])
    cluster = cluster_of(keys)
    graph, world = graph_of(cluster), cluster.nodes * cluster.ranks_per_node
    for source, target in itertools.permutations(range(0, world, max(world // 5, 1)), 2):
        found = paths.star(cluster, source, [target], is_outward=True).links()
        assert found == searched(cluster, graph, source, target)


@settings(max_examples=30)
@given(SHAPES)
def test_a_group_of_all_uses_every_link_below_the_leaves(keys):
    cluster = cluster_of(keys | {"nodes": keys["nodes"] + 1, "gpus_per_node": 3})
    graph = graph_of(cluster)
    used = paths.among(cluster, range(cluster.nodes * 3)).links()
    there_are = {link for *_, link in graph.edges(data="link")}
    assert used <= there_are
    assert {tier_of(link)[0] for link in there_are - used} <= {Tier.UPLINK}
    assert nx.is_connected(graph)


@settings(max_examples=30)
@given(SHAPES)
def test_a_nic_is_in_front_of_just_the_ranks_that_use_it(keys):
    cluster = cluster_of(keys)
    ranks = range(cluster.nodes * cluster.ranks_per_node)
    for nic in range(cluster.nodes * cluster.nics_per_node):
        users = tuple(rank for rank in ranks if nic in cluster.nics_of(cluster.gpu_of(rank)))
        assert part_names.named_nic(cluster, cluster.nic_name(nic)).ranks == users


def test_a_group_on_one_rail_stays_off_the_spines():
    cluster = cluster_of({"nodes": 4, "gpus_per_node": 8})
    spine = parts.spine(cluster, 0).links
    assert not paths.among(cluster, range(3, 32, 8)).through(spine)
    assert not paths.among(cluster, range(32)).through(spine)
    assert paths.among(cluster, [0, 9]).through(spine)


@pytest.mark.parametrize("name", hardware.MACHINES)
def test_a_preset_has_its_gpus_and_nics(name):
    graph, keys = dryrank.cluster_graph({"machine": name, "nodes": 2}), hardware.MACHINES[name]
    kinds = [kind for _, kind in graph.nodes(data="kind")]
    assert (kinds.count("gpu"), kinds.count("nic")) == (16, 2 * keys["nics_per_node"])
    assert graph.nodes["node1/gpu2"]["rank"] == 10
    assert graph.edges["node0/nic0", "leaf0"]["bandwidth"] * 8 == int(keys["nic"][:3]) * 1e9
    assert ("node0/pcie" in graph) == name.startswith("pcie")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("H100", "h100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("A100-SXM4-40GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("h100_pcie", "h100-pcie"),
        ("Tesla V100-PCIE-16GB", None),
        ("MI300X", None),
    ],
)
def test_a_gpu_is_known_by_its_products_name(name, kind):
    assert hardware.kind_of_gpu(name) == kind
