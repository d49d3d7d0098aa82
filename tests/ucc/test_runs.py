"""Whole runs on the real library: scenarios, training, and what dryrank's own group lacks."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import dryrank
from emulator.errors import MachineError
from hwmode.ucc import out_of_band, team
from tests.running import error_of
from tests.test_docs import ROOT
from tests.ucc.both_modes import both_modes

QUICK = [
    "deadlocks/groups_in_another_order.yaml",
    "mismatches/ragged_batch.yaml",
    "network/dead_cable.yaml",
    "restarts/killed_while_recovering.yaml",
    "stalls/pause_outlasts_the_timeout.yaml",
    "training/ddp_with_a_straggler.yaml",
    "ucc/first_call_is_a_message.yaml",
]
own_group = pytest.mark.skipif(dist.is_ucc_available(), reason="this torch has its own group")


@pytest.mark.parametrize(
    "names", [QUICK, pytest.param([""], marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_the_ready_scenarios_agree(command, names):
    targets = [str(ROOT / "scenarios" / name) for name in names]
    status, out, err = command("compare", "--backend", "ucc", *targets)
    assert status == 0, out + err


def test_a_truncation_excuses_only_the_ranks_that_it_reaches(command, script):
    program = """
        import contextlib, os, torch, torch.distributed as dist
        def main(rank):
            dist.barrier()
            with contextlib.suppress(RuntimeError):
                if rank == 0:
                    dist.send(torch.ones(8), 1)
                if rank == 1:
                    dist.recv(torch.ones(1), 0)
            return rank == 2 and "UCX_NET_DEVICES" in os.environ
    """
    script(program, "jobs.py")
    scenario = script("{world: 3, backend: ucc, timeout: 2s, entry: 'jobs:main'}", "job.yaml")
    status, out, _ = command("compare", scenario)
    assert (status, "rank 2" in out) == (1, True), out


def left_alone(rank):
    """torch's C++ waits in all three: for a Work, for a future, and for a chain of futures."""
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
    if rank == 1:
        return None
    return [
        error_of(lambda: functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait()),
        error_of(model(torch.ones(2)).sum().backward),
        error_of(dist.all_reduce(torch.ones(1), async_op=True).get_future().wait),
    ]


def test_a_timeout_reaches_every_kind_of_wait():
    for result in both_modes(left_alone, 2):
        assert [error.endswith("Timeout expired") for error in result.values[0]] == [True] * 3


def two_timeouts(rank):
    groups = [dist.new_group() for _ in range(2)]
    for group, seconds in zip(groups, (30, 0.3), strict=True):
        dist.barrier(group)
        group.set_timeout(timedelta(seconds=seconds))
    if rank == 1:
        time.sleep(1.5)
        return dist.all_reduce(torch.ones(1), group=groups[0])
    works = [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in groups]
    return [error_of(work.wait) for work in works]


def test_a_timeout_fails_the_call_of_its_own_group():
    for result in both_modes(two_timeouts, 2):
        assert result.values[0] == [None, "RuntimeError: Timeout expired"]


def waits_in_a_callback(rank):
    def add_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0].item()

    return dist.all_reduce(torch.ones(1), async_op=True).get_future().then(add_again).wait()


def threads_connect(rank):
    groups, sums = [dist.new_group() for _ in range(3)], torch.ones(3, 1)
    with ThreadPoolExecutor(3) as pool:
        for at in range(3)[:: 1 if rank else -1]:
            pool.submit(dist.all_reduce, sums[at], group=groups[at])
            time.sleep(0.05)
    return sums.sum().item()


def groups_come_and_go(rank):
    counts = []
    for _ in range(6):
        dist.barrier(group := dist.new_group())
        dist.destroy_process_group(group)
        del group
        time.sleep(0.05)
        counts.append(psutil.Process().num_fds())
    return min(counts[3:]) - counts[0] < 6


@own_group
@pytest.mark.parametrize(
    ("program", "value"),
    [(waits_in_a_callback, 4), (threads_connect, 6), (groups_come_and_go, True)],
)
def test_the_own_group_neither_hangs_nor_leaks(program, value):
    assert [result.values for result in both_modes(program, 2)] == [[value] * 2] * 2


@own_group
@pytest.mark.parametrize("stage", ["_create_context", "_create_team"])
def test_a_death_while_connecting_times_out(stage):
    def program(rank):
        out_of_band._LEAST_TIMEOUT = 0
        if rank == 1:
            setattr(team.Team, stage, lambda *_: os._exit(1))
        dist.barrier()

    result = dryrank.run(program, 2, backend="ucc", hardware=True, timeout=2, deadline=30)
    assert (result.outcome, result.culprits) == ("crash", [1])
    assert "Timeout expired" in result.ranks[0].error.message


@own_group
def test_the_result_says_which_group_ran():
    result = dryrank.run({"world": 1, "steps": ["barrier"]}, backend="ucc", hardware=True)
    assert [("dryrank's own process group" in notice) for notice in result.notices] == [True]


@own_group
def test_what_the_own_group_lacks_is_not_the_programs_fault():
    scenario = {"world": 1, "steps": ["barrier"], "env": {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}}
    with pytest.raises(MachineError, match="lacks the checks of TORCH_DISTRIBUTED_DEBUG=DETAIL"):
        dryrank.run(scenario, backend="ucc", hardware=True)
