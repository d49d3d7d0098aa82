"""Counting a rank's optimizer steps."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from emulator.c10d.training.names import Models
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase, any_driving_rank

next_node_number = torch._C._autograd._get_sequence_nr  # of this thread's autograd graph


class Steps:
    """A step has at most one update by each optimizer. A second one belongs to the next step."""

    def __init__(self, rank: RankBase) -> None:
        self._models = rank.part(Models)
        self._has_optimizer = False
        self._begun = 0  # the steps that have had an update
        self._in_this_step: set[Hashable] = set()
        self._in_every_step: set[Hashable] | None = None  # of those before it
        self.updates = 0
        self._node_at_step = next_node_number()

    def __bool__(self) -> bool:
        return self._has_optimizer

    def add_optimizer(self) -> None:
        self._has_optimizer, self._node_at_step = True, next_node_number()
        self._in_this_step, self._in_every_step = set(), None

    def count(self, optimizer: Optimizer) -> None:
        parameters = (it for group in optimizer.param_groups for it in group["params"])
        update = id(optimizer), id(next(parameters, None))
        if update in self._in_this_step:
            self._in_every_step = self._in_this_step & (self._in_every_step or self._in_this_step)
            self._in_this_step = set()
        self._begun += not self._in_this_step
        self._in_this_step.add(update)
        self.updates += 1
        self._has_optimizer, self._node_at_step = True, next_node_number()

    def current(self, is_training: bool) -> tuple[int, bool]:
        """Returns the step's number, and whether it is over."""
        if self._in_every_step and not self._in_every_step <= self._in_this_step:
            return self._begun, False
        has_nodes = next_node_number() != self._node_at_step  # an evaluation may make some too
        has_begun = is_training or (has_nodes and not self._models.are_evaluating())
        if has_begun and self._has_optimizer:
            return self._begun + 1, False
        return self._begun, self._begun > 0


def is_nested_step() -> bool:
    """In a hook: whether another optimizer's `step` called this one, as ZeRO's does."""
    _, _, (runs_hooks, _), *callers = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is runs_hooks.f_code for frame, _ in callers)


def _init(init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if rank := any_driving_rank():
        rank.part(Steps).add_optimizer()
    init(*args, **kwargs)


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if (rank := any_driving_rank()) and not is_nested_step():
        rank.part(Steps).count(optimizer)


def _scaled_step(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A step counts even if its gradients overflowed, and the scaler left out the update."""
    if (rank := any_driving_rank()) is None:
        return step(*args, **kwargs)
    before = (steps := rank.part(Steps)).updates
    result = step(*args, **kwargs)
    optimizer = args[1] if len(args) > 1 else kwargs["optimizer"]
    if steps.updates == before and isinstance(optimizer, Optimizer):
        steps.count(optimizer)
    return result


def install(patches: Patches) -> None:
    patches.wrap(torch.amp.GradScaler, "step", _scaled_step)
    patches.wrap(Optimizer, "__init__", _init)
    patches.callback(register_optimizer_step_post_hook(_after_step).remove)
