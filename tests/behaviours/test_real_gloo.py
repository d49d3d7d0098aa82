"""The wrapper's and FSDP's bodies on real Gloo, against the expectations of the emulated tests."""

import itertools

import pytest

from tests.behaviours import test_fsdp as fsdp
from tests.behaviours import test_wrapper as wrapper
from tests.running import survivors

pytestmark = pytest.mark.usefixtures("warm")


def real(body, *args, world=2):
    return survivors(body, world, hardware=True, args=args)


@wrapper.each_way
def test_the_wrapper_names_a_rank_that_never_joins(wrap):
    wrapper.check_absence(real(wrapper.rank_one_stays_away, wrap, world=3))


@wrapper.each_way
def test_the_wrapper_refuses_other_operations_and_tensors(wrap):
    wrapper.check_operations(real(wrapper.other_operations, wrap), "cpu", is_real=True)
    wrapper.check_tensors(real(wrapper.other_tensors, wrap), "cpu", is_real=True)


def test_the_backend_takes_the_same_options():
    assert real(wrapper.built_with_options) == [("gloo", 15, 3, 3)] * 2


def test_fsdp_communicates_as_often():
    strategies = fsdp.FULL_SHARD, fsdp.SHARD_GRAD_OP
    cases = list(itertools.product(fsdp.MODELS, strategies, fsdp.SCHEDULES.values()))

    def body(rank):
        return [fsdp.counts(rank, build, *rest) for (build, _), *rest in cases]

    assert real(body) == [[fsdp.expected_counts(n, *rest) for (_, n), *rest in cases]] * 2
