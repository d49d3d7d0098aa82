"""A rank's threads communicate, wait in virtual time, and repeat exactly."""

import asyncio
import concurrent.futures
import gc
import logging
import logging.handlers
import os
import queue
import socket
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

from tests.running import run, values, verdict

HOUR = 3600
both_hosts = pytest.mark.parametrize("isolation", ["thread", "process"])
FROM_BEFORE_THE_RUN = threading.Lock()
CONDITION_FROM_BEFORE = threading.Condition()


def started(target, *args, **options):
    thread = threading.Thread(target=target, args=args, **options)
    thread.start()
    return thread


def in_an_hour(action, *args):
    threading.Timer(HOUR, action, args).start()


def total(rank, group=None):
    value = torch.tensor([rank + 1.0])
    dist.all_reduce(value, group=group)
    return value.item()


def hold(lock):
    def holding():
        with lock:
            time.sleep(HOUR)

    started(holding)
    with lock:
        pass


def wait_for_an_event():
    in_an_hour((event := threading.Event()).set)
    assert event.wait(2 * HOUR)


def wait_on_a_condition(condition):
    def notify():
        with condition:
            condition.notify()
            time.sleep(HOUR)  # the waiter needs the lock back

    with condition:
        started(notify)
        assert condition.wait()


def take_a_semaphore():
    in_an_hour((semaphore := threading.Semaphore(0)).release)
    semaphore.acquire()


def meet_at_a_barrier():
    in_an_hour((barrier := threading.Barrier(2)).wait)
    barrier.wait()


def get_an_item(items):
    with pytest.raises(queue.Empty):
        items.get(timeout=HOUR / 2)
    threading.Timer(HOUR / 2, items.put, [7]).start()
    assert items.get() == 7


def put_into_a_full_queue():
    (items := queue.Queue(1)).put(1)
    in_an_hour(items.get)
    items.put(2)


def use_an_executor():
    with ThreadPoolExecutor(2) as pool:
        sleeps = [pool.submit(time.sleep, HOUR / 2) for _ in range(4)]
        with pytest.raises(concurrent.futures.TimeoutError):
            sleeps[0].result(timeout=60)
        assert len(list(concurrent.futures.as_completed(sleeps))) == 4


def use_asyncio():
    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.sleep(HOUR), HOUR / 2)
        await asyncio.gather(asyncio.sleep(60), asyncio.to_thread(time.sleep, HOUR / 2))

    asyncio.run(main())


def wait_for_a_torch_future():
    in_an_hour((future := torch.futures.Future()).set_result, 7)
    assert future.wait() == 7


def join_with_a_timeout():
    thread = started(time.sleep, HOUR)
    thread.join(60)
    assert thread.is_alive()
    thread.join()
    assert not thread.is_alive()


WAITS_OF_AN_HOUR = [
    lambda: hold(threading.Lock()),
    lambda: hold(threading.RLock()),
    lambda: hold(FROM_BEFORE_THE_RUN),
    wait_for_an_event,
    lambda: threading.Event().wait(HOUR),
    lambda: wait_on_a_condition(threading.Condition()),
    lambda: wait_on_a_condition(CONDITION_FROM_BEFORE),
    take_a_semaphore,
    meet_at_a_barrier,
    lambda: get_an_item(queue.Queue()),
    lambda: get_an_item(queue.SimpleQueue()),
    put_into_a_full_queue,
    use_an_executor,
    use_asyncio,
    wait_for_a_torch_future,
    join_with_a_timeout,
]


@both_hosts
def test_every_kind_of_wait_takes_virtual_time(isolation):
    def program(rank):
        hours = []
        for wait in WAITS_OF_AN_HOUR:
            began = time.monotonic()
            wait()
            hours.append(round((time.monotonic() - began) / HOUR, 4))
        return hours

    result = run(program, 1, isolation=isolation)
    assert result.values == [[1] * len(WAITS_OF_AN_HOUR)], str(result)
    assert result.deterministic


@both_hosts
def test_a_thread_makes_a_group_and_communicates_beside_the_main_thread(isolation):
    def program(rank):
        def work():
            group = dist.new_group()
            time.sleep(rank)
            return [total(rank, group) for _ in range(3)]

        with ThreadPoolExecutor() as pool:
            future = pool.submit(work)
            time.sleep(1.5 - rank)
            return [total(10 * rank) for _ in range(3)], future.result()

    assert values(program, isolation=isolation) == [([12] * 3, [3] * 3)] * 2


@both_hosts
def test_one_thread_waits_for_a_key_and_a_work_of_another(isolation):
    def program(rank):
        store, value = dist.distributed_c10d._get_default_store(), torch.ones(1)
        in_an_hour(store.set, f"key {rank}", "set")
        store.wait([f"key {rank}"], 4 * dist.default_pg_timeout)
        time.sleep(rank)
        work = dist.all_reduce(value, async_op=True)
        started(work.wait).join()
        return value.item()

    assert values(program, isolation=isolation) == [2, 2]


@both_hosts
def test_a_rank_waits_at_exit_for_its_threads_but_not_for_its_daemons(isolation):
    def program(rank):
        started(threading.Event().wait, daemon=True)
        in_an_hour(lambda: print(total(rank)))
        (pool := ThreadPoolExecutor(1)).submit(int).result()
        pool.submit(lambda: time.sleep(2 * HOUR) or print("saved"))

    result = run(program, isolation=isolation)
    assert [rank.stdout for rank in result.ranks] == ["3.0\nsaved\n"] * 2, str(result)


def test_a_thread_finds_the_ranks_groups_by_name():
    def program(rank):
        def work():
            return funcol.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item()

        with ThreadPoolExecutor() as pool:
            return pool.submit(work).result(), work()

    assert values(program) == [(2, 2)] * 2


@both_hosts
def test_a_thread_can_end_its_process(isolation):
    def program(rank):
        if rank == 1:
            threading.Timer(5, os._exit, [3]).start()
            time.sleep(HOUR)
        dist.barrier()

    result = run(program, isolation=isolation)
    assert (result.outcome, result.culprits) == ("crash", [1]), str(result)
    assert result.virtual_seconds < 6


def race(rank):
    order = []
    threads = [started(lambda name=name: time.sleep(1) or order.append(name)) for name in "abc"]
    for thread in threads:
        thread.join()
    return "".join(order)


def test_the_seed_orders_threads_and_one_seed_repeats():
    orders = [[values(race, 1, seed=seed)[0] for _ in range(2)] for seed in range(12)]
    assert all(one == other for one, other in orders)
    assert orders[0][0] == "abc"
    assert len({one for one, _ in orders}) > 2


def test_a_loop_that_keeps_taking_a_lock_lets_a_waiter_in():
    def program(rank):
        lock, stop = threading.Lock(), threading.Event()

        def keep_taking():
            while not stop.is_set():
                with lock:
                    time.sleep(1)

        started(keep_taking)
        with lock:
            stop.set()

    assert run(program, 1).virtual_seconds < 3


@pytest.mark.parametrize("has_ended", [lambda t, e: e.is_set(), lambda t, e: not t.is_alive()])
def test_a_loop_that_polls_a_thread_without_sleeping_lets_it_run(has_ended):
    def program(rank):
        event = threading.Event()
        thread = started(lambda: time.sleep(0.05) or event.set())
        while not has_ended(thread, event):
            pass

    result = run(program, 1)
    assert (result.outcome, result.deterministic) == ("ok", True)


@pytest.mark.parametrize("timeout", [None, 60])
def test_threads_that_only_wake_each_other_do_not_stop_the_clock(timeout):
    def program(rank):
        def relay(source, target):
            while True:
                target.put(source.get(timeout=timeout))

        one, other = queue.SimpleQueue(), queue.SimpleQueue()
        one.put("token")
        started(relay, one, other, daemon=True)
        started(relay, other, one, daemon=True)
        time.sleep(0.001)

    assert values(program, 1) == [None]


def test_a_logging_thread_and_a_data_loader_leave_a_run_deterministic():
    def program(rank):
        records = queue.Queue()
        listener = logging.handlers.QueueListener(records, logging.StreamHandler())
        listener.start()
        logger = logging.Logger("steps")
        logger.addHandler(logging.handlers.QueueHandler(records))
        for batch in torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1):
            dist.all_reduce(batch)
            logger.warning(batch.tolist())
        listener.stop()

    result = run(program, isolation="process")
    assert [rank.stderr for rank in result.ranks] == ["[0, 2]\n[4, 6]\n"] * 2, str(result)
    assert result.deterministic


def test_pools_of_threads_and_of_processes_give_their_results():
    def program(rank):
        with ProcessPoolExecutor(1) as processes, ThreadPoolExecutor(1) as threads:
            direct = processes.submit(abs, -1).result()
            relayed = threads.submit(lambda: processes.submit(abs, -2).result(60)).result(60)
        with ThreadPool(2) as pool:
            return direct, relayed, pool.map(abs, [-3, -4])

    assert values(program, 1, isolation="process") == [(1, 2, [3, 4])]


def download(seconds):
    """Blocks in real time, in a way that dryrank does not intercept."""
    one, other = socket.socketpair()
    with one, other:
        one.settimeout(seconds)
        with pytest.raises(TimeoutError):
            one.recv(1)
    return "weights"


def poll(future):
    while not future.done():
        time.sleep(0.1)
    return future.result()


@pytest.mark.parametrize("wait", [lambda future: future.result(timeout=600), poll])
def test_a_download_on_a_thread_never_becomes_a_timeout(wait):
    def program(rank):
        stop = threading.Event()
        started(lambda: [None for _ in iter(lambda: stop.wait(1), True)], daemon=True)
        with ThreadPoolExecutor() as pool:
            got = wait(pool.submit(download, 1.6)) if rank == 0 else None
        dist.barrier()
        return got

    assert values(program, isolation="process", timeout=20, outside_wait=0.1) == ["weights", None]


def test_a_server_thread_does_not_hide_a_hang():
    def program(rank):
        if rank == 0:
            started(download, 100, daemon=True)
            dist.barrier()
        else:
            threading.Event().wait()

    gc.collect()  # ends the thread of any earlier test's queue, which might have set the event
    result = run(program, isolation="process", outside_wait=0.5)
    assert verdict(result) == ("hang", "blocked-outside", [1]), str(result)
    assert "the thread 'download' was blocked or busy" in " ".join(str(result).split())


def test_a_heartbeat_does_not_hide_a_deadlock(monkeypatch):
    monkeypatch.setattr("emulator.engine.sleeps._MANY_SLEEPS", 100)

    def program(rank):
        store = dist.distributed_c10d._get_default_store()

        def beat():
            while True:
                store.add("beats", 1)
                time.sleep(600)

        started(beat, daemon=True)
        queue.Queue().get()

    assert verdict(run(program, 1)) == ("hang", "blocked-outside", [0])
