"""Collectives on meta and fake tensors, which torch answers by itself and no backend sees."""

from __future__ import annotations

import functools
import itertools
import re
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed import _meta_registrations
from torch.utils._pytree import tree_leaves

from emulator.c10d.torch_groups import state_of
from emulator.model.source import Origin, Site, origin
from emulator.model.trace.records import Hazard
from emulator.runtime.call_sites import capture_site, describe
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches
from emulator.runtime.rank import current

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
# These call back into the program, whose own collectives are no part of the building.
_BUILDING = frozenset(
    {"distribute_module", "distribute_tensor", "from_local", "_apply", "apply", "load_state_dict"}
)
_SHARDERS = "distributed/tensor/", "distributed/fsdp/", "distributed/_shard/"
_FUNCTIONAL = "_c10d_functional", "_c10d_functional_autograd", "_dtensor"
_NO_KERNEL = re.compile(
    r"No backend type associated with device type meta"
    r"|c10d::\w+: attempted to run this operator with Meta tensors|^c10d\.\w+\.default$"
)


def _only_wants_shapes(frame: FrameType, is_own_call: bool) -> bool:
    code = frame.f_code
    if code.co_name == "__init__":
        return isinstance(frame.f_locals.get("self"), torch.nn.Module)
    if not frame.f_globals.get("__name__", "").startswith("torch."):
        return False
    file = code.co_filename.rpartition("/torch/")[2]
    if file.startswith("distributed/pipelining/") and "inference" in code.co_name:
        return True
    if code.co_name in _BUILDING:
        return not is_own_call and file.startswith(("distributed/tensor/", "nn/modules/"))
    return file.startswith(_TRACERS + _BUILDERS) and file not in _IN_EVERY_CALL


def _note(group: Any) -> None:
    rank = current()
    if rank is None or rank.is_in_a_fork or group is None or state_of(group) is None:
        return  # a group of the `fake` backend, say, which the program chose
    if _wants_data([frame for frame, _ in traceback.walk_stack(sys._getframe())]):
        rank.line.tell(Hazard("no-data", "a collective or a message", capture_site()))


def _wants_data(frames: list[FrameType]) -> bool:
    """The frames come innermost first."""
    files = (frame.f_code.co_filename for frame in frames)
    below = itertools.takewhile(lambda it: origin(it) not in (Origin.USER, Origin.LIBRARY), files)
    is_own_call = not any(it.rpartition("/torch/")[2].startswith(_SHARDERS) for it in below)
    return not any(_only_wants_shapes(frame, is_own_call) for frame in frames)


def note_a_missing_kernel(error: BaseException) -> None:
    """For the error that ends a rank. A few calls fail without data, and might not with it."""
    rank, described = current(), describe(error, brief=True)
    if rank is None or not _NO_KERNEL.search(described.message):
        return
    if _wants_data([frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]):
        what = "meta or fake tensors in a call that torch cannot answer without data"
        rank.line.tell(Hazard("unsupported", what, Site(described.frames)))


def _answer(real: Callable[..., object], args: tuple[Any, ...], **kwargs: Any) -> object:
    """Every meta kernel of a `c10d::` operator ends in this."""
    boxed = next(it for it in args if isinstance(it, torch.ScriptObject))
    _note(dist.ProcessGroup.unbox(boxed))
    return real(args, **kwargs)


def _call_operator(real: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    with torch._C.DisableTorchFunction():
        tensors = (it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor))
        lacks_data = any(isinstance(it, FakeTensor) or it.is_meta for it in tensors)
    if lacks_data:
        _note(dist.group.WORLD)
    return real(*args, **kwargs)


def _watch_functional_collectives(patches: Patches, module: Any) -> None:
    """The module gives them meta kernels. Until then they call the `c10d::` operators."""
    for operator in _functional_operators():
        patches.wrap(operator, "_op", _call_operator)


@functools.cache
def _functional_operators() -> list[Any]:
    """Each one that takes a group, as `torch.ops` has it with and without `.default`."""
    names = (name.split("::") for name in torch._C._dispatch_get_all_op_names())
    packets = [
        getattr(getattr(torch.ops, space), name)
        for space, name in names
        if space in _FUNCTIONAL and "." not in name
    ]
    return [op for it in packets if "group" in str(it.default._schema) for op in (it, it.default)]


def install(patches: Patches) -> None:
    """Not in the dispatcher, where a Python kernel that was replaced cannot be put back."""
    patches.wrap(_meta_registrations, "create_fakework", _answer)
    once_imported(
        patches, "torch.distributed._functional_collectives", _watch_functional_collectives
    )
