"""Fingerprints of DDP models, at moments when every replica should be the same."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import xxhash
from torch.nn.parallel import distributed
from torch.optim.optimizer import register_optimizer_step_post_hook

from emulator.c10d.torch_groups import state_of
from emulator.c10d.training.steps import is_nested_step
from emulator.cuda import marks
from emulator.cuda.devices import current_gpus
from emulator.cuda.kernels.deferring import as_a_kernel
from emulator.cuda.kernels.loans import borrow
from emulator.cuda.placement import first_tag
from emulator.model.trace.rank_events import ReplicaShapes, ReplicaState
from emulator.runtime import memory
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase, any_driving_rank

_DDP = distributed.DistributedDataParallel


@dataclass
class _Replica:
    created_at: int  # in the group's count of collectives, a clock that all replicas share
    last_moment: tuple[int, ...] = ()
    repeats: int = 0


class Replicas:
    def __init__(self, rank: RankBase) -> None:
        self._rank = rank
        self.models: weakref.WeakKeyDictionary[Any, _Replica] = weakref.WeakKeyDictionary()

    def record(self, model: Any, after_step: bool) -> None:
        group, known = state_of(model.process_group), self.models.get(model)
        hooks = [getattr(hook, "__name__", "") for hook, _ in model._comm_hooks]
        # Local SGD lets replicas drift on purpose.
        if group is None or known is None or "post_localSGD_hook" in hooks:
            return
        if (gpus := current_gpus()) and gpus.is_capturing:
            return  # nothing runs during a capture
        moment = group.id, known.created_at, group.collectives, after_step
        known.repeats = known.repeats + 1 if moment == known.last_moment else 0
        known.last_moment = moment
        state = ReplicaState((*moment, known.repeats), 0, after_step, capture_site())
        with as_a_kernel():
            weights = [it for it in model._module_parameters if _is_hashable(it)]
            stream = (
                gpus.current_stream(index)
                if gpus and (index := first_tag(weights)) is not None
                else None
            )
            if stream is None or not stream.queue.backlog:
                self._report(state, weights)
            else:
                stream.launch(
                    0, state.site, partial(self._report, state, list(map(borrow, weights)))
                )

    def _report(self, state: ReplicaState, weights: list[torch.Tensor]) -> None:
        values = xxhash.xxh3_64()
        with torch._C.DisableTorchFunction():
            if marks.grade_of(weights):
                return
            for weight in weights:
                values.update(memory.raw(weight))
        self._rank.tell(state._replace(fingerprint=values.intdigest()))


def _is_hashable(weight: torch.Tensor) -> bool:
    return type(weight) is torch.nn.Parameter and weight.is_cpu and not weight.is_sparse


def _verify_shapes(verify: Callable[..., Any], group: Any, weights: Any, *rest: Any) -> Any:
    if (rank := any_driving_rank()) and (state := state_of(group)):
        moment = state.id, state.collectives
        shapes = tuple(tuple(weight.shape) for weight in weights)
        rank.tell(ReplicaShapes(moment, shapes, capture_site()))
    return verify(group, weights, *rest)


def _init_helper(init_helper: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    if (rank := any_driving_rank()) and (state := state_of(model.process_group)):
        rank.part(Replicas).models[model] = _Replica(state.collectives)
    return init_helper(model, *args, **kwargs)


def _pre_forward(pre_forward: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    rank = any_driving_rank()
    if rank and torch.is_grad_enabled() and model.require_backward_grad_sync:
        rank.part(Replicas).record(model, after_step=False)
    return pre_forward(model, *args, **kwargs)


def _after_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    rank = any_driving_rank()
    if rank is None or not (replicas := rank.part(Replicas)).models:
        return
    # An optimizer inside another, as in ZeRO, has stepped only some of the parameters.
    if is_nested_step():
        return
    stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    for model in list(replicas.models):
        trained = [weight for weight in model._module_parameters if weight.requires_grad]
        if all(id(weight) in stepped for weight in trained):
            replicas.record(model, after_step=True)


def install(patches: Patches) -> None:
    patches.wrap(distributed, "_verify_param_shape_across_processes", _verify_shapes)
    patches.wrap(_DDP, "_ddp_init_helper", _init_helper)
    patches.wrap(_DDP, "_pre_forward", _pre_forward)
    patches.callback(register_optimizer_step_post_hook(_after_step).remove)
