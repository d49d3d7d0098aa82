import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.running import lines, run, values, verdict

TIMEOUT = 0.1


@pytest.fixture(autouse=True)
def no_noise(monkeypatch):
    monkeypatch.setattr("emulator.comm.workloads._NOISE", 0)


def compute(seconds=0.4, work=lambda: sum(range(1000))):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        work()


def in_a_message(rank):
    (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)


def in_a_store(rank):
    store = dist.distributed_c10d._get_default_store()
    store.wait(["done"], timedelta(seconds=TIMEOUT)) if rank else store.set("done", "1")


def in_new_group(rank):
    dist.new_group(timeout=timedelta(seconds=TIMEOUT))


@pytest.mark.parametrize(
    "meet", [lambda rank: dist.barrier(), in_a_message, in_a_store, in_new_group]
)
def test_a_wait_that_real_computation_would_outlast_is_undecided(meet):
    def program(rank):
        compute(0.4 * (rank == 0))
        meet(rank)

    result = run(program, timeout=TIMEOUT)
    assert verdict(result) == ("undecided", "uneven-work", [])
    assert "meet(rank)" in lines(result.findings[0], 0)


def test_both_times_are_given_and_neither_enters_the_digest(isolation):
    def program(rank, seconds):
        dist.barrier()
        compute(seconds[rank])
        dist.all_reduce(torch.ones(1))

    idle, busy = (
        run(program, args=(it,), timeout=TIMEOUT, isolation=isolation)
        for it in ([0, 0], [0.1, 0.5])
    )
    words = busy.findings[0].message.split()
    used = [float(words[at + 1]) for at, word in enumerate(words) if word == "used"]
    assert used == pytest.approx([500, 100], abs=60)
    assert (idle.outcome, idle.digest) == ("ok", busy.digest)


def test_work_that_overlaps_a_message_keeps_nobody_waiting():
    def program(rank):
        work = dist.irecv(torch.ones(1), 0) if rank else None
        compute(0.3)
        (work or dist.isend(torch.ones(1), 1)).wait()

    assert values(program, timeout=TIMEOUT) == [None, None]


def test_work_on_a_thread_counts_while_its_rank_waits_for_it():
    def program(rank):
        with ThreadPoolExecutor() as pool:
            pool.submit(compute, 0.4 * rank).result()
        dist.barrier()

    assert verdict(run(program, timeout=TIMEOUT)) == ("undecided", "uneven-work", [])


def test_a_wait_in_a_patient_group_makes_up_for_it():
    def program(rank):
        patient = dist.new_group(timeout=timedelta(hours=1))
        compute(0.4 * rank)
        dist.barrier(patient)
        dist.barrier()

    assert values(program, timeout=TIMEOUT) == [None, None]


def test_small_differences_do_not_add_up_across_messages():
    def program(rank):
        for _ in range(8):
            compute(0.06 * rank)
            in_a_message(rank)
        dist.barrier()

    assert values(program, timeout=0.3) == [None, None]


def test_arithmetic_on_a_gpu_does_not_count():
    def program(rank):
        dist.all_reduce(torch.ones(1).cuda())
        weight = torch.ones(400, 400, device="cuda", requires_grad=True)
        compute(0.6 * rank, lambda: (weight @ weight).sum().backward())
        dist.all_reduce(torch.ones(1).cuda())

    assert values(program, backend="nccl", timeout=0.2) == [None, None]


def test_imports_do_not_count(script, monkeypatch, tmp_path):
    script("from tests.comm.test_workloads import compute\ncompute()", "slow_to_import.py")
    monkeypatch.syspath_prepend(tmp_path)

    def program(rank):
        if rank:
            import slow_to_import  # noqa: F401
        dist.barrier()

    assert values(program, timeout=TIMEOUT, isolation="process") == [None, None]


def test_a_certain_fault_keeps_its_outcome_and_the_doubt_can_be_silenced():
    def program(rank, fails):
        compute(0.3 * rank)
        dist.barrier()
        assert not (fails and rank)

    failed = run(program, args=(True,), timeout=TIMEOUT)
    assert [finding.code for finding in failed.findings] == ["exception"]
    assert run(program, args=(False,), timeout=TIMEOUT, ignore=["uneven-work"]).passed


@pytest.mark.parametrize(("senders", "outcome"), [((1, 2), "ok"), ((2, 1), "undecided")])
def test_messages_count_in_the_order_of_their_calls_whichever_arrives_first(senders, outcome):
    def program(rank):
        if rank:
            compute(0.3 * rank)
            time.sleep(0.1 * (rank == senders[0]))
            dist.send(torch.ones(1), 0)
        else:
            for work in [dist.irecv(torch.ones(1), sender) for sender in senders]:
                work.wait()

    assert run(program, world=3, timeout=0.45).outcome == outcome
