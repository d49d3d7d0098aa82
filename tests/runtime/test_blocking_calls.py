import fcntl
import multiprocessing
import queue
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from filelock import FileLock

from tests.running import lines, run, values, verdict


def test_a_polling_file_lock_is_waited_for_in_virtual_time(tmp_path, isolation):
    def program(rank):
        with FileLock(tmp_path / "lock"):
            time.sleep(100)
        dist.barrier()
        return round(time.monotonic() - 1000)

    result = run(program, 3, isolation=isolation)
    assert (result.values, result.deterministic) == ([300] * 3, True)


@pytest.mark.slow
def test_a_blocking_file_lock_hands_the_turn_on_and_says_so(tmp_path, isolation):
    def program(rank):
        with open(tmp_path / "log", "a") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            time.sleep(100)
            log.write(f"{rank}")
        dist.barrier()

    result = run(program, 5, isolation=isolation)
    assert (result.outcome, result.findings, result.deterministic) == ("ok", [], False)
    assert sorted((tmp_path / "log").read_text()) == list("01234")
    assert "may not repeat" in result.notices[0]


def test_a_lock_held_across_a_collective_is_a_hang(tmp_path):
    def program(rank):
        with open(tmp_path / "lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            dist.barrier(dist.group.WORLD)

    result = run(program, isolation="process")
    assert result.outcome == "hang"
    assert lines(result.findings[0], 1)[0] == "fcntl.flock(lock, fcntl.LOCK_EX)"


@pytest.mark.parametrize(
    ("isolation", "kit"),
    [
        ("thread", (queue.Queue, threading.Barrier)),
        ("thread", (multiprocessing.Queue, multiprocessing.Barrier)),
        ("process", (multiprocessing.Queue, multiprocessing.Barrier)),
    ],
)
def test_queues_and_barriers_between_ranks_work(isolation, kit):
    channel, barrier = kit[0](), kit[1](2)

    def program(rank):
        torch.manual_seed(rank)
        barrier.wait()
        if rank:
            time.sleep(0.5)
            channel.put("hello")
        received = None if rank else channel.get(timeout=30)
        dist.barrier()
        return received, torch.initial_seed()

    assert values(program, isolation=isolation) == [("hello", 0), (None, 1)]


def test_a_bare_lock_between_threads_works():
    lock = threading.Lock()

    def program(rank):
        with lock:
            time.sleep(0.01)
        dist.barrier()
        return rank

    assert values(program) == [0, 1]


def test_a_queue_that_nobody_feeds_is_a_hang_that_leaves_no_thread():
    channel = queue.Queue()
    before = threading.enumerate()
    result = run(lambda rank: rank or channel.get())
    assert verdict(result) == ("hang", "blocked-outside", [0])
    assert set(threading.enumerate()) <= set(before)


def test_nothing_that_a_stuck_rank_started_outlives_the_run(isolation):
    def beat():
        while True:
            time.sleep(0.01)

    def program(rank):
        multiprocessing.Process(target=time.sleep, args=(60,), daemon=True).start()
        threading.Thread(target=beat, daemon=True).start()
        while True:
            try:
                time.sleep(1e6)
            except BaseException:
                continue

    def living():
        return {*threading.enumerate(), *psutil.Process().children(recursive=True)}

    before = living()
    assert run(program, 1, isolation=isolation, wall_limit=0.5).ranks[0].status == "stuck"
    assert living() <= before
