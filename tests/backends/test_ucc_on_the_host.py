"""Emulated UCC on CPU tensors. `tests/ucc` holds the real library to the same cases."""

import pytest
import torch
import torch.distributed as dist

from tests.backends.ucc_cases import CASES, values_of
from tests.running import error_of, run, scenario, values, verdict


@pytest.mark.parametrize("name", CASES)
def test_the_emulator_does_what_the_library_does(name):
    seen, expected = values_of(name, gpus=0)
    assert seen == expected


def every_size(rank, world):
    sums = []
    for length in (1, 5, 1500, 9001):
        own = torch.arange(length) + rank
        total, at_root, shared, share = (own.clone() for _ in range(4))
        gathered, exchanged = (torch.zeros(world * length, dtype=torch.int64) for _ in range(2))
        dist.all_reduce(total)
        dist.reduce(at_root, world - 1)
        dist.broadcast(shared, world // 2)
        dist.reduce_scatter(share, [own * member for member in range(world)])
        dist.all_gather_into_tensor(gathered, own)
        dist.all_to_all_single(exchanged, torch.cat([own * member for member in range(world)]))
        dist.barrier()
        sums.append([each.tolist() for each in (total, shared, share, gathered, exchanged)])
        sums.append(at_root.tolist() if rank == world - 1 else None)
    return sums


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("world", [1, 2, 5, 6, 11, 18])
def test_every_algorithm_gives_gloos_integers(world):
    on_ucc, on_gloo = (
        values(every_size, world, args=(world,), backend=it, gpus=0) for it in ("ucc", "gloo")
    )
    assert on_ucc == on_gloo


def test_a_mismatch_that_goes_through_is_still_named():
    steps = "[broadcast: {ranks: 0}, all_reduce: {ranks: 1-2}]"
    result = scenario(f"{{world: 3, backend: ucc, gpus: 0, steps: {steps}}}")
    assert verdict(result) == ("mismatch", "kind-mismatch", [0])
    assert [rank.status for rank in result.ranks] == ["finished"] * 3


def test_a_run_without_data_ends_as_one_with_data():
    steps = "[all_reduce: {bytes: 1MiB}, broadcast: {ranks: 0-3}, gather: {ranks: 0-3}]"
    text = "{world: 5, backend: ucc, gpus: 0, timeout: 1s, data: %s, steps: " + steps + "}"
    with_data, without = (scenario(text % flag) for flag in ("true", "false"))
    assert [rank.status for rank in without.ranks] == ["failed"] + ["finished"] * 4
    assert str(without) == str(with_data)


def test_cpu_and_gpu_tensors_meet_in_one_collective():
    def program(rank):
        own = torch.tensor([rank * 2.0], device=f"cuda:{rank}" if rank % 2 else "cpu")
        dist.all_reduce(own, dist.ReduceOp.AVG)
        return own.item()

    assert values(program, 4, backend="ucc") == [3] * 4


def test_a_half_precision_sum_that_returns_unreduced_is_a_finding():
    result = run(lambda rank: dist.all_reduce(torch.ones(2).half()), backend="ucc")
    assert verdict(result) == ("mismatch", "not-reduced", [0, 1])


def test_a_large_half_precision_sum_raises():
    def program(rank):
        return error_of(dist.all_reduce, torch.ones(5000).half())

    assert values(program, backend="ucc") == ["RuntimeError: Operation is not supported"] * 2


@pytest.mark.parametrize(
    ("step", "fault", "failed"),
    [
        ("all_reduce", "partition: {rank: 0, peers: 2}", [0, 2]),
        ("broadcast", "partition: {rank: 1, peers: 2}", []),
        ("broadcast", "partition: {rank: 0, peers: 2}", [2]),
    ],
)
def test_a_fault_holds_up_only_those_whose_messages_it_stops(step, fault, failed):
    faults = f"[{fault[:-1]}, at: 1s}}]"
    steps = f"[barrier, compute: 2s, {step}]"
    result = scenario(f"{{world: 4, backend: ucc, gpus: 0, steps: {steps}, faults: {faults}}}")
    assert [rank.rank for rank in result.ranks if rank.status == "failed"] == failed
