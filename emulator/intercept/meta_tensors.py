"""Collectives on meta and fake tensors, which torch answers by itself and no backend sees."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed import _meta_registrations

from emulator.intercept.gpus.imports import once_imported
from emulator.intercept.patches import Patches
from emulator.intercept.rank import current
from emulator.intercept.sites import capture_site
from emulator.intercept.torch_groups import state_of
from emulator.trace.records import Hazard

# The parts of torch that run code only to learn its graph or its shapes.
_TRACERS = (
    *("_dynamo/", "_export/", "_functorch/_aot_autograd/", "_inductor/", "export/", "fx/", "onnx/"),
    *("distributed/_tools/", "distributed/pipelining/_IR.py"),
    *("distributed/tensor/_sharding_prop.py", "distributed/tensor/_decompositions.py"),
)
_IN_EVERY_CALL = "_dynamo/eval_frame.py", "fx/graph_module.py"  # of what was traced earlier, too
# Those that set a model up, on whatever device it is.
_BUILDERS = (
    *("nn/init.py", "distributed/tensor/parallel/api.py", "distributed/tensor/_random.py"),
    "distributed/fsdp/_fully_shard/_fully_shard.py",
    "distributed/checkpoint/state_dict.py",
)
_BUILDING = frozenset(
    {"distribute_module", "distribute_tensor", "from_local", "_apply", "apply", "load_state_dict"}
)


def _only_wants_shapes(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name == "__init__":
        return isinstance(frame.f_locals.get("self"), torch.nn.Module)
    if not frame.f_globals.get("__name__", "").startswith("torch."):
        return False
    file = code.co_filename.rpartition("/torch/")[2]
    if file.startswith("distributed/pipelining/") and "inference" in code.co_name:
        return True
    if code.co_name in _BUILDING:
        return file.startswith(("distributed/tensor/", "nn/modules/"))
    return file.startswith(_TRACERS + _BUILDERS) and file not in _IN_EVERY_CALL


def _note(group: Any) -> None:
    rank = current()
    if rank is None or rank.is_in_a_fork or group is None or state_of(group) is None:
        return  # a group of the `fake` backend, say, which the program chose
    if not any(_only_wants_shapes(frame) for frame, _ in traceback.walk_stack(sys._getframe())):
        rank.line.tell(Hazard("no-data", "a collective or a message", capture_site()))


def _answer(real: Callable[..., object], args: tuple[Any, ...], **kwargs: Any) -> object:
    """Every meta kernel of a `c10d::` operator ends in this."""
    boxed = next(it for it in args if isinstance(it, torch.ScriptObject))
    _note(dist.ProcessGroup.unbox(boxed))
    return real(args, **kwargs)


def _hand_back(real: Callable[[Any], object], result: Any) -> object:
    """Every functional collective ends in this."""
    if not torch.compiler.is_compiling():
        tensor = result[0] if isinstance(result, list) and result else result
        with torch._C.DisableTorchFunction():
            if isinstance(tensor, FakeTensor) or getattr(tensor, "is_meta", False):
                _note(dist.group.WORLD)
    return real(result)


def _watch_functional_collectives(patches: Patches, module: Any) -> None:
    for name in {"_maybe_wrap_tensor", "_maybe_wrap_tensors"} & vars(module).keys():
        patches.wrap(module, name, _hand_back)


def install(patches: Patches) -> None:
    """Not in the dispatcher, where a Python kernel that was replaced cannot be put back."""
    patches.wrap(_meta_registrations, "create_fakework", _answer)
    once_imported(
        patches, "torch.distributed._functional_collectives", _watch_functional_collectives
    )
