"""What happens after an optimizer's update: it is counted and timed, and may end the rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from emulator.c10d.training.memory_kinds import label_memory
from emulator.c10d.training.steps import Steps, is_nested_step
from emulator.cuda.devices import current_gpus
from emulator.errors import StepLimit
from emulator.model.trace.rank_events import StepEnded, StoppedAtLimit
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import RankBase, any_driving_rank


def _report_end(rank: RankBase, step: int) -> None:
    if (gpus := current_gpus()) is not None and gpus.has_queues:
        gpus.report_end_of(step)
    elif isinstance(rank, Rank):
        rank.record(StepEnded(step, rank.now))


def _count(rank: RankBase, optimizer: Optimizer) -> None:
    (steps := rank.part(Steps)).count(optimizer)
    label_memory(rank)
    _report_end(rank, steps.begun)
    if (limit := rank.job.max_steps) is not None and steps.has_finished(limit):
        rank.tell(StoppedAtLimit(limit, capture_site()))
        raise StepLimit(0)


def _init(init: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
    if rank := any_driving_rank():
        (steps := rank.part(Steps)).add_optimizer(optimizer)
        if not steps.begun:
            _report_end(rank, 0)
    init(optimizer, *args, **kwargs)


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if rank := any_driving_rank():
        if is_nested_step():
            rank.part(Steps).note_update(optimizer)
        else:
            _count(rank, optimizer)


def _scaled_step(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A step counts even if its gradients overflowed, and the scaler left out the update."""
    if (rank := any_driving_rank()) is None:
        return step(*args, **kwargs)
    before = (steps := rank.part(Steps)).updates
    result = step(*args, **kwargs)
    optimizer = args[1] if len(args) > 1 else kwargs["optimizer"]
    if steps.updates == before and isinstance(optimizer, Optimizer):
        _count(rank, optimizer)
    return result


def install(patches: Patches) -> None:
    patches.wrap(torch.amp.GradScaler, "step", _scaled_step)
    patches.wrap(Optimizer, "__init__", _init)
    patches.callback(register_optimizer_step_post_hook(_after_step).remove)
