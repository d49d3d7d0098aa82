"""The wrapper's and FSDP's bodies on real Gloo, against the expectations of the emulated tests."""

import itertools

import pytest

from tests.behaviours import test_fsdp as fsdp
from tests.behaviours import test_wrapper as wrapper
from tests.running import survivors

pytestmark = pytest.mark.usefixtures("warm")


def real(body, *args, world=2):
    return survivors(body, world, hardware=True, args=args)


def test_the_wrapper_refuses_other_operations():
    answers = real(wrapper.other_operations, wrapper.by_the_variable)
    wrapper.check_operations(answers, "cpu", is_real=True)


@wrapper.each_way
def test_the_wrapper_refuses_other_tensors(wrap):
    wrapper.check_tensors(real(wrapper.other_tensors, wrap), "cpu", is_real=True)


def test_the_backend_takes_the_same_options():
    assert real(wrapper.built_with_options) == [("gloo", 15, 3, 3)] * 2


def test_fsdp_communicates_as_often():
    strategies = fsdp.FULL_SHARD, fsdp.SHARD_GRAD_OP
    cases = list(itertools.product(fsdp.MODELS, strategies, fsdp.SCHEDULES.values()))

    def body(rank):
        return [fsdp.counts(rank, build, *rest) for (build, _), *rest in cases]

    assert real(body) == [[fsdp.expected_counts(n, *rest) for (_, n), *rest in cases]] * 2


# A third rank means starting the processes again.
@pytest.mark.parametrize("world", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_the_wrapper_names_a_rank_that_never_joins(world):
    wrapper.check_absence(real(wrapper.rank_one_stays_away, wrapper.by_hand, world=world))
