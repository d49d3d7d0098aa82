"""A large blocking all-reduce works on the ranks' own memory, and nothing shows that it does."""

import functools
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from emulator.hosts.process import child
from emulator.model.borrowed_buffers import BLOCK
from tests.running import run

LENGTH = 3 * BLOCK // 4 + 7  # more than a block for each of three ranks, with a ragged end


@functools.cache
def noise(rank):
    return torch.randn(LENGTH, generator=torch.Generator().manual_seed(rank))


def reduce_noise(rank, lenders, op="SUM"):
    values = noise(rank).clone()
    address = values.data_ptr()
    if work := dist.all_reduce(values, getattr(dist.ReduceOp, op), async_op=rank not in lenders):
        work.wait()
    assert values.data_ptr() == address
    return values.numpy().tobytes()


@pytest.mark.parametrize("op", ["SUM", "AVG"])
def test_loans_copies_and_a_mix_give_the_same_bits_and_digest(isolation, op):
    expected = sum(map(noise, range(3))) / (3 if op == "AVG" else 1)
    copied, *others = (
        run(reduce_noise, 3, args=(lenders, op), isolation=isolation)
        for lenders in ((), (1,), (0, 1, 2))
    )
    total = torch.frombuffer(bytearray(copied.values[0]), dtype=torch.float32)
    assert torch.allclose(total, expected, atol=1e-5)
    for result in others:
        assert (result.outcome, result.digest) == ("ok", copied.digest)
        assert set(result.values) == {copied.values[0]}


def test_ranks_on_threads_may_take_turns_with_one_tensor():
    shared = torch.empty(LENGTH)

    def program(rank):
        dist.all_reduce(shared.fill_(rank + 1))
        return shared.div_(2).unique().tolist()

    assert run(program, 3).values == [[3.0]] * 3


def test_an_array_stays_tied_to_its_tensor():
    shared = torch.ones(LENGTH)
    array = shared.numpy()
    assert run(lambda rank: dist.all_reduce(shared), 2).outcome == "ok"
    assert array[-1] == 2


def test_a_tensor_keeps_its_values_when_the_all_reduce_times_out(isolation):
    def program(rank):
        group = dist.new_group(timeout=timedelta(seconds=1))
        values = torch.ones(LENGTH)
        if rank == 0:
            with pytest.raises(RuntimeError, match="Timed out"):
                dist.all_reduce(values, group=group)
        dist.barrier()
        return values.unique().tolist()

    assert run(program, 2, isolation=isolation).values == [[1.0]] * 2


def test_a_lender_that_is_really_killed_is_a_lost_peer():
    def program(rank):
        pids = [None] * 2
        dist.all_gather_object(pids, os.getpid())
        if rank == 1:
            os.kill(pids[0], signal.SIGKILL)
        dist.all_reduce(torch.ones(LENGTH))

    result = run(program, 2, isolation="process")
    assert (result.outcome, result.culprits) == ("crash", [0])
    assert "Connection closed by peer" in result.ranks[1].error.message


def test_a_window_has_no_name_once_it_is_in_use():
    def program(rank):
        dist.all_reduce(torch.ones(LENGTH))
        maps = Path("/proc/self/maps").read_text().splitlines()
        return [line.endswith("(deleted)") for line in maps if ".window" in line]

    if not Path("/proc/self/maps").exists():
        pytest.skip("only Linux lists a process's mappings there")
    assert run(program, 2, isolation="process").values == [[True]] * 2


def test_a_rank_with_no_room_for_a_window_sends_a_copy(monkeypatch):
    def full(path):
        raise OSError("No space left on device")

    expected = run(reduce_noise, 2, args=((),)).values
    monkeypatch.setattr(child, "create_window", full)
    result = run(reduce_noise, 2, args=((0, 1),), isolation="process")
    assert set(result.values) == set(expected)


def test_a_tensor_stays_where_it_is_beside_a_work_that_is_watched():
    def program(rank):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(1)
        reduce_noise(rank, lenders=(0, 1))
        work.wait()

    assert run(program, 2).outcome == "ok"


@pytest.mark.parametrize("length", [1, 1000, LENGTH])
def test_a_rank_that_is_alone_keeps_its_values(length):
    def program(rank):
        dist.all_reduce(values := noise(rank)[:length].clone())
        return torch.equal(values, noise(rank)[:length])

    assert run(program, 1).values == [True]
