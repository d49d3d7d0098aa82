"""Threads that wait for the world outside the engine, or that are no tasks at all."""

import _thread
import asyncio
import contextlib
import gc
import multiprocessing
import queue
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.running import run, values, verdict


def daemon(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()


def poll_a_pipe(timeout):
    reader, _writer = multiprocessing.Pipe()
    while True:
        reader.poll(timeout)


def serve_with_asyncio(timeout):
    async def serve():
        await asyncio.start_server(print, "127.0.0.1", 0)
        while True:
            await asyncio.sleep(timeout)

    asyncio.run(serve())


@pytest.mark.parametrize(("poll", "timeout"), [(poll_a_pipe, 0.005), (serve_with_asyncio, 0.1)])
def test_a_thread_that_polls_the_outside_does_not_stop_the_clock(poll, timeout):
    def program(rank):
        daemon(poll, timeout)
        time.sleep(600)
        dist.barrier()

    assert values(program, isolation="process", outside_wait=0.2) == [None, None]


def test_a_finalizer_may_wake_a_thread_or_read_the_clock_at_any_moment():
    class Owner:
        def __init__(self):
            self.pool, self.cycle = ThreadPoolExecutor(1), self

    def program(rank):
        gc.callbacks.append(lambda *phase: time.monotonic())  # as Hypothesis does
        for threshold in range(1, 60):
            Owner().pool.submit(int).result()
            gc.set_threshold(threshold)
            time.sleep(1)
            dist.barrier()

    assert values(program, 1, isolation="process") == [None]


def test_an_idle_process_pool_leaves_other_waits_to_the_engine():
    def program(rank):
        with ProcessPoolExecutor(1) as pool:
            pool.submit(int).result()
            done = threading.Event()
            work = dist.all_reduce(torch.ones(1), async_op=True)
            work.get_future().then(lambda _: done.set())
            return done.wait(5)

    assert values(program, isolation="process") == [True, True]


def test_a_thread_from_before_the_run_gets_the_time_for_each_of_its_jobs():
    jobs, answers = queue.Queue(), queue.Queue()

    def serve():
        for seconds in iter(jobs.get, None):
            answers.put(time.sleep(seconds) or seconds)

    def program(rank):
        return [jobs.put(seconds) or answers.get(timeout=600) for seconds in (0.01, 0.7)]

    (server := threading.Thread(target=serve)).start()
    try:
        assert values(program, 1, outside_wait=0.5) == [[0.01, 0.7]]
    finally:
        jobs.put(None)
        server.join()


def test_a_thread_that_threading_does_not_know_can_end_a_timed_wait():
    def program(rank):
        event, has_begun = threading.Event(), []
        _thread.start_new_thread(lambda: (has_begun.append(1), time.sleep(0.1), event.set()), ())
        while not has_begun:
            pass
        return event.wait(30)

    assert values(program, 1, isolation="process") == [True]


def test_an_idle_daemon_leaves_a_run_with_a_slow_command_deterministic():
    def program(rank):
        daemon(threading.Event().wait, 10)
        subprocess.run(["sleep", str(1.3 * (1 - rank))], check=True)
        dist.barrier()

    result = run(program, isolation="process")
    assert (result.outcome, result.deterministic) == ("ok", True)


def test_a_timer_can_end_the_child_for_which_the_main_thread_waits():
    def program(rank):
        child = subprocess.Popen(["sleep", "100"])
        threading.Timer(0.1, child.kill).start()
        return child.wait()

    assert values(program, 1, isolation="process") == [-9]


def test_a_heartbeat_does_not_hide_a_cycle_of_threads():
    def program(rank):
        store, lock = dist.distributed_c10d._get_default_store(), threading.Lock()

        def beat():
            with contextlib.suppress(RuntimeError):
                while store.add("beats", 1):
                    time.sleep(0.1)

        daemon(beat)
        with lock:
            (thread := threading.Thread(target=lock.acquire)).start()
            thread.join()

    assert verdict(run(program, 1)) == ("hang", "deadlock", [0])
