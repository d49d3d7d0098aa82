"""The steps that are collectives. Each gives its result, and its Work if it has one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from emulator.scenario import step_options as options
from emulator.steps.state import State, as_timedelta

# torch 2.13 renamed them, and warns of the old names.
_all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Done(NamedTuple):
    result: object = None
    work: Any = None


def _common(state: State, step: options.Collective | options.Barrier) -> dict[str, Any]:
    arguments = {"group": state.group(step).handle, "async_op": step.async_op}
    if isinstance(step, options.Reduction):
        arguments["op"] = getattr(dist.ReduceOp, step.op.upper())
    return arguments


def _for_each_member(state: State, step: options.OnGroup, like: torch.Tensor) -> list[torch.Tensor]:
    return [torch.zeros_like(like) for _ in state.group(step).members]


def all_reduce(state: State, step: options.Reduction) -> Done:
    tensor = state.tensor(step)
    return Done(tensor, dist.all_reduce(tensor, **_common(state, step)))


def all_reduce_coalesced(state: State, step: options.CoalescedReduction) -> Done:
    tensors = state.shares(step, step.count)
    return Done(tensors, dist.all_reduce_coalesced(tensors, **_common(state, step)))


def reduce(state: State, step: options.Reduce) -> Done:
    tensor, (root, is_root) = state.tensor(step), state.root(step, step.dst)
    return Done(tensor if is_root else None, dist.reduce(tensor, root, **_common(state, step)))


def reduce_scatter(state: State, step: options.Reduction) -> Done:
    shares = state.shares(step)
    output = torch.zeros_like(shares[0])
    return Done(output, dist.reduce_scatter(output, shares, **_common(state, step)))


def reduce_scatter_single(state: State, step: options.Reduction) -> Done:
    shares = state.shares(step)
    output = torch.zeros_like(shares[0])
    return Done(output, _reduce_scatter_single(output, torch.cat(shares), **_common(state, step)))


def broadcast(state: State, step: options.FromRoot) -> Done:
    tensor, (root, _) = state.tensor(step), state.root(step, step.src)
    return Done(tensor, dist.broadcast(tensor, root, **_common(state, step)))


def all_gather(state: State, step: options.Collective) -> Done:
    outputs = _for_each_member(state, step, own := state.tensor(step))
    return Done(outputs, dist.all_gather(outputs, own, **_common(state, step)))


def all_gather_single(state: State, step: options.Collective) -> Done:
    own = torch.atleast_1d(state.tensor(step))
    output = torch.cat(_for_each_member(state, step, own))
    return Done(output, _all_gather_single(output, own, **_common(state, step)))


def all_gather_coalesced(state: State, step: options.Coalesced) -> Done:
    inputs = state.shares(step, step.count)
    outputs = [[torch.zeros_like(each) for each in inputs] for _ in state.group(step).members]
    return Done(outputs, dist.all_gather_coalesced(outputs, inputs, **_common(state, step)))


def gather(state: State, step: options.ToRoot) -> Done:
    own, (root, is_root) = state.tensor(step), state.root(step, step.dst)
    outputs = _for_each_member(state, step, own) if is_root else None
    return Done(outputs, dist.gather(own, outputs, root, **_common(state, step)))


def scatter(state: State, step: options.FromRoot) -> Done:
    shares, (root, is_root) = state.shares(step), state.root(step, step.src)
    output = torch.zeros_like(shares[0])
    sent = shares if is_root else None
    return Done(output, dist.scatter(output, sent, root, **_common(state, step)))


def all_to_all(state: State, step: options.Collective) -> Done:
    shares = state.shares(step)
    outputs = [torch.zeros_like(share) for share in shares]
    return Done(outputs, dist.all_to_all(outputs, shares, **_common(state, step)))


def all_to_all_single(state: State, step: options.AllToAllSingle) -> Done:
    shares, members = state.shares(step), state.group(step).members
    sends = step.input_split_sizes or [1] * len(members)
    if len(sends) != len(members):
        raise ValueError(f"{len(sends)} input splits for a group of {len(members)}")
    receives = step.output_split_sizes or [sends[members.index(state.rank)]] * len(members)
    rows, *rest = shares[0].shape
    parts = [share.repeat(n, *[1] * len(rest)) for share, n in zip(shares, sends, strict=True)]
    output = shares[0].new_zeros(sum(receives) * rows, *rest)
    is_split = step.input_split_sizes or step.output_split_sizes
    splits: list[Any] = [
        [count * rows for count in counts] for counts in (receives, sends) if is_split
    ]
    work = dist.all_to_all_single(output, torch.cat(parts), *splits, **_common(state, step))
    return Done(output, work)


def barrier(state: State, step: options.Barrier) -> Done:
    return Done(None, dist.barrier(**_common(state, step)))


def monitored_barrier(state: State, step: options.MonitoredBarrier) -> Done:
    timeout = as_timedelta(step.timeout or state.timeout)
    dist.monitored_barrier(state.group(step).handle, timeout, step.wait_all_ranks)
    return Done()


def own_object(state: State, step: options.WithObject) -> Any:
    return state.rank + 1 if step.value is None else step.value


def all_gather_object(state: State, step: options.WithObject) -> Done:
    group = state.group(step)
    gathered = [None] * len(group.members)
    dist.all_gather_object(gathered, own_object(state, step), group.handle)
    return Done(gathered)


def broadcast_object_list(state: State, step: options.ObjectFromRoot) -> Done:
    objects = [own_object(state, step)]
    dist.broadcast_object_list(objects, state.root(step, step.src)[0], state.group(step).handle)
    return Done(objects[0])


def gather_object(state: State, step: options.ObjectToRoot) -> Done:
    group, (root, is_root) = state.group(step), state.root(step, step.dst)
    gathered = [None] * len(group.members) if is_root else None
    dist.gather_object(own_object(state, step), gathered, root, group.handle)
    return Done(gathered)


def scatter_object_list(state: State, step: options.ObjectFromRoot) -> Done:
    group, (root, is_root) = state.group(step), state.root(step, step.src)
    own, received = own_object(state, step), [None]
    objects = own if isinstance(own, list) else [own] * len(group.members)
    dist.scatter_object_list(received, objects if is_root else None, root, group.handle)
    return Done(received[0])


ACTIONS: dict[str, Callable[[State, Any], Done]] = {
    "all_gather_into_tensor": all_gather_single,
    "reduce_scatter_tensor": reduce_scatter_single,
    **{
        action.__name__: action
        for action in (
            *(all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_single),
            *(broadcast, all_gather, all_gather_single, all_gather_coalesced, gather, scatter),
            *(all_to_all, all_to_all_single, barrier, monitored_barrier),
            *(all_gather_object, broadcast_object_list, gather_object, scatter_object_list),
        )
    },
}
