"""Counting a rank's optimizer steps."""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase, any_driving_rank

next_node_number = torch._C._autograd._get_sequence_nr  # of this thread's autograd graph


class Steps:
    """A step is an update of the same parameters, however many optimizers share the model."""

    def __init__(self, rank: RankBase) -> None:
        self._has_optimizer = False
        self._updates = WeakIdKeyDictionary()  # by optimizer and by an update's first parameter
        self._done = 0
        self._node_at_step = next_node_number()

    def __bool__(self) -> bool:
        return self._has_optimizer

    def add_optimizer(self) -> None:
        self._has_optimizer, self._node_at_step = True, next_node_number()

    def count(self, optimizer: Optimizer) -> None:
        parameters = (it for group in optimizer.param_groups for it in group["params"])
        if (first := next(parameters, None)) is not None:
            updates = self._updates.setdefault(optimizer, Counter())
            updates[id(first)] += 1
            self._done = updates[id(first)]
        self.add_optimizer()

    def current(self, is_in_model: bool) -> tuple[int, bool]:
        """Returns the step's number, and whether it is over."""
        has_begun = is_in_model or next_node_number() != self._node_at_step
        if has_begun and self._has_optimizer:
            return self._done + 1, False
        return self._done, self._done > 0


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


def install(patches: Patches) -> None:
    patches.wrap(Optimizer, "__init__", _init)
    patches.callback(register_optimizer_step_post_hook(_after_step).remove)
