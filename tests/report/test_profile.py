"""The report on memory and step time, the limit of steps, and what `expect` says of them."""

import json
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dryrank
from tests import running
from tests.running import verdict

GIB = 1 << 30
WIDTH = 1 << 14  # a layer has 1 GiB


def run(program, world=2, **options):
    usual = {"backend": "nccl", "data": False, "max_steps": 2, "cluster": "dgx-h100"}
    return running.run(program, world, **usual | options)


def train(rank, rows=8, late=None):
    layer = nn.Linear(WIDTH, WIDTH, bias=False).cuda()
    optimizer = torch.optim.SGD(layer.parameters(), momentum=0.9, foreach=False)
    while True:
        batch = torch.ones(rows * (8 if rank == late else 1), WIDTH, device="cuda")
        layer(batch).sum().backward()
        dist.all_reduce(layer.weight.grad)
        optimizer.step()
        optimizer.zero_grad()


def test_the_peak_is_divided_by_what_holds_it():
    (kind,) = run(train, args=[WIDTH]).profile.memory
    assert (kind.ranks, kind.capacity) == ([[0, 1, 1]], 80 * GIB)
    assert (kind.parameters, kind.gradients, kind.optimizer_state) == (GIB, GIB, GIB)
    assert GIB <= kind.activations <= 2.01 * GIB
    assert max(kind.history) == kind.peak <= kind.reserved


def test_a_step_is_divided_into_compute_communication_and_waiting():
    profile = run(train, 4, args=[256, 2]).profile
    kinds = {str(kind.ranks): kind for kind in profile.steps}
    late, others = kinds.pop("[[2, 2, 1]]"), kinds.popitem()[1]
    assert not kinds
    assert late.seconds == pytest.approx(others.seconds, rel=0.01)
    assert late.waiting == 0
    assert others.waiting == pytest.approx(late.compute - others.compute, rel=0.01)
    assert late.communication == others.communication == pytest.approx(1.5 * GIB / 366e9, rel=0.3)
    assert profile.slowest[0].startswith("rank 2; ")
    assert profile.slowest[1].startswith("all_reduce on the default group, within node0: ")


def test_a_throttled_part_is_named():
    throttle = {"throttle": {"nic": "node1/nic0", "to": "10Gbps"}}
    cluster = {"machine": "dgx-h100", "nodes": 2, "gpus_per_node": 1, "nics_per_node": 1}
    (slowest,) = run(train, cluster=cluster, faults=[throttle]).profile.slowest
    assert "between 2 nodes" in slowest
    assert slowest.endswith("slowed by node1/nic0")


def test_communication_that_compute_hides_is_not_exposed():
    def program(rank):
        weight = nn.Parameter(torch.ones(WIDTH, WIDTH, device="cuda"))
        optimizer = torch.optim.SGD([weight])
        while True:
            work = dist.all_reduce(torch.empty(1 << 24, device="cuda"), async_op=True)
            weight.detach() @ weight.detach()
            work.wait()
            optimizer.step()

    (step,) = run(program).profile.steps
    assert step.communication == 0
    assert step.compute == step.seconds > 0.1


def test_the_report_the_file_and_the_page_show_it(tmp_path, command):
    result = run(train, args=[WIDTH])
    assert "peak memory, GiB" in str(result)
    assert "exposed communication" in str(result)
    result.save(tmp_path / "result.json")
    assert json.loads((tmp_path / "result.json").read_text())["profile"]["steps"][0]["number"] == 2
    command("report", tmp_path / "result.json", "--html", tmp_path / "page.html")
    assert '<polyline class="kind1" points="0.0,' in (tmp_path / "page.html").read_text()


def test_running_out_of_memory_shows_what_was_held():
    result = run(train, gpu_memory="2.5GiB")
    assert result.findings[0].code == "out-of-memory"
    assert (result.profile.memory[0].parameters, result.profile.memory[0].gradients) == (GIB, GIB)


@pytest.mark.parametrize("limit", [1, 3])
def test_ranks_end_after_the_last_update_of_their_last_step(limit):
    def program(rank):
        optimizers = [torch.optim.SGD([nn.Parameter(torch.ones(1))]) for _ in range(2)]
        try:
            while True:
                for optimizer in optimizers:
                    dist.barrier()
                    optimizer.step()
        finally:
            print("cleaned up")

    result = run(program, backend="gloo", data=True, max_steps=limit)
    assert (result.outcome, result.count("barrier", rank=0)) == ("ok", 2 * limit)
    assert result.ranks[0].stdout == "cleaned up\n"


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_rank_that_the_limit_has_ended_is_not_blamed(backend):
    def program(rank):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
        for _ in range(5):
            dist.barrier()
            if rank:
                optimizer.step()

    assert verdict(run(program, backend=backend, data=True)) == ("undecided", "step-limit", [])


def test_a_mistake_before_the_limit_is_found():
    def program(rank):
        dist.all_reduce(torch.ones(2 + (rank == 1), device="cuda"))
        train(rank)

    assert verdict(run(program, 3)) == ("mismatch", "size-mismatch", [1])


def sleep_in_steps(rank):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(GIB, device="cuda"))])
    while True:
        time.sleep(2)
        optimizer.step()


@pytest.mark.parametrize(
    ("expect", "unmet"),
    [
        ({"peak_memory": {"max": "5GiB"}, "step_time": {"min": "1s", "max": "3s"}}, []),
        ({"peak_memory": {"max": "3GiB"}}, ["ranks 0-1 used 4.00 GiB, more than 3.00 GiB"]),
        (
            {"ranks": {1: {"step_time": {"max": "1s"}}}},
            ["rank 1 made step 2 in 2 s, more than 1 s"],
        ),
    ],
)
def test_expect_bounds_memory_and_step_time(expect, unmet):
    entry = f"{__file__}:sleep_in_steps"
    keys = {"world": 2, "backend": "nccl", "entry": entry, "data": False, "max_steps": 2}
    result = dryrank.run(keys | {"expect": expect})
    assert [text.rpartition(": ")[2] for text in result.unmet] == unmet
