"""Telling which of a GPU's memory holds parameters, gradients and optimizer state."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch.nn import Module, Parameter
from torch.utils._pytree import tree_leaves

from emulator.c10d.training.names import Models, walk_parameters
from emulator.c10d.training.steps import Steps
from emulator.cuda.devices import current_gpus
from emulator.cuda.placement import label_storages, no_torch_function
from emulator.model.gpu_memory import MemoryKind
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase


def label_memory(rank: RankBase) -> None:
    """Labels count for the latest peak too, so they are needed only after one."""
    if (gpus := current_gpus()) is None or not gpus.take_new_peak():
        return
    optimizers = list(rank.part(Steps).optimizers.values())
    weights = [it.parameter for root in rank.part(Models).roots() for it in walk_parameters(root)]
    updated = [it for each in optimizers for group in _groups(each) for it in group["params"]]
    _label(weights, MemoryKind.PARAMETERS)
    with no_torch_function():
        _label([it.grad for it in (*weights, *updated) if it.is_leaf], MemoryKind.GRADIENTS)
    # What an optimizer updates in place of a model's parameters is its master copy of them.
    _label(updated, MemoryKind.OPTIMIZER_STATE if weights else MemoryKind.PARAMETERS)
    states = [list(vars(each).get("state", {}).values()) for each in optimizers]
    _label(tree_leaves(states), MemoryKind.OPTIMIZER_STATE)


def _groups(optimizer: object) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = vars(optimizer).get("param_groups", [])
    return groups


def _label(values: Iterable[object], kind: MemoryKind) -> None:
    if (gpus := current_gpus()) is not None:
        label_storages(values, kind)
        gpus.report_soon()


def _new_parameter(new: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Sharding makes parameters that no model has between its passes."""
    parameter = new(*args, **kwargs)
    label_storages([parameter], MemoryKind.PARAMETERS)
    return parameter


def _apply(apply: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
    result = apply(module, *args, **kwargs)
    _label(module._parameters.values(), MemoryKind.PARAMETERS)
    return result


def install(patches: Patches) -> None:
    patches.wrap(Parameter, "__new__", _new_parameter)
    patches.wrap(Module, "_apply", _apply)
