import json
import os

import pytest
import torch.distributed as dist

import dryrank
from tests.running import run

STEPS = {"backend": "nccl", "data": False, "steps": [{"all_reduce": {"bytes": "1GiB"}}]}


def layout(rank):
    return dist.get_world_size(), int(os.environ["GROUP_WORLD_SIZE"])


@pytest.mark.parametrize(
    ("cluster", "given", "expected"),
    [
        ("DGX H100", {}, (8, 1)),
        ("dgx-a100", {"world": 2}, (2, 1)),
        ("{machine: h100, gpus_per_node: 2}", {"world": 6}, (6, 3)),
        ({"gpus_per_node": 2}, {"nodes": 2}, (4, 2)),
        ({"gpu": "a100"}, {}, (4, 1)),
        ("nodes: 3", {}, (3, 3)),
    ],
)
def test_a_function_is_spread_over_the_cluster(cluster, given, expected):
    assert dryrank.run(layout, backend="gloo", cluster=cluster, **given).values[0] == expected


@pytest.mark.ranks(4, backend="gloo", cluster={"nodes": 2})
def test_the_marker_takes_a_cluster(rank):
    assert layout(rank) == (4, 2)


def test_a_machine_changes_a_scenarios_hardware_and_leaves_its_size():
    own = STEPS | {"cluster": {"gpu": "h100", "nodes": 3, "gpus_per_node": 2}}
    same = {"gpu": "a100", "nodes": 3, "gpus_per_node": 2, "nics_per_node": 8, "nic": "25GB/s"}
    changed = dryrank.run(own, cluster="dgx-a100")
    assert (
        changed.digest == dryrank.run(STEPS | {"cluster": same}).digest != dryrank.run(own).digest
    )


def test_a_machines_file_lies_beside_the_scenario(script, tmp_path):
    script("gpus_per_node: 1\nfit: {network_bandwidth: 1GB/s}\n", "mine.yaml")

    def took(**keys):
        cluster = {"machine": "mine.yaml", "nodes": 2} | keys
        script(json.dumps(STEPS | {"cluster": cluster}), "job.json")
        return dryrank.run(tmp_path / "job.json").virtual_seconds

    assert took() == pytest.approx(2**30 / 1e9, rel=0.01)
    assert took(nic="80Gb/s") == pytest.approx(2**30 / 9.5e9, rel=0.01)


def test_the_command_counts_ranks_for_each_node(command, script, tmp_path):
    script(json.dumps(STEPS), "job.json")
    flags = "-n", 2, "--cluster", "{gpu: a100, nodes: 3}", "--json", "out.json"
    assert command("run", *flags, "job.json")[0] == 0
    assert len(json.loads((tmp_path / "out.json").read_text())["ranks"]) == 6


def test_a_replay_keeps_the_cluster(tmp_path):
    keys = {"backend": "nccl", "world": 2, "steps": ["all_reduce"]}
    options = {
        "cluster": "{machine: aws-p4d, nodes: 2}",
        "faults": ["cut: {nic: node1/nic0, at: 0}"],
    }
    dryrank.explore(keys, **options, runs=1, workers=1, save=tmp_path / "cut.json")
    again = dryrank.replay(tmp_path / "cut.json")
    assert (again.findings[0].message.split()[0], again.notices) == ("node1/nic0", [])


@pytest.mark.parametrize(
    ("cluster", "cause"),
    [
        ("dgx-h10", "did you mean 'dgx-h100'?"),
        ("gone.yaml", "gone.yaml: no such file"),
        ("newer.yaml", "newer.yaml:2: version: this dryrank reads version 1"),
        ("loop.yaml", "loop.yaml:1: machine: a machine's file cannot name another"),
        ({"fabric": "myrinet"}, "unknown fabric"),
        ({"oversubscription": "1:2"}, "a ratio such as 2:1"),
        ({"nic": "50gb/s"}, "a rate such as 400Gbps or 50GB/s"),
        ({"fit": {"local_bandwidth": "0GB/s"}}, "a rate above 0"),
        ({"gpus_per_node": 1}, "2 ranks do not fit"),
        ([1], "expected text"),
    ],
)
def test_a_bad_cluster_is_refused(cluster, cause, script):
    script("gpu: h100\nversion: 2\n", "newer.yaml")
    script("machine: loop.yaml\n", "loop.yaml")
    with pytest.raises(dryrank.InputError) as error:
        run(layout, cluster=cluster)
    assert cause in str(error.value)
