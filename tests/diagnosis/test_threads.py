"""The diagnosis names threads, and follows their waits through locks, queues and joins."""

import asyncio
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import lines, run, values, verdict

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


def started(target, *args, name="saver"):
    thread = threading.Thread(target=target, args=args, name=name)
    thread.start()
    return thread


def text(result):
    return " ".join(result.findings[0].text.split())


def codes(result):
    return [finding.code for finding in result.findings]


def reduce(group=None):
    dist.all_reduce(torch.ones(1), group=group)


def test_a_hang_on_a_thread_shows_that_thread_and_the_one_that_joins_it():
    def program(rank):
        if rank < 2:
            started(reduce).join()

    result = run(program, 3, backend="gloo", isolation="process")
    assert (result.outcome, result.culprits) == ("hang", [2]), str(result)
    assert "ranks 0-1 on the thread 'saver', wait in all_reduce" in text(result)


def test_a_cycle_is_followed_through_a_lock():
    def program(rank):
        lock, other = threading.Lock(), dist.new_group()

        def save():
            time.sleep(1 - rank)
            with lock:
                reduce(other)

        thread = started(save)
        time.sleep(rank)
        with lock:
            reduce()
        thread.join()

    result = run(program)
    assert verdict(result)[:2] == ("hang", "deadlock"), str(result)
    assert "rank 1 waits for a lock that the thread 'saver' holds" in text(result)
    assert "on the thread 'saver', waits for a lock that the main thread holds" in text(result)


def test_a_cycle_is_followed_through_a_queue():
    def program(rank):
        done, other = queue.Queue(), dist.new_group()
        if rank == 0:
            started(lambda: done.put(reduce(other)))
            done.get()
        reduce()
        if rank == 1:
            reduce(other)

    result = run(program)
    assert verdict(result)[:2] == ("hang", "deadlock"), str(result)
    assert "rank 0 waits in Queue.get()" in text(result)
    assert "done.get()" in lines(result.findings[0], 0)


def test_a_thread_that_joins_one_which_needs_its_lock_is_a_deadlock():
    def program(rank):
        lock = threading.Lock()
        if rank == 1:
            with lock:
                started(lambda: lock.acquire()).join()
        reduce()

    result = run(program)
    assert verdict(result) == ("hang", "deadlock", [1]), str(result)
    assert "waits for the thread 'saver' to end" in text(result)


def test_work_with_no_line_of_its_own_is_placed_where_it_was_submitted():
    def program(rank):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()
            if rank == 0:
                future = pool.submit(dist.barrier)
                future.result()

    result = run(program)
    assert "future = pool.submit(dist.barrier)" in lines(result.findings[0], 0), str(result)


def test_an_exception_that_ends_a_thread_is_a_warning():
    def program(rank):
        threading.excepthook = threading.__excepthook__  # in place of pytest's
        started(lambda: 1 / rank).join()

    result = run(program, isolation="process")
    assert verdict(result) == ("ok", "thread-exception", [])
    assert result.findings[0].message.endswith("ended the thread 'saver' of rank 0")
    assert "ZeroDivisionError" in result.ranks[0].stderr
    assert "emulator" not in result.ranks[0].stderr


def test_a_fault_hits_a_call_on_a_thread():
    def program(rank):
        with ThreadPoolExecutor(1, "saver") as pool:
            pool.submit(reduce).result()

    result = run(program, faults=[{"crash": {"rank": 1, "before": "all_reduce"}}])
    assert verdict(result) == ("crash", "died", [1]), str(result)
    assert "on the thread 'saver_0'" in text(result)


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_two_threads_on_one_group_with_nothing_to_order_them_get_a_warning(isolation):
    def program(rank):
        thread = started(reduce)
        reduce()
        thread.join()

    result = run(program, isolation=isolation)
    assert (result.outcome, codes(result)) == ("ok", ["unordered-threads"])


@pytest.mark.parametrize("shares_the_group", [True, False])
def test_a_mismatch_blames_threads_only_if_they_share_the_group(shares_the_group):
    def program(rank):
        if shares_the_group:
            dist.barrier()
        started(reduce).join() if rank == 0 else dist.barrier()

    result = run(program)
    assert verdict(result)[:2] == ("mismatch", "kind-mismatch")
    assert ("Give each thread a group of its own" in text(result)) == shares_the_group


def test_a_heartbeat_on_the_main_threads_group_gets_a_warning():
    def program(rank):
        def steps():
            for _ in range(3):
                time.sleep(2)
                reduce()

        thread = started(steps)
        time.sleep(1)
        steps()
        thread.join()

    assert codes(run(program)) == ["unordered-threads"]


def by_an_event(work):
    done = threading.Event()
    started(lambda: work() or done.set())
    done.wait()


def by_a_queue(work):
    done = queue.SimpleQueue()
    started(lambda: done.put(work()))
    done.get()


def by_a_future(work):
    with ThreadPoolExecutor() as pool:
        pool.submit(work).result()


def by_polling(work):
    thread = started(work)
    while thread.is_alive():
        time.sleep(0.1)


def by_an_event_loop(work):
    async def main():
        await asyncio.get_running_loop().run_in_executor(pool, work)

    pool = ThreadPoolExecutor()
    asyncio.run(main())


def by_a_flag(work):
    done = []
    started(lambda: done.append(work()))
    while not done:
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("wait_for", "rounds"),
    [
        (lambda work: started(work).join(), 5),
        (by_an_event, 5),
        (by_a_queue, 5),
        (by_a_future, 5),
        (by_polling, 5),
        (by_an_event_loop, 5),
        (by_a_flag, 1),
    ],
)
def test_threads_that_take_turns_on_a_group_get_no_warning(wait_for, rounds):
    def program(rank):
        for _ in range(rounds):
            reduce()
            wait_for(reduce)
        reduce()

    assert values(program) == [None, None]


def opposite_orders(rank):
    def take(first, second):
        with first:  # noqa: SIM117
            with second:
                pass

    one, other = threading.Lock(), threading.Lock()
    thread = started(take, one, other)
    take(other, one)
    thread.join()


def test_explore_finds_an_order_of_threads_that_deadlocks_and_replay_repeats_it(tmp_path):
    assert run(opposite_orders, 1).outcome == "ok"
    found = dryrank.explore(opposite_orders, 1, runs=100, workers=1, save=tmp_path / "bug.json")
    assert found.outcome == "hang", str(found)
    assert "runs the main thread before the thread 'saver'" in str(found)
    assert dryrank.replay(tmp_path / "bug.json").outcome == "hang"
