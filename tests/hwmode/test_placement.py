import pytest

from dryrank import MachineError
from emulator.errors import Skipped
from emulator.model.job import Function, Isolation, Job
from hwmode.launch.placement import place_ranks
from hwmode.protocol import WorkerInfo
from hwmode.ucc import library


def placed(backend, world, gpus, machines=1, each=4, nodes=1, share=False):
    job = Job(Function(print), world, Isolation.PROCESS, nodes, backend=backend)
    names = tuple(f"GPU-{index}" for index in range(gpus))
    workers = [
        WorkerInfo(at, at // each, names, ("gloo", "nccl"), "2.13") for at in range(machines * each)
    ]
    return place_ranks(job, workers, share)


def variable(places, name):
    return [placement.variables.get(name) for placement in places]


def test_each_nccl_rank_gets_its_own_gpu_and_gloo_ranks_get_none():
    assert [placement.gpu for placement in placed("nccl", 3, gpus=4)] == [0, 1, 2]
    assert [placement.gpu for placement in placed("gloo", 3, gpus=4)] == [None] * 3


def test_nodes_on_one_machine_each_see_their_own_gpus():
    places = placed("nccl", 4, gpus=4, nodes=2)
    assert [placement.gpu for placement in places] == [0, 1, 0, 1]
    assert variable(places, "CUDA_VISIBLE_DEVICES") == ["GPU-0,GPU-1"] * 2 + ["GPU-2,GPU-3"] * 2


def test_a_small_job_spreads_over_all_machines():
    places = placed("nccl", 4, gpus=2, machines=2)
    assert [placement.worker.rank for placement in places] == [0, 1, 4, 5]
    assert variable(places, "LOCAL_RANK") == ["0", "1", "0", "1"]
    assert all("GLOO_SOCKET_IFNAME" not in placement.defaults for placement in places)


def test_ranks_that_share_a_gpu_pose_as_hosts_of_their_own():
    places = placed("nccl", 3, gpus=2, share=True)
    assert variable(places, "CUDA_VISIBLE_DEVICES") == ["GPU-0", "GPU-1", "GPU-0"]
    assert len(set(variable(places, "NCCL_HOSTID"))) == 3
    assert {(placement.gpu, placement.variables["LOCAL_RANK"]) for placement in places} == {
        (0, "0")
    }


@pytest.mark.parametrize(
    ("backend", "gpus", "share", "message"),
    [
        (
            "nccl",
            2,
            False,
            "4 ranks on nccl need as many GPUs, and this machine has 2; --share-gpus",
        ),
        ("nccl", 0, True, "this machine has none$"),
        ("ucc", 4, False, "torch 2.13 has no ucc backend, and DRYRANK_UCC leads to no"),
    ],
)
def test_what_is_missing_is_named(backend, gpus, share, message, monkeypatch, tmp_path):
    monkeypatch.setenv("DRYRANK_UCC", str(tmp_path))
    with pytest.raises(MachineError, match=message):
        placed(backend, 4, gpus, share=share)


def test_ranks_on_the_own_ucc_group_see_no_gpu(monkeypatch):
    monkeypatch.setattr(library, "lack", lambda: None)
    places = placed("ucc", 4, gpus=2, share=True)
    assert [placement.gpu for placement in places] == [None] * 4
    assert variable(places, "CUDA_VISIBLE_DEVICES") == [""] * 4


def test_a_job_for_another_number_of_nodes_is_skipped():
    with pytest.raises(Skipped, match="the run is for 4 nodes, and torchrun has 2"):
        placed("gloo", 4, gpus=0, machines=2, nodes=4)
