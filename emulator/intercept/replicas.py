"""Fingerprints of DDP models, at moments when every replica should hold the same weights."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from emulator.intercept import memory
from emulator.intercept.groups import backend_of
from emulator.intercept.patches import Patches
from emulator.intercept.rank import Rank, driving
from emulator.intercept.sites import capture_site
from emulator.trace.records import ReplicaState
from emulator.trace.source import walk

_FORWARD, _STEP = 0, 1


class Replicas:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.models: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._last_moment: tuple[int, ...] = ()
        self._repeats = 0

    def note(self, model: Any, occasion: int) -> None:
        backend = backend_of(model.process_group)
        hooks = [getattr(hook, "__name__", "") for hook, _ in model._comm_hooks]
        # Local SGD lets replicas drift on purpose.
        if backend is None or "post_localSGD_hook" in hooks:
            return
        shapes, values = xxhash.xxh3_64(), xxhash.xxh3_64()
        with torch._C.DisableTorchFunction():
            for weight in model._module_parameters:
                if type(weight) is torch.nn.Parameter and weight.is_cpu and not weight.is_sparse:
                    shapes.update(str(weight.shape).encode())
                    values.update(memory.raw(weight))
        # The group's count of collectives is a clock that all replicas share.
        moment = backend.group.id, backend.group.collectives, occasion, shapes.intdigest()
        self._repeats = self._repeats + 1 if moment == self._last_moment else 0
        self._last_moment = moment
        self._rank.tell(ReplicaState((*moment, self._repeats), values.intdigest(), capture_site()))


def _pre_forward(pre_forward: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    rank = driving()
    if rank and torch.is_grad_enabled() and model.require_backward_grad_sync:
        replicas = rank.part(Replicas)
        replicas.models[model] = None
        replicas.note(model, _FORWARD)
    return pre_forward(model, *args, **kwargs)


def _after_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    rank = driving()
    if rank is None or not (replicas := rank.part(Replicas)).models:
        return
    # An optimizer inside another, as in ZeRO, leaves the job half done.
    if any(frame.function == "step" and "/optim/" in frame.file for frame in walk(sys._getframe())):
        return
    stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    for model in list(replicas.models):
        trained = [weight for weight in model._module_parameters if weight.requires_grad]
        if all(id(weight) in stepped for weight in trained):
            replicas.note(model, _STEP)


def install(patches: Patches) -> None:
    patches.wrap(DistributedDataParallel, "_pre_forward", _pre_forward)
    patches.callback(register_optimizer_step_post_hook(_after_step).remove)
