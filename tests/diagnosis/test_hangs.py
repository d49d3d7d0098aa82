import collections
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import error_of, lines, run, verdict


@pytest.fixture(params=[0, 1, 2])
def seed(request):
    return request.param


def diagnosed(program, world, **options):
    result = run(program, world, **options)
    assert len(result.findings) == 1, str(result)
    return verdict(result)


def test_a_rank_that_leaves_a_step_early_is_blamed(seed):
    def program(rank):
        for _ in range(2 if rank == 3 else 3):
            time.sleep(rank)
            dist.all_reduce(torch.ones(1))

    assert diagnosed(program, 8, seed=seed) == ("hang", "left-early", [3])


def test_a_rank_that_waits_alone_is_blamed(seed):
    def program(rank):
        time.sleep(rank)
        if rank == 0:
            dist.barrier()

    assert diagnosed(program, 4, seed=seed) == ("hang", "left-early", [0])


def test_a_rank_that_skips_a_broadcast_is_blamed_though_some_got_through(seed):
    def program(rank):
        if rank != 3:
            dist.broadcast(torch.ones(1), 0)

    assert diagnosed(program, 4, seed=seed) == ("hang", "left-early", [3])


def test_a_cycle_across_groups_blames_the_minority(seed):
    def program(rank):
        groups = [dist.new_group(), dist.new_group()]
        for group in reversed(groups) if rank == 1 else groups:
            dist.all_reduce(torch.ones(1), group=group)

    assert diagnosed(program, 4, seed=seed) == ("hang", "deadlock", [1])


def test_a_symmetric_cycle_of_pairs_blames_everyone_on_it_and_no_bystander(seed):
    def program(rank):
        pairs = [dist.new_group([first, (first + 1) % 3]) for first in range(3)]
        if rank < 3:
            dist.barrier(pairs[rank])
        dist.barrier()

    assert diagnosed(program, 4, seed=seed) == ("hang", "deadlock", [0, 1, 2])


def test_a_receive_against_a_barrier_blames_the_receiver(seed):
    def program(rank):
        if rank == 2:
            dist.recv(torch.ones(1))
        dist.barrier()

    assert diagnosed(program, 4, seed=seed) == ("hang", "deadlock", [2])


def test_tags_that_differ_deadlock():
    def program(rank):
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, tag=rank)

    result = run(program)
    assert verdict(result) == ("hang", "deadlock", [0, 1])
    assert "tag=1" in str(result)


def test_a_deadlock_is_seen_through_polling():
    def program(rank):
        groups = [dist.new_group(), dist.new_group()]
        time.sleep(rank)
        work = dist.barrier(groups[rank], async_op=True)
        while not work.is_completed():
            time.sleep(1)
        work.wait()

    assert diagnosed(program, 2) == ("hang", "deadlock", [0, 1])


def test_the_chain_is_followed_to_the_slow_rank(seed):
    def program(rank):
        if rank == 0:
            time.sleep(100)
        else:
            dist.recv(torch.ones(1), rank - 1)
        if rank < 3:
            dist.send(torch.ones(1), rank + 1)

    result = run(program, 4, timeout=60, seed=seed)
    assert verdict(result) == ("timeout", "slow-rank", [0])
    assert lines(result.findings[0], 0) == ["time.sleep(100)"]


def test_a_rank_that_sleeps_and_then_leaves_is_a_hang_not_a_timeout():
    def program(rank):
        time.sleep(100) if rank == 1 else dist.barrier()

    assert diagnosed(program, 3, timeout=60) == ("hang", "left-early", [1])


def test_a_rank_that_sleeps_for_ever_is_stuck(isolation):
    def program(rank):
        while rank == 1:
            time.sleep(10)
        dist.barrier()

    result = run(program, 2, isolation=isolation)
    assert verdict(result) == ("hang", "endless-poll", [1])
    assert [rank.status for rank in result.ranks] == ["failed", "stuck"]


def test_a_timeout_that_the_program_survives_is_a_warning():
    def program(rank):
        time.sleep(10 * rank)
        return error_of(dist.barrier), error_of(dist.barrier), round(time.monotonic() - 1000)

    result = run(program, timeout=5)
    assert verdict(result) == ("ok", "slow-rank", [])
    first, second, seconds = result.values[0]
    assert first.endswith("Timed out waiting 5000ms for recv operation to complete")
    assert (second, seconds) == ("RuntimeError: Application timeout caused pair closure", 5)
    assert "Connection closed by peer" in result.values[1][0]


def test_a_timeout_turned_into_an_exit_status_is_still_the_cause():
    def program(rank):
        if rank and error_of(dist.barrier):
            raise SystemExit(1)

    assert diagnosed(program, 3) == ("hang", "left-early", [0])


def test_a_dropped_isend_loses_its_message():
    def program(rank):
        if rank == 0:
            dist.isend(torch.ones(1), 1)
        else:
            time.sleep(1)
            dist.recv(torch.ones(1), 0)
        dist.barrier()

    result = run(program)
    assert result.outcome == "hang"
    assert "dist.isend(torch.ones(1), 1)" in lines(result.findings[0], 0)


def test_a_dropped_isend_that_gets_through_is_a_warning():
    def program(rank):
        if rank == 0:
            time.sleep(1)
            dist.isend(torch.ones(1), 1)
        else:
            dist.recv(torch.ones(1), 0)
        dist.barrier()

    assert diagnosed(program, 2) == ("ok", "work-dropped", [])


def open_store(rank, world):
    return dist.TCPStore("localhost", 1234, world, rank == 0, timedelta(seconds=30))


def test_a_key_that_is_never_set_is_named_with_its_near_miss(seed):
    def program(rank):
        store = open_store(rank, 3)
        store.set("config", "1")
        store.get("confgi" if rank == 2 else "config")
        dist.barrier()

    result = run(program, 3, seed=seed)
    assert verdict(result) == ("hang", "key-never-set", [2])
    assert "'confgi'" in result.findings[0].message
    assert "does hold 'config'" in str(result)


def test_a_key_that_is_polled_for_ever_is_never_set():
    def program(rank):
        store = open_store(rank, 3)
        while rank == 0 and not store.check(["done"]):
            time.sleep(10)

    assert diagnosed(program, 3) == ("hang", "key-never-set", [0])


def test_a_key_that_is_set_too_late_is_a_timeout(seed):
    def program(rank):
        store = open_store(rank, 3)
        if rank == 2:
            time.sleep(40)
            store.set("ready", "1")
        else:
            store.wait(["ready"])

    assert diagnosed(program, 3, seed=seed) == ("timeout", "slow-rank", [2])


def test_a_server_that_leaves_its_clients_is_blamed():
    def program(rank):
        store = open_store(rank, 2)
        if rank:
            store.get("never")

    result = run(program)
    assert verdict(result) == ("hang", "left-early", [0])
    assert result.ranks[1].error.type == "DistNetworkError"


@pytest.mark.parametrize("absent", [0, 2])
@pytest.mark.parametrize("method", ["env://", "tcp://localhost:2345", "file://{}/store"])
@pytest.mark.parametrize("comes_late", [False, True])
def test_a_rank_missing_from_the_rendezvous_is_blamed(method, absent, comes_late, tmp_path):
    def program(rank):
        if rank == absent:
            if not comes_late:
                return
            time.sleep(100)
        dist.init_process_group("gloo", method.format(tmp_path), timedelta(seconds=2), 3, rank)

    result = dryrank.run(program, 3)
    assert (result.outcome, result.culprits) == ("timeout" if comes_late else "hang", [absent])
    assert len(result.findings) == 1, str(result)


def test_a_thousand_ranks_fold_into_ranges():
    result = run(lambda rank: rank == 700 or dist.barrier(), 1000)
    assert verdict(result) == ("hang", "left-early", [700])
    assert "ranks 0-699, 701-999" in str(result)
    assert str(result).count("\n") < 12


def test_all_that_wait_for_a_key_count_whenever_they_began():
    def program(rank):
        store = open_store(rank, 4)
        time.sleep(rank)
        if rank != 1:
            store.get("never")
        dist.barrier()

    assert diagnosed(program, 4) == ("hang", "key-never-set", [1])


def test_several_ranks_that_poll_for_ever_are_found(tmp_path):
    def program(rank):
        while rank and not os.path.exists(tmp_path / "ready"):
            time.sleep(10)

    result = run(program, 4, outside_wait=0.1)
    assert verdict(result) == ("hang", "endless-poll", [1, 2, 3])


def test_a_long_counted_wait_is_no_endless_poll():
    class Timer:
        ticks = 0

    def program(rank):
        timer = Timer()
        for _ in range(1500):
            time.sleep(1)
        while timer.ticks < 1500:
            timer.ticks += 1
            time.sleep(1)
        dist.barrier()

    assert run(program).outcome == "ok"


def test_an_operation_that_fails_with_nobody_waiting_is_no_warning():
    def program(rank):
        if rank == 0:
            dist.all_reduce(torch.ones(1), async_op=True)

    result = run(program, 3)
    assert verdict(result) == ("hang", "left-early", [0])
    assert lines(result.findings[0], 0) == ["dist.all_reduce(torch.ones(1), async_op=True)"]


def test_giving_up_after_retries_still_blames_the_slow_rank():
    def program(rank):
        time.sleep(100 * (rank == 2))
        if all(error_of(dist.barrier) for _ in range(3)):
            raise RuntimeError("gave up")

    result = run(program, 4, timeout=10)
    assert verdict(result) == ("timeout", "slow-rank", [2])
    assert "then raised RuntimeError: gave up" in str(result)


def test_a_rank_that_leaves_a_mesh_is_outvoted_by_all_its_groups():
    def program(rank):
        pair = dist.new_subgroups(2)[0]
        across = dist.new_subgroups_by_enumeration([[0, 2, 4], [1, 3, 5]])[0]
        for _ in range(1 if rank == 2 else 2):
            dist.barrier(pair)
            dist.barrier(across)

    assert diagnosed(program, 6) == ("hang", "left-early", [2])


def over_rows():
    for _ in [{"id": None}] * 2500:
        time.sleep(0.01)


def until_a_tensor_has_counted():
    count = torch.tensor(0)
    while count < 2500:
        count = count + 1
        time.sleep(0.01)


def until_a_queue_is_empty():
    jobs = collections.deque([None] * 2500)
    while jobs:
        jobs.pop()
        time.sleep(0.01)


@pytest.mark.parametrize("loop", [over_rows, until_a_tensor_has_counted, until_a_queue_is_empty])
def test_a_finite_loop_of_sleeps_runs_to_its_end(loop):
    def program(rank):
        if rank == 0:
            loop()
        dist.barrier()

    result = run(program)
    assert (result.outcome, round(result.virtual_seconds)) == ("ok", 25)


@pytest.mark.parametrize("then", [lambda store: time.sleep(500), lambda store: store.get("seen")])
def test_a_poller_that_was_left_asleep_sees_the_file_in_time(then, tmp_path):
    def program(rank):
        store = open_store(rank, 2)
        if rank == 0:
            time.sleep(100)
            (tmp_path / "ready").touch()
            return then(store) and None
        while not os.path.exists(tmp_path / "ready"):
            time.sleep(0.01)
        store.set("seen", "1")
        return round(time.monotonic() - 1000)

    assert run(program).values == [None, 100]


def test_of_keys_numbered_by_rank_the_missing_ones_owner_is_blamed():
    def program(rank):
        store = open_store(rank, 4)
        if rank != 2:
            store.set(f"step7/ready{rank}", "1")
        time.sleep(rank)
        store.wait([f"step7/ready{other}" for other in range(4)])

    assert diagnosed(program, 4) == ("hang", "key-never-set", [2])
