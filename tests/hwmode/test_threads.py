"""Real Gloo ranks whose threads make calls."""

import contextlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.distributed_c10d import _get_default_store

import dryrank
from hwmode.launch.worker_pool import keep_worker_pool
from tests.running import error_of, lines, reduce_five_times, run, statuses, verdict

REAL = {"hardware": True, "deadline": 60}


@pytest.fixture(scope="module", autouse=True)
def worker_pool():
    with dryrank.keep_warm(), keep_worker_pool(2):
        yield


def on_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def start_daemon(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def own_store():
    """A client of its own, since a TCPStore serves one call at a time."""
    return _get_default_store().clone()


def every_kind_of_call(rank):
    group, store, message = dist.new_group(), _get_default_store(), torch.tensor([rank + 1.0])
    store.add(f"count/{rank}", 1)
    dist.recv(message, 0, group) if rank else dist.send(message, 1, group)
    dist.barrier(group)
    return message.item(), store.add(f"count/{rank}", 1), reduce_five_times(rank)


@pytest.mark.parametrize(
    "fault",
    [
        "raise: {rank: 1, before: new_group}",
        "crash: {rank: 1, during: new_group}",
        "lost_write: {rank: 1, before: store_add}",
        "bit_flip: {rank: 0, before: send}",
        "raise: {rank: 1, after: all_reduce, nth: 5}",
        "swap: {rank: 1, before: all_reduce, nth: 2}",
        "crash: {rank: 1, before: all_reduce, nth: 3}",
    ],
)
def test_a_fault_hits_a_thread_as_it_hits_the_main_thread(fault):
    def seen(program):
        result = run(program, faults=[fault], timeout=2, teardown=True, **REAL)
        occasions = [firing.occasion for firing in result.faults[0].fired]
        return verdict(result), occasions, result.values[1], lines(result.findings[0], 1)[:1]

    assert seen(lambda rank: on_a_thread(every_kind_of_call, rank)) == seen(every_kind_of_call)


def test_threads_that_run_at_once_share_one_count_and_one_order():
    def program(rank):
        sys.setswitchinterval(1e-5)

        def reduce(worker):
            for _ in range(25):
                total = torch.ones(1)
                work = dist.all_reduce(total, async_op=True)
                _get_default_store().add(f"{rank}", 1)
                work.wait()
                assert total.item() == 2

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(reduce, range(4)))

    faults = [
        f"slow: {{rank: 0, after: {op}, nth: 100, by: 1ms}}" for op in ("all_reduce", "store_add")
    ]
    result = run(program, faults=faults, **REAL)
    assert (result.outcome, result.findings) == ("ok", [])
    occasions = [firing.occasion for fault in result.faults for firing in fault.fired]
    assert occasions == ["after its 100th all_reduce", "after its 100th store_add"]
    assert [call["seq"] for call in result.trace["calls"] if call["rank"]] == [*range(1, 101)]


def test_an_error_after_a_call_is_raised_on_the_thread_that_made_it():
    def program(rank):
        other, is_posted, may_wait = dist.new_group(), threading.Event(), threading.Event()

        def reduce():
            work = dist.all_reduce(torch.ones(1), async_op=True)
            is_posted.set()
            may_wait.wait()
            return error_of(work.wait)

        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(reduce)
            is_posted.wait()
            time.sleep(0.2)
            on_main = error_of(dist.barrier, other)
            may_wait.set()
        return on_main, future.result()

    result = run(program, faults=["raise: {rank: 1, after: all_reduce, message: hit}"], **REAL)
    assert result.values == [(None, None), (None, "RuntimeError: hit")]


def test_a_call_from_a_futures_callback_is_hit():
    def program(rank):
        total = torch.ones(1)
        time.sleep(0.1 * rank)
        first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        first.then(lambda _: dist.all_reduce(total)).wait()
        return total.isnan().item()

    result = run(program, faults=["nan: {rank: 0, before: all_reduce, nth: 2}"], **REAL)
    assert result.values == [True, True]


def test_a_crash_cuts_an_asynchronous_checkpoint_short(tmp_path):
    def program(rank, folder):
        dcp.async_save({"weight": torch.ones(4)}, checkpoint_id=folder).result()

    whole = run(program, args=[tmp_path / "whole"], **REAL)
    fault = "crash: {rank: 1, before: gather, nth: 2}"
    cut = run(program, args=[tmp_path / "cut"], faults=[fault], **REAL)
    assert (whole.outcome, cut.outcome, cut.culprits) == ("ok", "crash", [1])
    assert [path.parent.name for path in tmp_path.glob("*/.metadata")] == ["whole"]


def test_a_deadlock_between_threads_is_seen_past_a_thread_that_listens():
    def receive(rank):
        dist.recv(torch.zeros(1), 1 - rank)

    def program(rank):
        start_daemon(own_store().wait, ["never"], timedelta(hours=1))
        on_a_thread(receive, rank)

    result = run(program, hardware=True, deadline=1.5)
    assert (verdict(result), statuses(result)) == (("hang", "deadlock", [0, 1]), ["stuck"] * 2)
    assert lines(result.findings[0], 1) == ["dist.recv(torch.zeros(1), 1 - rank)"]


@pytest.mark.parametrize("listens", [False, True], ids=["heartbeat", "listener"])
def test_a_slow_rank_is_blamed_and_not_its_daemon(listens):
    def beat(store):
        with contextlib.suppress(RuntimeError):
            while True:
                store.wait(["never"], timedelta(hours=1)) if listens else store.add("beats", 1)

    def program(rank):
        start_daemon(beat, own_store())
        time.sleep(30 * rank)
        dist.barrier()

    assert verdict(run(program, timeout=1, teardown=True, **REAL)) == ("timeout", "slow-rank", [1])


def test_a_busy_rank_is_undecided_at_the_deadline_though_its_daemon_waits():
    def program(rank):
        start_daemon(own_store().wait, ["never"], timedelta(hours=1))
        while rank == 1:
            sum(range(10_000))
        dist.barrier()

    result = run(program, hardware=True, deadline=1.5)
    assert verdict(result) == ("undecided", "deadline", [])
    assert lines(result.findings[0], 1)[0] in ("while rank == 1:", "sum(range(10_000))")


def test_a_daemons_collective_does_not_hold_up_the_exit():
    def program(rank):
        start_daemon(dist.barrier, dist.new_group()) if rank else dist.new_group()
        time.sleep(0.2 if rank else 0.6)

    assert statuses(run(program, **REAL)) == ["finished"] * 2


def test_the_diagnosis_names_the_thread_and_the_line_that_gave_it_work(tmp_path):
    def program(rank):
        saving = dcp.async_save({"weight": torch.ones(4)}, checkpoint_id=tmp_path)
        saving.result()

    result = run(program, faults=["stall: {rank: 0, before: gather}"], timeout=1, **REAL)
    assert "on the thread 'AsyncCheckpoint" in str(result), str(result)
    assert lines(result.findings[0], 1)[0].startswith("saving = dcp.async_save(")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_error_that_ends_a_thread_is_reported_as_in_the_emulator():
    def program(rank):
        (thread := threading.Thread(target=own_store().set, args=("beat", "1"))).start()
        thread.join()

    faults = ["raise: {rank: 1, before: store_set}"]
    real, emulated = (run(program, faults=faults, **options) for options in (REAL, {}))
    assert verdict(real) == verdict(emulated)


@pytest.mark.parametrize(("real_size", "status"), [(1, 0), (2, 1)])
def test_compare_disregards_how_threads_interleave_but_not_their_calls(
    real_size, status, command, script
):
    path = script(f"""
        import threading, torch, torch.distributed as dist

        dist.init_process_group("gloo")
        is_real = type(dist.group.WORLD._get_backend(torch.device("cpu"))).__module__[:5] == "torch"
        group, first_is_done = dist.new_group(), threading.Event()

        def in_turn(is_first, call):
            is_first or first_is_done.wait()
            call()
            first_is_done.set()

        def reduce():
            dist.all_reduce(torch.ones({real_size} if is_real else 1), group=group)

        (thread := threading.Thread(target=in_turn, args=(is_real, reduce))).start()
        in_turn(not is_real, dist.barrier)
        thread.join()
    """)
    assert command("compare", "-n", 2, path)[0] == status
