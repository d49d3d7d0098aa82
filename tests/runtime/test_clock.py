import asyncio
import datetime
import itertools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, sleep

import pytest
import torch.distributed as dist

from tests.running import error_of, run, values, verdict


def test_every_clock_follows_a_sleep(isolation):
    def readings():
        now = datetime.datetime.now(datetime.timezone.utc).timestamp()
        return now, time.time(), time.monotonic(), perf_counter(), time.time_ns() / 1e9

    def program(rank):
        before = readings()
        sleep(3600 * rank)
        return [round(b - a) for a, b in zip(before, readings(), strict=True)], time.gmtime()[:4]

    assert values(program, isolation=isolation, start_time="2026-01-01T00:00Z") == [
        ([0] * 5, (2026, 1, 1, 0)),
        ([3600] * 5, (2026, 1, 1, 1)),
    ]


def test_two_readings_differ_and_cost_the_run_nothing():
    def program(rank, reads):
        return len({time.time() for _ in range(reads)})

    few, many = (run(program, args=(reads,)) for reads in (2, 500))
    assert (few.values, many.values) == ([2, 2], [500, 500])
    assert few.digest == many.digest


def test_a_busy_wait_on_the_clock_makes_a_rank_slow():
    def program(rank):
        start = time.time()
        while time.time() - start < 9 * rank:
            pass
        dist.barrier()

    assert verdict(run(program, timeout=6)) == ("timeout", "slow-rank", [1])


def test_a_long_loop_that_only_reads_the_clock_is_no_timeout():
    def program(rank):
        stamps = [time.time() for _ in range(50_000 * rank)]
        dist.barrier()
        return len(stamps)

    assert values(program, timeout=1) == [0, 50_000]


def test_polling_for_a_file_lets_its_writer_run(tmp_path, isolation):
    def program(rank):
        if rank:
            time.sleep(300)
            (tmp_path / "ready").touch()
        while not os.path.exists(tmp_path / "ready"):
            time.sleep(0.1)
        return round(time.monotonic() - 1000)

    assert values(program, isolation=isolation) == [300, 300]


def start_thread():
    thread = threading.Thread(target=time.sleep, args=(0.3,))
    thread.start()
    return thread.is_alive


def start_process():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(0.3)"])
    return lambda: child.poll() is None


@pytest.mark.parametrize("start", [start_thread, start_process])
def test_polling_a_helper_does_not_race_to_a_timeout(start, isolation):
    def program(rank):
        is_alive = start() if rank else bool
        while is_alive():
            time.sleep(0.05)
        dist.barrier()
        return rank

    assert values(program, timeout=60, isolation=isolation) == [0, 1]


def test_a_bad_sleep_raises_as_usual():
    expected = [error_of(time.sleep, length) for length in (-1, "1")]
    assert values(lambda rank: [error_of(time.sleep, n) for n in (-1, "1")], 1) == [expected]


@pytest.mark.parametrize(
    "pass_time", [lambda: threading.Event().wait(0.5), lambda: asyncio.run(asyncio.sleep(0.5))]
)
def test_a_timed_wait_that_runs_out_moves_the_clock(pass_time):
    def program(rank):
        start = time.monotonic()
        pass_time()
        return time.monotonic() - start

    assert 0.1 < values(program, 1)[0] < 0.51  # asyncio deducts the real time that it took itself


def test_computing_until_a_time_comes_to_an_end():
    def program(rank):
        end = time.time() + 0.2
        for count in itertools.count():
            sum(range(1000))
            now = time.time()
            if now > end:
                return count > 0
        return None

    assert values(program, 1) == [True]


def test_a_helper_thread_shares_its_ranks_clock(isolation):
    def program(rank):
        time.sleep(500)
        beat = time.time()
        with ThreadPoolExecutor() as pool:
            return pool.submit(lambda: time.time() - beat).result()

    assert values(program, 1, isolation=isolation) == [pytest.approx(0, abs=1e-5)]
