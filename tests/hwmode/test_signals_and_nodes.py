"""Teardown, preemption and elastic jobs on real Gloo, beside the emulator."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dryrank
from hwmode.launch.worker_pool import keep_worker_pool
from tests.running import run, statuses, verdict

READY = Path(__file__).parents[2] / "scenarios" / "restarts"
BOTH = pytest.mark.parametrize("hardware", [False, pytest.param(True, marks=pytest.mark.slow)])


@pytest.fixture(scope="module", autouse=True)
def worker_pool():
    with dryrank.keep_warm(), keep_worker_pool(3) as kept:
        yield kept


def run_in(hardware, program, world=2, **options):
    return run(program, world, hardware=hardware, deadline=60, isolation="process", **options)


@BOTH
@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_handler_gets_thirty_seconds_and_changes_no_verdict(hardware, max_restarts):
    def program(rank):
        def handler(*_):
            time.sleep(15)
            print("saved")
            if rank == 0:
                sys.exit(0)

        signal.signal(signal.SIGTERM, handler)
        dist.barrier()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(500 / (2 - rank))

    options = {"teardown": True, "max_restarts": max_restarts, "time_scale": 0.05}
    first = run_in(hardware, program, 3, **options).attempts[0]
    assert (verdict(first), statuses(first)[:2]) == (("crash", "exception", [2]), ["killed"] * 2)
    assert [rank.stdout for rank in first.ranks] == ["saved\n", "saved\n", ""]
    assert "rank 1 did not end within 30 s" in first.notices[-1]


@pytest.mark.parametrize("hardware", [False, True])
@pytest.mark.parametrize(("phase", "seen"), [("before", 1), ("during", 2), ("after", 2)])
def test_a_preempted_rank_handles_its_signal_at_the_same_point(hardware, phase, seen):
    def program(rank):
        tensor, found = torch.ones(1), []
        signal.signal(signal.SIGTERM, lambda *_: found.append(tensor.item()))
        time.sleep(0.2 * (rank == 0))
        dist.all_reduce(tensor)
        return found

    result = run_in(hardware, program, faults=[f"preempt: {{rank: 1, {phase}: all_reduce}}"])
    assert (result.outcome, result.values) == ("ok", [[], [seen]])


@BOTH
@pytest.mark.parametrize("trigger", ["at: 500ms", "after: barrier"])
def test_a_preempted_rank_dies_of_sigterm_or_after_its_grace_period(hardware, trigger):
    def program(rank):
        if rank == 2:
            signal.signal(signal.SIGTERM, lambda *_: print("noted"))
        dist.barrier()
        time.sleep(50 * (rank > 0))

    result = run_in(hardware, program, 3, faults=[f"preempt: {{ranks: 1-2, {trigger}, grace: 1s}}"])
    assert (result.outcome, statuses(result)) == ("ok", ["finished", "killed", "killed"])
    assert [rank.error.type for rank in result.ranks[1:]] == ["SIGTERM", "SIGKILL"]
    assert result.ranks[2].stdout == "noted\n"


@BOTH
def test_a_stalled_rank_handles_sigterm_once_it_goes_on(hardware):
    def program(rank):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("handler")))
        dist.barrier()
        time.sleep(50 if rank == 0 else 0.3)
        raise ValueError

    stall = "stall: {rank: 0, after: barrier, for: 1.5s}"
    result = run_in(hardware, program, teardown=True, faults=[stall])
    assert (result.culprits, result.ranks[0].stdout) == ([1], "handler\n")


@pytest.mark.parametrize("hardware", [False, True])
def test_the_world_shrinks_and_grows(hardware):
    def program(rank):
        print(os.environ["TORCHELASTIC_RESTART_COUNT"], dist.get_world_size())
        dist.barrier()
        time.sleep(100 * (dist.get_world_size() == 1))

    loss = "node_loss: {node: 1, before: barrier, for: 1min}"
    result = run_in(hardware, program, nodes="1:2", max_restarts=1, faults=[loss], time_scale=0.1)
    assert (result.passed, [it.outcome for it in result.attempts]) == (True, ["crash", "ok", "ok"])
    assert [rank.stdout for rank in result.ranks] == ["0 2\n1 1\n1 2\n", "0 2\n0 2\n"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["checkpoint_on_preemption", "resumes_on_fewer_ranks"])
def test_the_ready_scenarios_agree_with_the_emulator(command, name):
    status, out, _ = command("compare", READY / f"{name}.yaml")
    assert status == 0, out
