"""How a loop is written never changes the verdict."""

import datetime
import itertools
import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.running import run, values, verdict


def in_a_condition(seconds):
    end = time.time() + seconds
    while time.time() < end:
        pass


def through_a_variable(seconds):
    start = time.monotonic_ns()
    for _ in itertools.count():
        elapsed = time.monotonic_ns() - start
        if elapsed > seconds * 1e9:
            break


def with_no_statement(seconds):
    end = datetime.datetime.now() + datetime.timedelta(seconds=seconds)
    all(now < end for now in iter(lambda: datetime.datetime.now(), None))


def with_no_source(seconds):
    source = "end = clock() + seconds\nwhile clock() < end: pass"
    exec(source, {"clock": time.perf_counter, "seconds": seconds})


@pytest.mark.parametrize(
    "wait", [in_a_condition, through_a_variable, with_no_statement, with_no_source]
)
def test_a_timed_loop_takes_its_time(wait):
    def program(rank, seconds):
        wait(seconds * rank)
        dist.barrier()

    in_time = run(program, args=(0.5,), timeout=0.7)
    assert (in_time.outcome, in_time.virtual_seconds) == ("ok", pytest.approx(0.5, abs=0.02))
    late = run(program, args=(0.9,), timeout=0.7)
    assert verdict(late) == ("timeout", "slow-rank", [1])
    assert "charged virtual time" in late.notices[0]


def test_a_timed_loop_goes_round_equally_often_however_slow_it_is():
    def program(rank, work):
        end, rounds = time.time() + 0.05, 0
        while time.time() < end:
            rounds += 1
            sum(range(work))
        return rounds

    quick, slow = (run(program, 1, args=(work,)) for work in (0, 5000))
    assert (quick.values, quick.digest) == (slow.values, slow.digest)


def test_a_rank_that_spins_on_a_file_lets_its_writer_run_and_the_run_repeats(tmp_path, isolation):
    def program(rank):
        if rank:
            time.sleep(0.2)
            (tmp_path / "ready").touch()
        while not os.path.exists(tmp_path / "ready"):
            pass
        dist.barrier()

    result = run(program, isolation=isolation)
    assert (result.outcome, result.deterministic) == ("ok", True)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("emulator.engine.long_turns._BUSY_BEFORE_ASIDE", 0.2)


@pytest.mark.usefixtures("impatient")
def test_a_rank_that_spins_on_shared_memory_hands_on(isolation):
    flag = multiprocessing.RawValue("b")

    def program(rank):
        flag.value |= rank
        while not flag.value:
            pass
        dist.barrier()

    # At half the wall-clock limit it would hand on anyway.
    result = run(program, isolation=isolation, wall_limit=1000)
    assert (result.outcome, result.deterministic) == ("ok", False)


@pytest.mark.usefixtures("impatient", "warm")
def test_a_rank_that_computes_keeps_its_turn(script):
    source = """
        import sys, time, torch.distributed as dist
        dist.init_process_group("gloo")
        while dist.get_rank() == 0 and time.process_time() < float(sys.argv[1]):
            sum(range(1_000_000))
        dist.barrier()
    """
    idle, busy = (run(script(source), args=[seconds]) for seconds in (0, 1))
    assert (busy.outcome, busy.deterministic, busy.digest) == ("ok", True, idle.digest)


def test_ranks_that_count_their_sleeps_side_by_side_keep_exact_time():
    def program(rank):
        for _ in range(20_000):
            time.sleep(0.01 * (rank + 1))
        dist.all_reduce(torch.ones(1))
        return round(time.monotonic() - 1000, 1)

    assert values(program) == [400, 400]
