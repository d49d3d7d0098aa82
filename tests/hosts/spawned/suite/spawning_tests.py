"""Tests as projects write them, with no thought of dryrank. Some fail on purpose."""

import multiprocessing
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.testing._internal.common_distributed import (
    MultiProcContinuousTest,
    MultiProcessTestCase,
    requires_nccl,
    skip_if_lt_x_gpu,
)

import dryrank

needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")


def join_in(rank, world=2, backend="gloo"):
    options = dist.ProcessGroupNCCL.Options(True) if backend == "nccl" else None
    address = "tcp://127.0.0.1:29533"
    dist.init_process_group(backend, address, rank=rank, world_size=world, pg_options=options)


def total(rank, device="cpu"):
    dist.all_reduce(value := torch.tensor(rank + 1, device=device))
    return value.item()


def add_up(rank, backend, results):
    join_in(rank, backend=backend)
    results.put(total(rank, f"cuda:{rank}" if backend == "nccl" else "cpu"))
    print("printed by", rank)


def leave_early(rank):
    join_in(rank, 3)
    if rank != 1:
        total(rank)


def forget_to_wait(rank):
    join_in(rank)
    work = dist.all_reduce(value := torch.ones(1), async_op=True)
    value += 1
    work.wait()


def start(target, count, *args):
    processes = [multiprocessing.Process(target=target, args=(n, *args)) for n in range(count)]
    for process in processes:
        process.start()
    return processes


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=needs_gpus), "ucc"])
def test_spawn(backend, capfd):
    results = mp.get_context("spawn").SimpleQueue()
    mp.spawn(add_up, (backend, results), nprocs=2)
    assert (results.get(), results.get()) == (3, 3)
    assert "printed by 1" in capfd.readouterr().out


def test_a_failure_that_is_expected():
    with pytest.raises(mp.ProcessRaisedException):
        mp.spawn(leave_early, nprocs=3)


def test_hang_under_spawn():
    mp.start_processes(leave_early, nprocs=3, start_method="fork")


def test_hang_that_nobody_looks_at():
    for process in start(leave_early, 3):
        process.join()


def test_race_that_nobody_looks_at():
    mp.spawn(forget_to_wait, nprocs=2)


def test_result_that_never_comes():
    start(add_up, 2, "gloo", results := multiprocessing.Queue())
    for _ in range(3):
        results.get()


def test_the_clock_goes_on_from_the_real_one():
    began = time.time()
    start(time.sleep, 1)[0].join()
    time.sleep(100)
    assert time.time() - began == pytest.approx(100, abs=20)


def test_the_clock_is_real_again():
    assert time.time() == pytest.approx(os.times().elapsed + BOOTED, abs=20)


BOOTED = time.time() - os.times().elapsed


@needs_gpus
def test_one_process_on_nccl():
    join_in(0, 1, "nccl")
    assert total(4, "cuda") == 5
    dist.destroy_process_group()


def test_pools_and_data_loaders_stay_real():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]
    loader = torch.utils.data.DataLoader(range(2), num_workers=1)
    assert [batch.item() for batch in loader] == [0, 1]


def join_for_real(file):
    dist.init_process_group("gloo", f"file://{file}", rank=0, world_size=1)
    return total(0)


def test_a_pool_is_as_real_during_a_run(tmp_path):
    start(abs, 1)[0].join()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(join_for_real, [tmp_path / "store"]) == [1]


def test_a_pool_has_no_gpus():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.starmap(join_in, [(0, 1, "nccl")])


def look_around(rank):
    assert torch.is_grad_enabled()
    assert multiprocessing.parent_process().is_alive()


def test_a_rank_is_outside_the_parents_blocks():
    with torch.inference_mode():
        mp.spawn(look_around)


def take(rank, tasks):
    assert tasks.get(timeout=10) == 1


def test_a_thread_from_before_the_run_may_feed_a_rank():
    threading.Timer(0.7, (tasks := mp.get_context("spawn").Queue()).put, [1]).start()
    mp.spawn(take, [tasks])


def answer_early(rank, results):
    join_in(rank)
    results.put(rank)
    total(rank)


@pytest.mark.parametrize("test", ["first", "next"])
def test_ranks_that_nobody_joins_free_their_port(test):
    start(answer_early, 2, results := multiprocessing.Queue())
    assert {results.get(), results.get()} == {0, 1}


def spin(rank):
    os.kill(os.getppid(), signal.SIGUSR1)
    while True:
        pass


def test_cut_short_from_outside():
    signal.signal(signal.SIGUSR1, lambda *_: pytest.fail("out of time"))
    mp.spawn(spin, nprocs=2)


def serve(rank, questions, answers):
    join_in(rank)
    while questions[rank].get():
        answers.put(total(rank))


class TestWorkersOfAFixture:
    @pytest.fixture(scope="class")
    @staticmethod
    def ask():
        questions, answers = [multiprocessing.Queue() for _ in range(2)], multiprocessing.Queue()
        processes = start(serve, 2, questions, answers)
        yield lambda: [queue.put(True) for queue in questions] and [answers.get(), answers.get()]
        for queue, process in zip(questions, processes, strict=True):
            queue.put(False)
            process.join()

    def test_first(self, ask):
        assert ask() == [3, 3]

    @pytest.mark.ranks(3, backend="gloo")
    def test_marked_meanwhile(self, rank):
        assert (total(rank), torch.cuda.is_available()) == (6, False)

    def test_after_a_run_of_its_own(self, ask):
        assert dryrank.run(total, 4, "gloo").values == [10] * 4
        assert ask() == [3, 3]


class TestOneRunForBoth:
    @pytest.fixture(scope="class")
    @staticmethod
    def store():
        return dist.TCPStore("127.0.0.1", 0, 1, True)

    def test_a_refusal_that_is_caught(self, store):
        with pytest.raises(dryrank.UnsupportedError):
            dist.ProcessGroupGloo(store, 0, 1, enable_reconfigure=True)

    def test_an_earlier_refusal_is_not_held_against_this_one(self, store):
        with pytest.raises(dist.DistStoreError):
            store.wait(["nobody sets this"], timedelta(seconds=1))


class TestEachItsOwn(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def join_in(self, backend):
        store = dist.FileStore(self.file_name, 2)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=2)

    @requires_nccl()
    @skip_if_lt_x_gpu(2)
    def test_on_gpus(self):
        self.join_in("nccl")
        assert total(self.rank, f"cuda:{self.rank}") == 3

    @skip_if_lt_x_gpu(8)
    def test_with_too_few_gpus(self):
        self.fail("it should have been skipped")

    def test_deadlock(self):
        self.join_in("gloo")
        dist.recv(torch.zeros(1), 1 - self.rank)


class TestKeptWorkers(MultiProcContinuousTest):
    world_size = 2
    timeout = timedelta(seconds=20)

    @classmethod
    def backend_str(cls, device_type=None):
        return "nccl"

    def test_1_sum(self):
        assert total(self.rank, f"cuda:{self.rank}") == 3

    def test_2_again(self):
        assert total(self.rank + 1, f"cuda:{self.rank}") == 5

    def test_3_wrong(self):
        assert total(self.rank, f"cuda:{self.rank}") == 4
