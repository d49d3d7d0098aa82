"""Whole runs on the real library: scenarios, training, and what dryrank's own group lacks."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import dryrank
from emulator.errors import MachineError
from tests.running import error_of
from tests.test_docs import ROOT
from tests.ucc.both_modes import both_modes

QUICK = [
    "basics/tensor_and_data_parallel.yaml",
    "deadlocks/groups_in_another_order.yaml",
    "mismatches/ragged_batch.yaml",
    "stalls/pause_outlasts_the_timeout.yaml",
    "training/ddp_with_a_straggler.yaml",
    "ucc/first_call_is_a_message.yaml",
]
own_group = pytest.mark.skipif(dist.is_ucc_available(), reason="this torch has its own group")


@pytest.mark.parametrize(
    "names", [QUICK, pytest.param([""], marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_the_ready_scenarios_agree(command, names):
    targets = [str(ROOT / "scenarios" / name) for name in names]
    status, out, err = command("compare", "--backend", "ucc", *targets)
    assert status == 0, out + err


def left_alone(rank):
    """torch's C++ waits in all three: for a Work, for a future, and for a chain of futures."""
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
    if rank == 1:
        return None
    return [
        error_of(lambda: functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait()),
        error_of(model(torch.ones(2)).sum().backward),
        error_of(dist.all_reduce(torch.ones(1), async_op=True).get_future().wait),
    ]


def test_a_timeout_reaches_every_kind_of_wait():
    for result in both_modes(left_alone, 2):
        assert [error.endswith("Timeout expired") for error in result.values[0]] == [True] * 3


@own_group
def test_the_result_says_which_group_ran():
    result = dryrank.run({"world": 1, "steps": ["barrier"]}, backend="ucc", hardware=True)
    assert [("dryrank's own process group" in notice) for notice in result.notices] == [True]


@own_group
def test_what_the_own_group_lacks_is_not_the_programs_fault():
    scenario = {"world": 1, "steps": ["barrier"], "env": {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}}
    with pytest.raises(MachineError, match="lacks the checks of TORCH_DISTRIBUTED_DEBUG=DETAIL"):
        dryrank.run(scenario, backend="ucc", hardware=True)
