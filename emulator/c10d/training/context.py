"""The training context of a call, read from the stack and from what the rank has done so far."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch

from emulator.c10d.training import gradients, names, steps
from emulator.client.invocation import Invocation
from emulator.model.training import MissingGradients, TrainingContext
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase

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

    def context_of(self, call: Invocation) -> TrainingContext | None:
        if not (self._models or self._steps):
            return None
        frame = _innermost_frame()
        if frame is not None and frame.f_globals["__name__"] == _FSDP2:
            return self._of_fsdp2(frame)
        module, is_in_backward = self._module_of(frame), self._gradients.is_in_backward
        step, is_after = self._steps.current(
            is_in_backward or (frame is not None and _trains(frame))
        )
        if frame is not None:
            return TrainingContext(step, is_after, module)
        tensor = next(iter(call.tensors.sources), None) if call.tensors else None
        parameter = self._gradients.parameter_of(tensor)
        missing = None if is_in_backward else self._gradients.missing
        return TrainingContext(step, is_after, module, parameter, missing)

    def _module_of(self, frame: FrameType | None) -> str:
        if frame is None:
            node = torch._C._current_autograd_node()
            return "" if node is None else self._modules_of_nodes.get(node._sequence_nr(), "")
        if frame.f_code is not _MODULE_CALL:
            return self._models.name_of(frame.f_locals["handle"]._fully_sharded_module) or _ROOT
        if len(self._modules_of_nodes) > _MOST_NODES:
            self._modules_of_nodes.clear()
        name = self._models.name_of(frame.f_locals["self"])
        self._modules_of_nodes[steps.next_node_number() - 1] = name
        return name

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


def _trains(frame: FrameType) -> bool:
    is_a_module = frame.f_code is _MODULE_CALL
    variables = frame.f_locals
    return bool(
        (variables["self"] if is_a_module else variables["handle"]._fully_sharded_module).training
    )


def _innermost_frame() -> FrameType | None:
    """Returns the frame of the module that runs, or of FSDP at work on one."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not _MODULE_CALL:
        module = _SHARDING.get(frame.f_code.co_name)
        if module is not None and frame.f_globals.get("__name__") == module:
            break
        frame = frame.f_back
    return frame


def install(patches: Patches) -> None:
    for part in (gradients, names, steps):
        part.install(patches)
