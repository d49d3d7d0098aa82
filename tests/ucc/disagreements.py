"""A program in which ranks make different calls, or none."""

from datetime import timedelta

import torch
import torch.distributed as dist

ABSENT = None
LARGE = 30_000  # elements, so that no send is eager


def _list(own, group):
    return [torch.zeros_like(own) for _ in range(group.size())]


def _with(call, outputs, *args, **kwargs):
    call(outputs, *args, **kwargs)
    return outputs if torch.is_tensor(outputs) else torch.cat(outputs)


def _gather(own, root, group):
    shares = _list(own, group) if group.rank() == root else None
    dist.gather(own, shares, root, group)
    return torch.cat(shares or [own])


def _scatter(own, root, group):
    shares = [own + at for at in range(group.size())] if group.rank() == root else None
    return _with(dist.scatter, own.clone(), shares, root, group)


CALLS = {
    "all_reduce": lambda own, root, group: _with(dist.all_reduce, own, group=group),
    "broadcast": lambda own, root, group: _with(dist.broadcast, own, root, group),
    "reduce": lambda own, root, group: _with(dist.reduce, own, root, group=group),
    "gather": _gather,
    "scatter": _scatter,
    "all_gather": lambda own, root, group: _with(dist.all_gather, _list(own, group), own, group),
    "reduce_scatter": lambda own, root, group: _with(
        dist.reduce_scatter, own.clone(), [own] * group.size(), group=group
    ),
    "all_to_all": lambda own, root, group: _with(
        dist.all_to_all, _list(own, group), [own] * group.size(), group
    ),
    "barrier": lambda own, root, group: dist.barrier(group) or own,
}


def perform(rank, calls):
    """`calls` has, for each rank, `ABSENT` or a call's name, length and root."""
    world, together = dist.group.WORLD, dist.new_group(backend="gloo")
    CALLS["all_to_all"](torch.ones(1), 0, world)  # which connects every pair
    world.set_timeout(timedelta(seconds=1))
    dist.barrier(together)
    seen = "absent"
    if calls[rank] is not ABSENT:
        name, length, root = calls[rank]
        try:
            result = CALLS[name](torch.full((length,), 10.0**rank), root, world)
            seen = result[:: max(length // 2, 1)].tolist()
        except RuntimeError as error:
            seen = str(error)
    dist.barrier(together)
    return seen
