import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import run, statuses, verdict


def test_a_rank_that_the_launcher_ends_runs_no_further_line(tmp_path, isolation):
    (best := tmp_path / "best.pt").write_text("good")

    def program(rank):
        if rank == 0:
            try:
                time.sleep(60)
            finally:
                best.unlink()
        dist.barrier()

    result = run(program, timeout=3, teardown=True, isolation=isolation)
    assert verdict(result) == ("timeout", "slow-rank", [0])
    assert (statuses(result), best.read_text()) == (["killed", "failed"], "good")


def test_a_rank_that_a_fault_holds_up_overwrites_nothing_after_its_end(tmp_path, isolation):
    (last := tmp_path / "last.pt").write_text("good")

    def program(rank):
        dist.all_reduce(torch.ones(1))
        if rank == 0:
            last.write_text("bad")
        dist.barrier()

    slow = "slow: {rank: 0, after: all_reduce, by: 1min}"
    result = run(program, timeout=3, teardown=True, faults=[slow], isolation=isolation)
    assert (result.outcome, result.culprits, last.read_text()) == ("timeout", [0], "good")


def spin():
    while True:
        pass


@pytest.mark.parametrize("get_stuck", [spin, lambda: [time.sleep(60) for _ in iter(int, 1)]])
def test_a_rank_that_is_stuck_at_the_end_does_not_clean_up(get_stuck, tmp_path, isolation):
    (best := tmp_path / "best.pt").write_text("good")

    def program(rank):
        try:
            get_stuck()
        finally:
            best.unlink()

    assert statuses(run(program, 1, isolation=isolation, wall_limit=1)) == ["stuck"]
    assert best.exists()


def test_a_rank_that_is_ended_at_work_is_late_with_its_key():
    def program(rank):
        store = dist.TCPStore("localhost", 1234, 3, rank == 0, timedelta(seconds=30))
        time.sleep(100 * (rank == 2))
        store.set("ready", "1") if rank == 2 else store.wait(["ready"])

    assert verdict(run(program, 3, teardown=True)) == ("timeout", "slow-rank", [2])


def test_a_rank_that_is_ended_at_work_is_late_with_its_store():
    def program(rank):
        time.sleep(100 * (rank == 0))
        dist.init_process_group("gloo", timeout=timedelta(seconds=2))

    assert verdict(dryrank.run(program, 3, teardown=True)) == ("timeout", "slow-rank", [0])


@pytest.mark.usefixtures("warm")
def test_a_rank_that_its_parent_ends_runs_no_further_line(script, tmp_path):
    (best := tmp_path / "best.pt").write_text("good")
    source = """
        import datetime, os, time
        import torch.distributed as dist, torch.multiprocessing as mp

        def work(rank):
            dist.init_process_group(
                "gloo", "tcp://localhost:2345", datetime.timedelta(seconds=3), 2, rank
            )
            if rank == 0:
                time.sleep(60)
                os.remove("best.pt")
            dist.barrier()

        if __name__ == "__main__":
            mp.spawn(work, nprocs=2)
    """
    assert verdict(dryrank.run(script(source), 2)) == ("timeout", "slow-rank", [0])
    assert best.exists()
