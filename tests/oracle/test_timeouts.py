"""Gloo's timeout is for each transfer, so who comes when decides whether it expires."""

import itertools
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.running import error_of, survivors, values

TIMEOUT = 2


def gather(group):
    parts = [torch.ones(64) for _ in range(3)] if group.rank() == 0 else None
    dist.gather(torch.ones(64), parts, 0, group)


OPERATIONS = {
    "all_reduce": lambda group: dist.all_reduce(torch.ones(64), group=group),
    "all_gather": lambda group: dist.all_gather(list(torch.ones(3, 64)), torch.ones(64), group),
    "barrier": lambda group: dist.barrier(group),
    "broadcast": lambda group: dist.broadcast(torch.ones(64), 0, group),
    "gather": gather,
}


def anyone_gives_up(rank, name, order):
    group = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
    dist.barrier()
    time.sleep(0.7 * TIMEOUT * order.index(rank))
    failures = torch.tensor(int(error_of(OPERATIONS[name], group) is not None))
    dist.all_reduce(failures)
    dist.destroy_process_group(group)
    return bool(failures)


def test_arrivals_in_the_rings_order_stretch_the_timeout():
    assert values(anyone_gives_up, 3, args=("all_reduce", (0, 1, 2))) == [False] * 3
    assert survivors(anyone_gives_up, 3, args=("all_reduce", (0, 2, 1))) == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[:4])
def test_staggered_arrivals_time_out_when_real_gloos_do(real_gloo, name, order):
    real = real_gloo(3).call(anyone_gives_up, name, order)
    assert survivors(anyone_gives_up, 3, args=(name, order)) == real


def timeouts_after_a_change(rank):
    groups = [dist.new_group(timeout=timedelta(seconds=0.4)) for _ in range(2)]
    for group in groups:
        group.set_timeout(timedelta(seconds=0.2))
    errors = []
    if rank == 0:
        errors.append(error_of(dist.recv, torch.ones(1), 1, groups[0]))
        errors.append(error_of(dist.all_reduce, torch.ones(1), group=groups[1]))
    dist.barrier()
    return [error.partition("waiting ")[2][:5] for error in errors]


def test_a_new_timeout_reaches_collectives_and_not_messages(real_gloo):
    emulated = survivors(timeouts_after_a_change, 3)
    assert emulated == real_gloo(3).call(timeouts_after_a_change) == [["400ms", "200ms"], [], []]
