import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import reduce_five_times, run

GIB = 1 << 30


def took(step, nodes=1, backend="nccl", **keys):
    cluster = {"gpu": "h100", "nodes": nodes, "gpus_per_node": 8} | keys
    steps = step if isinstance(step, list) else [step]
    result = dryrank.run({"backend": backend, "cluster": cluster, "data": False, "steps": steps})
    assert (result.outcome, result.findings) == ("ok", [])
    return result.virtual_seconds


def bus_bandwidth(kind, nodes, **keys):
    """In GB/s, as nccl-tests counts it."""
    ranks = 8 * nodes
    is_of_shares = kind in ("all_gather", "reduce_scatter", "all_to_all")
    factor = {"all_reduce": 2 * (ranks - 1) / ranks, "broadcast": 1}.get(kind, (ranks - 1) / ranks)
    options = {"bytes": 4 * GIB // (ranks if is_of_shares else 1)}
    return 4 * GIB * factor / took({kind: options}, nodes, **keys) / 1e9


# As published by NVIDIA's engineers and by users of these machines.
@pytest.mark.parametrize(
    ("kind", "nodes", "keys", "published"),
    [
        ("all_reduce", 1, {"gpu": "a100"}, 233),
        ("all_reduce", 1, {}, 480),
        ("all_gather", 1, {}, 370),
        ("all_reduce", 4, {"gpu": "a100"}, 190),
        ("all_reduce", 4, {}, 365),
        ("reduce_scatter", 4, {}, 365),
        ("broadcast", 4, {"gpu": "a100", "nics_per_node": 1}, 24),
        ("all_gather", 2, {"gpu": "a100"}, 177),
        ("all_to_all", 2, {"gpu": "a100"}, 37.8),
    ],
)
def test_large_operations_reach_the_known_bus_bandwidths(kind, nodes, keys, published):
    assert bus_bandwidth(kind, nodes, **keys) == pytest.approx(published, rel=0.1)


def test_latency_grows_with_the_depth_of_a_tree_and_the_length_of_a_ring():
    tree = [took({"all_reduce": {"bytes": 4}}, nodes) for nodes in (2, 8, 32)]
    ring = [took({"all_gather": {"bytes": 4}}, nodes) for nodes in (8, 32)]
    assert tree[2] - tree[1] == pytest.approx(tree[1] - tree[0], rel=0.02)
    assert 3.5 < ring[1] / ring[0] < 4


def test_on_two_nodes_trees_get_past_the_nics_total():
    assert bus_bandwidth("all_reduce", 2, nics_per_node=1) > 1.5 * 50
    assert bus_bandwidth("all_reduce", 4, nics_per_node=1) < 50


def test_pcie_bounds_what_nvlink_would_not():
    assert bus_bandwidth("all_reduce", 1, gpu="a100-pcie") < 31
    assert bus_bandwidth("all_gather", 4, gpu="a100", nic="800Gbps") <= 8 * 31


def test_a_message_between_nodes_has_one_nic_and_within_one_has_nvlink():
    def message(to):
        send = {"send": {"bytes": GIB, "dst": to, "ranks": 0}}
        return GIB / took([send, {"recv": {"bytes": GIB, "src": 0, "ranks": to}}], 2) / 1e9

    assert 38 < message(8) < 50
    assert 280 < message(1) < 450


def test_oversubscription_slows_all_to_all_and_spares_a_ring():
    shape = {"nodes_per_leaf": 4}
    for kind, slowdown in ("all_to_all", 4 * 4 / 7), ("all_gather", 1):
        full, thin = (bus_bandwidth(kind, 8, **shape, oversubscription=it) for it in (1, "4:1"))
        assert full / thin == pytest.approx(slowdown, rel=0.05)


def test_an_uneven_all_to_all_waits_for_its_busiest_rank():
    def to_one(busy):
        splits = [int(rank == busy) for rank in range(8)]
        return took({"all_to_all_single": {"bytes": GIB, "input_split_sizes": splits}})

    assert to_one(0) == to_one(5) == pytest.approx(7 * GIB / 340e9, rel=0.05)


def test_gloo_keeps_its_times_on_a_cluster_until_it_is_fitted():
    plain = run(reduce_five_times, 4, nodes=2)
    assert (
        run(reduce_five_times, 4, cluster={"machine": "dgx-a100", "nodes": 2}).digest
        == plain.digest
    )
    fit = {"backend": "gloo", "launch": "1ms", "local_latency": "2ms", "local_bandwidth": "1GB/s"}
    fitted = run(reduce_five_times, 4, cluster={"fit": fit}).trace["calls"][0]
    assert fitted["ended"] - fitted["posted"] == pytest.approx(0.001 + 6 * 0.002, rel=1e-3)


def test_the_size_of_a_pickled_object_takes_no_time():
    def share(rank, size):
        torch.cuda.set_device(rank)
        dist.broadcast_object_list(["x" * size])

    small, large = (run(share, backend="nccl", cluster="dgx-h100", args=[it]) for it in (1, 10**6))
    assert small.virtual_seconds == large.virtual_seconds > 0


@pytest.mark.parametrize("keys", [{"gpu": "mi300x"}, {"nic": "0Gbps"}, {"nic": "1e999Gbps"}])
def test_hardware_that_cannot_be_timed_is_taken_for_the_usual_with_a_notice(keys):
    cluster, steps = {"nodes": 2, "gpus_per_node": 1}, [{"all_reduce": {"bytes": 4096}}]
    usual, odd = (
        dryrank.run({"backend": "nccl", "cluster": it, "data": False, "steps": steps})
        for it in (cluster, cluster | keys)
    )
    assert (odd.virtual_seconds, usual.notices) == (usual.virtual_seconds, [])
    assert "it is timed as" in odd.notices[0]


@pytest.mark.slow
def test_a_run_on_a_cluster_needs_no_networkx_and_one_without_no_cost_model():
    code = """if True:
        import sys, dryrank
        steps = {"world": 2, "backend": "nccl", "data": False, "steps": ["all_reduce"]}
        assert dryrank.run(steps).passed and "emulator.network.costs" not in sys.modules
        assert dryrank.run(steps, cluster="dgx-h100").passed and "networkx" not in sys.modules
    """
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
