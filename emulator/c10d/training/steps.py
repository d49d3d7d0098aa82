"""Counting a rank's optimizer steps."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Hashable, Iterator
from weakref import WeakValueDictionary

import torch
from torch.optim.optimizer import Optimizer

from emulator.c10d.training.names import Models
from emulator.runtime.rank_base import RankBase

next_node_number = torch._C._autograd._get_sequence_nr  # of this thread's autograd graph


class Steps:
    """A step has at most one update by each optimizer. A second one belongs to the next step."""

    def __init__(self, rank: RankBase) -> None:
        self._models = rank.part(Models)
        self._has_optimizer = False
        self.begun = 0  # the steps that have had an update
        self._in_this_step: set[Hashable] = set()
        self._in_every_step: set[Hashable] | None = None  # of those before it
        self.updates = 0
        self.optimizers = WeakValueDictionary[int, Optimizer]()
        self._updated: set[int] = set()  # the parameters of the first step's updates, by id
        self._node_at_step = next_node_number()

    def __bool__(self) -> bool:
        return self._has_optimizer

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers[id(optimizer)] = optimizer
        self._has_optimizer, self._node_at_step = True, next_node_number()
        self._in_this_step, self._in_every_step = set(), None

    def note_update(self, optimizer: Optimizer) -> None:
        if self._in_every_step is None:
            self._updated.update(map(id, _parameters(optimizer)))

    def count(self, optimizer: Optimizer) -> None:
        self.note_update(optimizer)
        update = id(optimizer), id(next(_parameters(optimizer), None))
        if update in self._in_this_step:
            self._in_every_step = self._in_this_step & (self._in_every_step or self._in_this_step)
            self._in_this_step = set()
        self.begun += not self._in_this_step
        self._in_this_step.add(update)
        self.updates += 1
        self._has_optimizer, self._node_at_step = True, next_node_number()

    def has_finished(self, step: int) -> bool:
        """After an update: whether this step has had its last. The first needs every optimizer."""
        if self.begun != step:
            return self.begun > step
        if self._in_every_step is not None:
            return self._in_every_step <= self._in_this_step
        firsts = (next(_parameters(it), None) for it in self.optimizers.values())
        return all(first is None or id(first) in self._updated for first in firsts)

    def current(self, is_training: bool) -> tuple[int, bool]:
        """Returns the step's number, and whether it is over."""
        if self._in_every_step and not self._in_every_step <= self._in_this_step:
            return self.begun, False
        has_nodes = next_node_number() != self._node_at_step  # an evaluation may make some too
        has_begun = is_training or (has_nodes and not self._models.are_evaluating())
        if has_begun and self._has_optimizer:
            return self.begun + 1, False
        return self.begun, self.begun > 0


def _parameters(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (it for group in getattr(optimizer, "param_groups", ()) for it in group["params"])


def is_nested_step() -> bool:
    """In a hook: whether another optimizer's `step` called this one, as ZeRO's does."""
    _, _, (runs_hooks, _), *callers = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is runs_hooks.f_code for frame, _ in callers)
