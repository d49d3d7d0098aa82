"""Counting operations and their bytes."""

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import run


def program(rank):
    pair, tensor = dist.new_group([0, 1]), torch.ones(4, device=rank)
    with dryrank.mark("step") as step:
        for _ in range(3):
            dist.all_gather([torch.empty_like(tensor) for _ in range(3)], tensor)
        with dryrank.mark("reduce"):
            dist.all_reduce(tensor)
    if rank < 2:
        dist.all_reduce(tensor.double(), group=pair)
    return step.count("all_gather"), step.count(), step.bytes("all_reduce")


@pytest.mark.parametrize("backend", ["gloo", "nccl", "ucc"])
def test_calls_are_counted_by_kind_rank_group_and_mark(backend, isolation):
    result = run(program, 3, backend=backend, gpus=3, isolation=isolation)
    assert result.values == [(3, 4, 16)] * 3
    assert result.count("all_gather", rank=0, mark="step") == 3
    assert [result.count(rank=rank) for rank in range(3)] == [5, 5, 4]
    assert result.count("all_reduce", group="default") == result.count(mark="reduce") == 3
    assert result.bytes(group=[0, 1]) == 2 * 32


@pytest.mark.parametrize(
    "choice", [{"kind": "all_gahter"}, {"rank": 3}, {"group": [1, 2]}, {"mark": "setp"}]
)
def test_a_slip_is_an_error_and_not_a_count_of_zero(choice):
    with pytest.raises(dryrank.InputError):
        run(program, 3, gpus=3).count(**choice)
