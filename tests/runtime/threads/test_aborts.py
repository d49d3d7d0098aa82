"""A watchdog thread aborts an NCCL group. What follows is read from torch's source."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group

import dryrank
from dryrank.cli.commands.scenarios import HOME
from tests.running import error_of, run, values, verdict
from tests.torch_versions import NCCL_IS_NCCL2

SCENARIO = HOME / "recovery/watchdog_rebuilds_the_group.yaml"

pytestmark = pytest.mark.filterwarnings("ignore:barrier")


def one():
    return torch.ones(1, device="cuda")


def read_a_sum():
    dist.all_reduce(value := one())
    return value.item()


def synchronize():
    dist.all_reduce(one(), async_op=True)
    torch.cuda.synchronize()


def wait_with_a_timeout():
    dist.all_reduce(one(), async_op=True).wait(timedelta(minutes=5))


def abort_one_group():
    dist.group.WORLD.abort()


def watched(call, abort=_abort_process_group):
    """Returns after how many seconds the call ends, and whether it raises."""
    (watchdog := threading.Timer(30, abort)).start()
    began, error = time.monotonic(), error_of(call)
    ended = time.monotonic()
    watchdog.join()
    return round(ended - began), error is not None


@pytest.mark.parametrize("abort", [abort_one_group, _abort_process_group])
@pytest.mark.parametrize(
    ("call", "raises"),
    [(read_a_sum, False), (synchronize, False), (dist.barrier, False), (wait_with_a_timeout, True)],
)
def test_an_abort_from_a_thread_frees_the_main_thread(call, raises, abort):
    def program(rank):
        read_a_sum()
        return watched(call, abort) if rank == 0 else None

    assert values(program, backend="nccl") == [(30, raises), None]


@pytest.mark.skipif(NCCL_IS_NCCL2, reason="nccl2 connects when the group is made")
def test_an_abort_does_not_free_a_thread_that_is_connecting():
    def program(rank):
        return watched(read_a_sum) if rank == 0 else None

    result = run(program, backend="nccl")
    assert verdict(result)[:2] == ("hang", "left-early"), str(result)
    assert "to connect the default group" in " ".join(str(result).split())


def test_a_rank_that_has_aborted_a_call_is_not_said_to_wait_in_it():
    def program(rank):
        read_a_sum()
        time.sleep(60 * rank)
        return read_a_sum() if rank else watched(read_a_sum)

    result = run(program, backend="nccl")
    assert verdict(result) == ("hang", "left-early", [0]), str(result)
    text = " ".join(result.findings[0].text.split())
    assert "rank 0 finished while rank 1 waits for it" in text
    assert "This call was aborted on rank 0" in text


@pytest.mark.usefixtures("warm")
def test_the_ready_watchdog_goes_on_with_the_ranks_that_are_left():
    printed = [rank.stdout for rank in dryrank.run(SCENARIO).ranks]
    assert printed == [f"rank {rank} of [0, 1]: [66, 210, 354]\n" for rank in (0, 1)] + [""]


@pytest.mark.slow
@pytest.mark.skipif(NCCL_IS_NCCL2, reason="nccl2 connects when the group is made")
@pytest.mark.usefixtures("warm")
def test_the_ready_watchdog_fails_only_where_a_rank_dies_before_the_group_has_connected():
    options = {"backend": "nccl", "teardown": False, "sweep": True}
    swept = dryrank.explore(SCENARIO.with_name("watchdog_thread.py"), 3, **options)
    too_early = [f"{phase}: init_process_group" for phase in ("before", "during", "after")]
    # Rank 0 is awaited in the store, which has a timeout.
    assert {point.fault for point in swept.points if not point.survived} == {
        f"crash: {{rank: {rank}, {trigger}, nth: 1}}"
        for rank in (1, 2)
        for trigger in (*too_early, "before: all_reduce")
    }, str(swept)
