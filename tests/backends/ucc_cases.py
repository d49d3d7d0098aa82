"""What the UCC library does on the CPU. The emulator and the real one are both held to these."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dryrank

ABSENT = None
LARGE = 30_000  # elements, so that no send is eager


def _list(own, group):
    return [torch.zeros_like(own) for _ in range(group.size())]


def _with(call, outputs, *args, **kwargs):
    call(outputs, *args, **kwargs)
    return outputs if torch.is_tensor(outputs) else torch.cat(outputs)


CALLS = {
    "all_reduce": lambda own, root, group: _with(dist.all_reduce, own, group=group),
    "broadcast": lambda own, root, group: _with(dist.broadcast, own, root, group),
    "reduce": lambda own, root, group: _with(dist.reduce, own, root, group=group),
    "all_to_all": lambda own, root, group: _with(
        dist.all_to_all, _list(own, group), [own] * group.size(), group
    ),
}


def _connected(rank, body, *args):
    """Runs the body with a short timeout, once every pair of ranks has connected."""
    world, together = dist.group.WORLD, dist.new_group(backend="gloo")
    CALLS["all_to_all"](torch.ones(1), 0, world)
    world.set_timeout(timedelta(seconds=1))
    dist.barrier(together)
    try:
        seen = body(rank, *args)
    except RuntimeError as error:
        seen = str(error)
    if body is not _dead_peer:
        dist.barrier(together)
    return seen


def _calls(rank, *calls):
    """For each rank, `ABSENT` or a call's name, length and root. Rank r gives 10 ** r."""
    if calls[rank] is ABSENT:
        return ABSENT
    name, length, root = calls[rank]
    return CALLS[name](torch.full((length,), 10.0**rank), root, dist.group.WORLD)[::length].tolist()


def _return(rank, *calls):
    """Where a message is too long or too short, a sum takes memory that was never written."""
    return bool(_calls(rank, *calls))


def _late(rank):
    time.sleep(2 * (rank == 2))
    return _calls(rank, *[SUM] * 3)


def _dead_peer(rank):
    if rank == 2:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    return _calls(rank, *[SUM] * 3)


def _messages(rank):
    """Too long, too short, empty, with tags in another order, and with a tag beyond 16 bits."""
    if rank == 0:
        for length, tag in ((3, 0), (1, 0), (2, 1), (2, 2), (2, 1 << 16)):
            dist.send(torch.full((length,), float(tag)), 1, tag=tag)
        return None
    time.sleep(0.3)  # so that no send finds its receive posted
    seen = []
    for length, tag in ((2, 0), (2, 0), (0, 0), (2, 2), (2, 1), (2, 0)):
        dist.recv(tensor := torch.full((length,), -1.0), 0, tag=tag)
        seen.append(tensor.tolist())
    return seen


def _sends_without_a_receive(rank):
    for index, length in enumerate([1000] * 20 + [LARGE] if rank == 0 else []):
        try:
            dist.send(torch.ones(length), 1)
        except RuntimeError:
            return index
    return None


def _disagreeing_reductions(rank):
    """Each member reduces all the inputs by itself, with its own op and dtype."""
    by_op, by_dtype = torch.tensor([rank + 2.0]), torch.tensor([1], dtype=torch.int32)
    dist.all_reduce(by_op, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
    dist.all_reduce(by_dtype.view(torch.float32) if rank else by_dtype)
    return by_op.item(), by_dtype.item()


def _average_of_shares(rank):
    dist.reduce_scatter(torch.zeros(1), [torch.ones(1)] * 2, dist.ReduceOp.AVG)


def _oversized(rank):
    """A reduce-scatter's input, an all-to-all's output, and an input that would overrun."""
    world, own = dist.group.WORLD, torch.arange(6.0) + 10 * rank
    share, spacious = torch.full((1,), -1.0), torch.full((4,), -1.0)
    world._reduce_scatter_base(share, own).wait()
    (whole,) = world.alltoall_base(spacious, own[:2], [], []).get_future().wait()
    with pytest.raises(RuntimeError, match="needs 2 times the 24 bytes"):
        world._allgather_base(torch.zeros(4), own)
    return [share.tolist(), whole.tolist()]


SUM, SHARE, COLLECT = ("all_reduce", 2, 0), ("broadcast", 2, 0), ("reduce", 2, 0)
LATE = "Timeout expired"

# By name: the body, its arguments, and what each rank returns.
CASES = {
    "a leaf never joins a broadcast": (_calls, [SHARE, SHARE, ABSENT], [[1], [1], ABSENT]),
    "the root never joins a reduce": (_calls, [ABSENT, COLLECT, COLLECT], [ABSENT, [10], [100]]),
    "a leaf never joins a large broadcast": (
        _calls,
        [("broadcast", LARGE, 0)] * 2 + [ABSENT],
        [LATE, LATE, ABSENT],
    ),
    "an all-reduce takes a broadcast's data": (_calls, [SHARE, SUM, SUM], [[1], [111], [111]]),
    "roots differ": (_calls, [SHARE, SHARE, ("broadcast", 2, 1)], [[1], [1], LATE]),
    "one all-reduce is twice the size": (_return, [("all_reduce", 4, 0), SUM, SUM], [True] * 3),
    "a late rank finds the data of those that timed out": (_late, [], [LATE, LATE, [111]]),
    "nobody notices a dead peer": (_dead_peer, [], [LATE, LATE, None]),
    "messages": (_messages, [], [None, [[-1, -1], [0, -1], [], [2, 2], [1, 1], [65536, 65536]]]),
    "only small sends are buffered": (_sends_without_a_receive, [], [20, None]),
    "ops and dtypes differ": (_disagreeing_reductions, [], [(5, 2), (3, 2)]),
    "only the leading part of an oversized tensor is used": (
        _oversized,
        [],
        [[[10], [0, 10, -1, -1]], [[12], [1, 11, -1, -1]]],
    ),
    "reduce-scatter has no average": (
        _average_of_shares,
        [],
        ["failed to init collective, error code -1: Operation is not supported"] * 2,
    ),
}


def values_of(name, **options):
    """What the ranks return, and what they should."""
    body, args, expected = CASES[name]
    options |= {"args": (body, *args), "backend": "ucc", "teardown": False}
    return dryrank.run(_connected, len(expected), **options).values, expected
