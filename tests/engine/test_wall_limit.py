import subprocess
import time

import pytest
import torch
import torch.distributed as dist

from dryrank.running.silent_runs import showing_progress
from tests.running import lines, run, values, verdict


def spin():
    while True:
        pass


def test_no_timeout_fires_for_a_rank_that_may_yet_come(tmp_path):
    def program(rank):
        try:
            spin() if rank else dist.barrier()
        except RuntimeError:
            (tmp_path / "gave up").touch()

    result = run(program, timeout=0.1, wall_limit=0.6)
    assert verdict(result) == ("undecided", "wall-limit", [])
    assert (len(result.findings), list(tmp_path.iterdir())) == (1, [])


def test_a_key_that_an_overdue_rank_may_set_is_not_judged():
    def program(rank):
        spin() if rank else dist.distributed_c10d._get_default_store().get("ready")

    assert verdict(run(program, wall_limit=0.6)) == ("undecided", "wall-limit", [])


def test_a_deadlock_beside_an_overdue_rank_is_still_one():
    def program(rank):
        spin() if rank == 2 else dist.recv(torch.ones(1), 1 - rank)

    assert verdict(run(program, 3, wall_limit=0.6)) == ("hang", "deadlock", [0, 1])


def test_a_wait_for_a_child_is_no_timeout_and_at_the_limit_undecided(isolation):
    def program(rank, seconds):
        if rank:
            subprocess.run(["sleep", str(seconds)], check=True)
        dist.barrier()

    assert values(program, args=(0.4,), timeout=0.1, isolation=isolation) == [None, None]
    result = run(program, args=(60,), wall_limit=0.5, isolation=isolation)
    assert verdict(result) == ("undecided", "wall-limit", [])
    assert lines(result.findings[0], 1)[0].startswith("subprocess.run")


@pytest.mark.parametrize("work", [spin, lambda: subprocess.run(["sleep", "9"])])
def test_a_silent_run_shows_which_rank_is_at_which_line(work, monkeypatch, isolation):
    monkeypatch.setattr("emulator.engine.progress.LONG_SILENCE", 0.2)

    def program(rank):
        if rank:
            work()  # the slow line
        dist.init_process_group("gloo")

    with showing_progress((shown := []).append):
        run(program, backend=None, wall_limit=1, isolation=isolation)
    first, second = shown[0].split("rank 1")
    assert "in init_process_group" in first
    assert "work()  # the slow line" in second


def test_a_run_that_communicates_shows_nothing(monkeypatch):
    monkeypatch.setattr("emulator.engine.progress.LONG_SILENCE", 5)
    with showing_progress((shown := []).append):
        run(lambda rank: (time.sleep(100), dist.barrier()))
    assert shown == []
