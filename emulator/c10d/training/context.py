"""The training context of a call, read from the stack and from what the rank has done so far."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.autograd.function import BackwardCFunction

from emulator.c10d.training import gradients, names, step_ends, steps
from emulator.client.invocation import Invocation
from emulator.model.training import MissingGradients, TrainingContext
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase, any_driving_rank

# Reading a frame's locals keeps them alive until it ends. This frame's are alive until then anyway.
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_FSDP1 = "torch.distributed.fsdp._runtime_utils"
# The functions in which FSDP moves one module's shards, which may not be the module that runs.
_SHARDING = {
    "unshard": _FSDP2,
    "post_backward": _FSDP2,
    "_unshard": _FSDP1,
    "_post_backward_hook": _FSDP1,
}
_ROOT = "the root module"
_MOST_NODES = 4096


class Training:
    def __init__(self, rank: RankBase) -> None:
        self._models, self._steps = rank.part(names.Models), rank.part(steps.Steps)
        self._gradients = rank.part(gradients.Gradients)
        # By autograd node, the module in which it made a call during its forward pass.
        self._modules_of_nodes: dict[int, str] = {}
        self.modules_of_functions = WeakKeyDictionary[BackwardCFunction, str]()

    def context_of(self, call: Invocation) -> TrainingContext | None:
        if not (self._models or self._steps):
            return None
        frame = _innermost_frame()
        if frame is not None and frame.f_globals["__name__"] == _FSDP2:
            return self._of_fsdp2(frame)
        is_in_backward = self._gradients.is_in_backward
        if frame is not None:
            step, is_after = self._steps.current(is_in_backward or _module_in(frame).training)
            name = self.name_at(frame)
            if frame.f_code is _MODULE_CALL:
                self._note_for_backward(name)
            return TrainingContext(step, is_after, name)
        step, is_after = self._steps.current(is_in_backward)
        tensor = next(iter(call.tensors.sources), None) if call.tensors else None
        parameter = self._gradients.parameter_of(tensor)
        missing = None if is_in_backward else self._gradients.missing
        return TrainingContext(step, is_after, self._module_of_node(), parameter, missing)

    def name_at(self, frame: FrameType) -> str:
        name = self._models.name_of(_module_in(frame))
        return name if frame.f_code is _MODULE_CALL else name or _ROOT

    def _note_for_backward(self, name: str) -> None:
        if len(self._modules_of_nodes) > _MOST_NODES:
            self._modules_of_nodes.clear()
        self._modules_of_nodes[steps.next_node_number() - 1] = name

    def _module_of_node(self) -> str:
        if (node := torch._C._current_autograd_node()) is None:
            return ""
        if isinstance(node, BackwardCFunction):
            return self.modules_of_functions.get(node, "")
        return self._modules_of_nodes.get(node._sequence_nr(), "")

    def _of_fsdp2(self, frame: FrameType) -> TrainingContext:
        variables: dict[str, Any] = frame.f_locals
        group, missing = variables["self"], None
        if (reduced := variables.get("fsdp_params_with_grad")) is not None:
            have = set(map(id, reduced))
            with torch._C.DisableTorchFunction():
                trained = [it for it in group.fsdp_params if it.sharded_param.requires_grad]
            missing = MissingGradients(tuple(it._param_fqn for it in trained if id(it) not in have))
        # FSDP names its modules in the first forward pass, alike on all ranks.
        name = group._module_fqn
        step, is_after = self._steps.current(group.modules[0].training)
        # What FSDP takes for its root may be one layer of the model.
        own = self._models.name_of(group.modules[0]) if len(group.modules) == 1 else ""
        module = "" if name is None else own or name or _ROOT
        return TrainingContext(step, is_after, module, missing=missing, shards=name)


def _module_in(frame: FrameType) -> torch.nn.Module:
    variables, is_a_call = frame.f_locals, frame.f_code is _MODULE_CALL
    module: torch.nn.Module = (
        variables["self"] if is_a_call else variables["handle"]._fully_sharded_module
    )
    return module


def _innermost_frame() -> FrameType | None:
    """Returns the frame of the module that runs, or of FSDP at work on one."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not _MODULE_CALL:
        module = _SHARDING.get(frame.f_code.co_name)
        if module is not None and frame.f_globals.get("__name__") == module:
            break
        frame = frame.f_back
    return frame


def _init_node(node: BackwardCFunction) -> None:
    """Tensor parallelism's functions communicate in the backward pass alone."""
    if (rank := any_driving_rank()) and (it := _innermost_frame()) and it.f_code is _MODULE_CALL:
        training = rank.part(Training)
        training.modules_of_functions[node] = training.name_at(it)


def install(patches: Patches) -> None:
    patches.set(BackwardCFunction, "__init__", _init_node)
    for part in (gradients, names, step_ends):
        part.install(patches)
