"""Scripts that start their own ranks."""

import json
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import dryrank
from tests.running import statuses, verdict

pytestmark = pytest.mark.usefixtures("warm")

PRELUDE = """
import os, queue, signal, sys, threading, time
from datetime import timedelta
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

def join_in(rank, world, backend="gloo", **options):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29511")
    dist.init_process_group(backend, rank=rank, world_size=world, **options)

def total(rank, device="cpu"):
    dist.all_reduce(value := torch.tensor(rank + 1, device=device))
    return value.item()

def start(count, *args, method="spawn", **options):
    make = mp.get_context(method).Process
    processes = [make(target=work, args=(rank, *args), **options) for rank in range(count)]
    for process in processes:
        process.start()
    return processes

def codes(processes):
    return [process.join() or process.exitcode for process in processes]
"""


@pytest.fixture
def run(script):
    def call(work, main, **options):
        main = textwrap.indent(textwrap.dedent(main), "    ")
        source = f'{PRELUDE}\n{textwrap.dedent(work)}\nif __name__ == "__main__":\n{main}'
        return dryrank.run(script(source), world=1, wall_limit=20, **options)

    return call


def printed(result):
    assert (result.outcome, result.findings) == ("ok", []), str(result)
    return result.parent.stdout.splitlines()


SUM = """
def work(rank, world=3):
    join_in(rank, world)
    print(total(rank))
"""
SKIPS = """
def work(rank):
    join_in(rank, 3)
    if rank != 1:
        total(rank)
"""


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_each_start_method_gives_emulated_ranks(run, method):
    result = run(SUM, f"mp.start_processes(work, nprocs=3, start_method={method!r}); print('done')")
    assert printed(result) == ["done"]
    assert [rank.stdout for rank in result.ranks] == ["6\n"] * 3
    assert result.count("all_reduce") == 3


def test_a_hang_names_the_rank_and_not_the_parent(run):
    result = run(SKIPS, "mp.spawn(work, nprocs=3)")
    assert verdict(result) == ("hang", "left-early", [1])
    assert "   total(rank)\n" in result.findings[0].text
    assert result.parent.error.type == "ProcessRaisedException"


def test_an_exception_is_the_ranks_own(run):
    work = "def work(rank):\n    join_in(rank, 3)\n    assert rank != 2, 'oh'\n    total(rank)"
    result = run(work, "mp.spawn(work, nprocs=3)")
    assert verdict(result) == ("crash", "exception", [2])
    assert result.ranks[2].error.type == "AssertionError"
    assert "-- Process 2 terminated" in result.parent.error.message


def test_a_late_rank_is_told_from_a_missing_one_and_the_parent_sees_no_time_lost(run):
    work = """
    def work(rank):
        join_in(rank, 3, timeout=timedelta(seconds=5))
        time.sleep(100 * (rank == 1))
        total(rank)
    """
    main = """
    began = time.time()
    try:
        mp.spawn(work, nprocs=3)
    finally:
        print(round(time.time() - began))
    """
    result = run(work, main)
    assert verdict(result) == ("timeout", "slow-rank", [1])
    assert result.parent.stdout == "5\n"


def test_a_parent_that_gives_up_first_still_gets_the_diagnosis(run):
    work = """
    def work(rank):
        join_in(rank, 2)
        dist.recv(torch.zeros(1), 1 - rank)
    """
    main = """
    for process in start(2):
        process.join(10)
        process.terminate()
    sys.exit("too slow")
    """
    result = run(work, main)
    assert verdict(result) == ("hang", "deadlock", [0, 1])


def test_workers_that_are_ended_on_purpose_are_no_failure(run):
    work = """
    def work(rank):
        join_in(rank, 2)
        while True:
            total(rank), time.sleep(1)
    """
    result = run(work, "start(2, daemon=True); time.sleep(3.5)")
    assert printed(result) == []
    assert (statuses(result), result.count(rank=0)) == (["killed"] * 2, 4)


def test_the_parents_own_failure_is_reported(run):
    result = run(SUM, "mp.spawn(work, nprocs=3); assert 1 == 2")
    assert verdict(result) == ("crash", "exception", [])
    assert result.findings[0].message == "the parent raised AssertionError"
    assert json.loads(json.dumps(result.to_dict()))["parent"]["status"] == "failed"


def test_a_parent_that_expects_one_result_too_many(run):
    work = "def work(rank, results):\n    results.put(rank)"
    main = """
    start(2, results := mp.get_context("spawn").Queue(), method="spawn")
    print(results._rlock._semlock.name[1:])
    print([results.get() for _ in range(3)])
    """
    result = run(work, main, spawns=True)
    assert verdict(result) == ("hang", "blocked-outside", [])
    assert "results.get()" in result.findings[0].text
    assert not Path(f"/dev/shm/sem.{result.parent.stdout.strip()}").exists()


@pytest.mark.parametrize(
    "look",
    [
        "while not done.is_set():\n    time.sleep(1)",
        "while len(got) < 2:\n try: got.append(results.get(timeout=1))\n except queue.Empty: pass",
    ],
    ids=["event", "queue"],
)
def test_a_parent_that_would_poll_for_ever(run, look):
    work = "def work(rank, results):\n    results.put(rank)"
    main = (
        f"done, results, got = mp.Event(), mp.Queue(), []\nstart(1, results, method='fork')\n{look}"
    )
    assert verdict(run(work, main, spawns=True)) == ("hang", "blocked-outside", [])


def test_a_thread_of_the_parent_has_time_to_feed_a_rank(run):
    work = """
    def work(rank, tasks):
        join_in(rank, 2)
        print(total(tasks.get(timeout=10) if rank else 0))
    """
    main = """
    processes = start(2, tasks := mp.get_context("spawn").Queue())
    threading.Timer(0.7, tasks.put, [5]).start()
    print(codes(processes))
    """
    result = run(work, main)
    assert (printed(result), result.ranks[0].stdout) == (["[0, 0]"], "7\n")


def test_an_idle_thread_leaves_the_parents_waits_virtual(run):
    work = "def work(rank, results):\n    time.sleep(1000), results.put(rank)"
    main = """
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    start(1, results := mp.get_context("spawn").Queue()), time.sleep(0.2)
    print(results.get())
    """
    result = run(work, main, spawns=True)
    assert (printed(result), result.virtual_seconds) == (["0"], pytest.approx(1000, abs=1))


def test_work_under_a_lock_is_not_taken_for_polling(run):
    work = """
    def work(rank, counter):
        join_in(rank, 2, timeout=timedelta(seconds=1))
        for _ in range(500 * rank):
            with counter.get_lock():
                counter.value += 1
        total(rank)
    """
    main = (
        "mp.spawn(work, [counter := mp.get_context('spawn').Value('i')], 2); print(counter.value)"
    )
    assert printed(run(work, main)) == ["500"]


@pytest.mark.parametrize(("method", "outcome"), [("fork", "crash"), ("spawn", "ok")])
def test_a_fork_cannot_use_a_gpu_once_its_parent_has(run, method, outcome):
    main = f"torch.ones(1).cuda(); mp.start_processes(work, nprocs=1, start_method={method!r})"
    result = run("def work(rank):\n    torch.ones(1).cuda()\n", main)
    assert result.outcome == outcome
    assert ("Cannot re-initialize CUDA" in str(result)) == (method == "fork")


def test_a_pool_that_makes_a_group_is_told_that_it_has_no_ranks(run):
    result = run(SUM, "mp.get_context('fork').Pool(1).starmap(work, [(0, 1)])")
    assert verdict(result) == ("undecided", "unsupported", [])
    assert "workers of a Pool" in result.findings[0].message
    assert "started no ranks" in result.notices[0]


def test_ranks_are_numbered_anew_for_each_spawn(run):
    work = """
    def work(rank, world):
        join_in(rank, world)
        if (rank, world) != (2, 3):
            print(total(rank))
    """
    result = run(work, "mp.spawn(work, (2,), 2); mp.spawn(work, (3,), 3)")
    assert verdict(result) == ("hang", "left-early", [2])
    assert [rank.stdout for rank in result.ranks] == ["3\n", "3\n", ""]


def test_a_failure_is_got_past_only_if_the_parent_saw_it(run):
    work = "def work(rank, fails):\n    join_in(rank, 2)\n    assert not (rank and fails)"
    seen = run(work, "print(codes(start(2, True)), codes(start(2, False)))")
    assert (seen.outcome, seen.findings[0].kind) == ("ok", "warning")
    assert seen.parent.stdout == "[0, 1] [0, 0]\n"
    unseen = run(work, "[p.join() for p in start(2, True)]; codes(start(2, False))")
    assert verdict(unseen) == ("crash", "exception", [1])


def test_the_parent_may_be_rank_0(run):
    main = """
    for rank in (1, 2):
        mp.Process(target=work, args=(rank,)).start()
    work(0)
    """
    result = run(SUM, main)
    assert (result.outcome, result.notices, result.parent) == ("ok", [], None)
    assert [rank.stdout for rank in result.ranks] == ["6\n"] * 3


def test_the_parent_may_serve_the_store(run):
    work = """
    def work(rank, port):
        store = dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        store.set(f"sum{rank}", str(total(rank)))
    """
    main = """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    start(2, store.port)
    print(store.get("sum0"), store.get("sum1"))
    """
    assert printed(run(work, main)) == ["b'3' b'3'"]


def test_queues_pipes_and_events_take_virtual_time_and_repeat(run):
    work = """
    def work(rank, results, pipe, go, together):
        join_in(rank, 2)
        together.wait()
        go.wait()
        time.sleep(1000 * rank)
        results.put((rank, total(rank), torch.full([2], rank)))
        if rank == 0:
            pipe.send(pipe.recv() * 2)
        together.wait(5000)
    """
    main = """
    mp.set_start_method("spawn")
    results, (near, far), go, together = mp.Queue(), mp.Pipe(), mp.Event(), mp.Barrier(2)
    processes, began = start(2, results, far, go, together), time.time()
    try:
        results.get(timeout=600)
    except queue.Empty:
        print(round(time.time() - began))
    go.set()
    print(sorted(results.get() for _ in processes), round(time.time() - began))
    near.send(21), far.close()
    print(near.recv(), codes(processes), near.poll())
    """
    first, second = run(work, main), run(work, main)
    assert printed(first) == [
        "600",
        "[(0, 3, tensor([0, 0])), (1, 3, tensor([1, 1]))] 1600",
        "42 [0, 0] True",
    ]
    assert (first.deterministic, first.digest) == (True, second.digest)


def test_results_longer_than_a_pipe_get_through(run):
    work = """
    def work(rank, results):
        join_in(rank, 2, timeout=timedelta(seconds=1))
        results.put(b"x" * 300_000), results.put(b"y" * 100_000)
        total(rank)
    """
    main = """
    processes = start(2, results := mp.get_context("spawn").Queue())
    print(sum(len(results.get(timeout=5)) for _ in range(4)), codes(processes))
    """
    assert printed(run(work, main)) == ["800000 [0, 0]"]


def test_a_manager_and_shared_tensors_carry_results(run):
    work = """
    def work(rank, table, tensor):
        join_in(rank, 2)
        table[rank] = tensor[rank] = total(rank)
    """
    main = """
    with mp.get_context("fork").Manager() as manager:
        mp.spawn(work, (table := manager.dict(), tensor := torch.zeros(2)), 2)
        print(sorted(table.items()), tensor.tolist())
    """
    result = run(work, main)
    assert (printed(result), len(result.ranks)) == (["[(0, 3), (1, 3)] [3.0, 3.0]"], 2)


def test_a_parent_that_polls_without_sleeping_lets_the_ranks_run(run):
    main = """
    processes = start(3)
    while any(process.is_alive() for process in processes):
        pass
    print(codes(processes))
    """
    assert printed(run(SUM, main)) == ["[0, 0, 0]"]


def test_exit_codes_and_signals_are_the_real_ones(run):
    work = """
    def work(rank):
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        [time.sleep, time.sleep, time.sleep, sys.exit, os._exit, crash][rank](40 + rank)

    def crash(_):
        import ctypes
        ctypes.string_at(0)
    """
    main = """
    processes = start(6)
    time.sleep(1)
    processes[0].terminate(), processes[1].terminate(), os.kill(processes[2].pid, signal.SIGKILL)
    time.sleep(1)
    print([process.exitcode for process in processes])
    """
    assert run(work, main).parent.stdout == "[7, -15, -9, 43, 44, -11]\n"


def test_the_spawn_method_keeps_its_rules(run):
    work = "def work(rank):\n    print(made_by_the_parent)"
    result = run(work, "made_by_the_parent = 1; mp.spawn(work)")
    assert result.ranks[0].error.type == "NameError"
    result = run(work, "mp.spawn(lambda rank: None)")
    assert "pickle" in result.findings[0].message


def test_each_rank_has_a_virtual_gpu_and_none_of_torchruns_variables(run):
    work = """
    def work(rank, given):
        join_in(rank, 5, "nccl")
        print(total(rank, f"cuda:{rank}"), given.device, "RANK" in os.environ)
    """
    main = "print(torch.cuda.device_count()); mp.spawn(work, [torch.ones(1).cuda(2)], 5)"
    result = run(work, main)
    assert (printed(result), result.ranks[4].stdout) == (["4"], "15 cuda:2 False\n")


def test_faults_hit_spawned_ranks(run):
    faults = ["crash: {rank: 2, before: all_reduce}", "stall: {rank: 3, before: all_reduce}"]
    result = run(SUM, "print(codes(start(3)))", faults=faults)
    assert verdict(result) == ("crash", "died", [2])
    assert result.parent.stdout == "[1, 1, -9]\n"
    assert [fault.why_not for fault in result.faults] == [None, "the program started only 3 ranks"]


def test_no_rank_outlives_a_parent_that_dies(run):
    work = "def work(rank):\n    print(os.getpid()), time.sleep(100)"
    result = run(work, "start(2); time.sleep(1); os._exit(3)")
    assert result.findings[0].message == "the parent ended with os._exit(3)"
    until = time.monotonic() + 10  # they are not dryrank's children, so it cannot wait for them
    while any(is_running(int(rank.stdout)) for rank in result.ranks):
        assert time.monotonic() < until
        time.sleep(0.01)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_where_there_is_no_fork_each_is_a_fresh_interpreter(run, monkeypatch):
    monkeypatch.setenv("DRYRANK_FORK", "0")
    work = "def work(rank, results):\n    join_in(rank, 2)\n    results.put(total(rank))"
    main = """
    mp.spawn(work, (results := mp.get_context("spawn").Queue(),), 2)
    print(results.get(), results.get())
    """
    assert printed(run(work, main)) == ["3 3"]
