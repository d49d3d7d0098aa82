"""Programs give the same values and the same argument errors as on the real library."""

import itertools
import random
import re

import pytest
import torch
import torch.distributed as dist

from tests.oracle.programs import DTYPES, FLAWS, OPERATIONS, REDUCE_OPS, Step, perform, plain
from tests.running import statuses
from tests.ucc.both_modes import both_modes

WORLDS = [3, *(pytest.param(world, marks=pytest.mark.slow) for world in (2, 4, 5, 6, 7, 9))]
REDUCING = ["all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor"]


def is_unsupported(step):
    """After such a reduction, which of the real ranks fail and which hang is a race."""
    is_bitwise = step.reduce_op.startswith("B") and re.search("float|complex", step.dtype)
    reduces = step.operation in REDUCING or step.operation == "functional_collectives"
    return reduces and (is_bitwise or step.dtype == "float16")


def assert_same(world, program):
    program = [step for step in program if not is_unsupported(step)]
    emulated, real = both_modes(perform, world, program)
    assert statuses(emulated) == statuses(real) == ["finished"] * world, f"{emulated}\n{real}"
    for emulated_rank, real_rank in zip(emulated.values, real.values, strict=True):
        for emulated_step, real_step in zip(emulated_rank, real_rank, strict=True):
            assert emulated_step == real_step


def random_step(choose):
    return Step(
        choose(list(OPERATIONS)),
        choose(DTYPES),
        tuple(choose([3, 1, 2, 7, 0, 11]) for _ in range(choose([1, 2]))),
        choose(REDUCE_OPS),
        root=choose(range(6)),
        group=choose(range(4)),
        is_async=choose([False, True]),
        transposed=choose([False, False, True]),
        salt=choose(range(21)),
    )


@pytest.mark.parametrize("world", WORLDS)
def test_random_programs_match(world):
    choose = random.Random(world).choice
    assert_same(world, [random_step(choose) for _ in range(300)])


def test_every_operation_matches_for_every_dtype():
    assert_same(3, [Step(name, dtype, (2, 5)) for name in OPERATIONS for dtype in DTYPES])


def test_every_operation_refuses_the_same_arguments():
    flaws = set(FLAWS) - {"shape", "dtype"}  # the library takes some, and leaves bytes unwritten
    assert_same(3, [Step(name, flaw=flaw) for name in OPERATIONS for flaw in sorted(flaws)])


@pytest.mark.parametrize("world", WORLDS)
def test_every_reduce_op_matches_for_every_dtype(world):
    combinations = itertools.product(REDUCING, DTYPES, [(11,)], REDUCE_OPS)
    assert_same(world, itertools.starmap(Step, combinations))


def large_collectives(rank, world):
    """Integers, since the order of a large sum depends on how the ranks are bound to sockets."""
    seen = []
    for length in (1023, 1024, 8191, 8193, 100_003):
        generator = torch.Generator().manual_seed(rank)
        own = torch.randint(99, (world, length), generator=generator, dtype=torch.int32)
        total, rooted, shared, share = (own[0].clone() for _ in range(4))
        gathered, exchanged = torch.empty_like(own), torch.empty_like(own)
        dist.all_reduce(total)
        dist.reduce(rooted, 1)
        dist.broadcast(shared, world - 1)
        dist.reduce_scatter(share, list(own))
        dist.all_gather_into_tensor(gathered.view(-1), own[0])
        dist.all_to_all_single(exchanged, own)
        seen.append(list(map(plain, (total, rooted, shared, share, gathered, exchanged))))
    return seen


@pytest.mark.parametrize("world", WORLDS)
def test_large_collectives_match(world):
    emulated, real = both_modes(large_collectives, world, world)
    assert (emulated.outcome, real.outcome) == ("ok", "ok")
    assert emulated.values == real.values


def unsupported_reductions(rank):
    half, bits = torch.tensor([rank + 1.0]).half(), torch.tensor([rank + 1.0])
    dist.all_reduce(half)
    dist.all_reduce(bits, dist.ReduceOp.BOR)
    return half.item(), bits.item()


def test_a_small_reduction_that_the_library_lacks_leaves_the_tensor_as_it_was():
    for result in both_modes(unsupported_reductions, 3):
        assert result.values == [(1, 1), (2, 2), (3, 3)]
        assert [finding.code for finding in result.findings] == ["not-reduced"] * 2
