"""Random programs give the same values and the same argument errors as on real Gloo."""

import itertools

import pytest
import torch
import torch.distributed as dist
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.oracle.programs import DTYPES, FLAWS, OPERATIONS, REDUCE_OPS, Step, perform
from tests.running import run, values

steps = st.builds(
    Step,
    operation=st.sampled_from(list(OPERATIONS)),
    dtype=st.sampled_from(DTYPES),
    shape=st.lists(st.sampled_from([3, 1, 2, 7, 0, 40]), min_size=1, max_size=2).map(tuple),
    reduce_op=st.sampled_from(REDUCE_OPS),
    root=st.integers(0, 5),
    group=st.integers(0, 3),
    is_async=st.booleans(),
    transposed=st.booleans(),
    flaw=st.none() | st.sampled_from(FLAWS),
    salt=st.integers(0, 20),
)


def assert_same(workers, world, program, **options):
    real = workers.call(perform, program)
    result = run(perform, world, args=(program,), **options)
    assert [rank.status for rank in result.ranks] == ["finished"] * world, str(result)
    for emulated_rank, real_rank in zip(result.values, real, strict=True):
        for emulated_step, real_step in zip(emulated_rank, real_rank, strict=True):
            assert emulated_step == real_step
    # Gloo hands a strided tensor's garbage to both, and only dryrank says so.
    assert {f.code for f in result.findings} <= {"strided-tensor", "layout-mismatch"}, str(result)


@settings(max_examples=15)
@given(program=st.lists(steps, min_size=4, max_size=12), seed=st.integers(0, 3))
def test_random_programs_match(real_gloo, program, seed):
    assert_same(real_gloo(3), 3, program, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 3, 4, 5])
@settings(max_examples=300)
@given(program=st.lists(steps, min_size=4, max_size=12), seed=st.integers(0, 3))
def test_many_random_programs_match(real_gloo, world, program, seed):
    assert_same(real_gloo(world), world, program, seed=seed)


def test_every_operation_matches_for_every_dtype(real_gloo, isolation):
    program = [Step(name, dtype, (2, 5)) for name in OPERATIONS for dtype in DTYPES]
    assert_same(real_gloo(3), 3, program, isolation=isolation)


def test_every_operation_refuses_the_same_arguments(real_gloo):
    program = [Step(name, flaw=flaw) for name in OPERATIONS for flaw in FLAWS]
    assert_same(real_gloo(3), 3, program)


def test_every_reduce_op_matches_for_every_dtype(real_gloo):
    reducing = ["all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter_tensor"]
    combinations = itertools.product(reducing, DTYPES, [(11,)], REDUCE_OPS)
    assert_same(real_gloo(3), 3, list(itertools.starmap(Step, combinations)))


def reductions(rank):
    hashes = []
    for length in (1, 5, 511, 513, 65_537, 700_001, 3_000_001):
        tensor = torch.randn(length, generator=torch.Generator().manual_seed(rank))
        copy = tensor.clone()
        dist.all_reduce(tensor)
        dist.reduce(copy, dst=1)
        hashes += [xxhash.xxh3_64_hexdigest(each.numpy()) for each in (tensor, copy)]
    return hashes


@pytest.mark.parametrize("world", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 5))])
def test_float32_sums_are_equal_bit_for_bit(real_gloo, world):
    assert values(reductions, world) == real_gloo(world).call(reductions)


def extremes(rank):
    nan = float("nan")
    found = []
    for op in (dist.ReduceOp.MIN, dist.ReduceOp.MAX):
        tensor = torch.tensor([nan, 1.0, 0.0, -0.0, 2.0] * 3).roll(rank)
        dist.all_reduce(tensor, op)
        found.append(str(tensor))
    return found


def test_min_and_max_treat_nan_and_signed_zero_alike(real_gloo):
    assert values(extremes, 3) == real_gloo(3).call(extremes)
