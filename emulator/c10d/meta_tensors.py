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
from emulator.model.source import CallSite, Origin, origin
from emulator.model.trace.rank_events import Hazard
from emulator.runtime.call_sites import capture_site, describe
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import any_rank

# The parts of torch that run code only to learn its graph or its shapes.
_TRACERS = (
    *("_dynamo/", "_export/", "_functorch/_aot_autograd/", "_inductor/", "export/", "fx/", "onnx/"),
    *("distributed/_tools/", "distributed/pipelining/_IR.py"),
    *("distributed/tensor/_sharding_prop.py", "distributed/tensor/_decompositions.py"),
)
_IN_EVERY_CALL = "_dynamo/eval_frame.py", "fx/graph_module.py"  # traced code runs through these
# The parts of torch that set a model up, on whatever device it is.
_BUILDERS = (
    *("nn/init.py", "distributed/tensor/parallel/api.py", "distributed/tensor/_random.py"),
    "distributed/fsdp/_fully_shard/_fully_shard.py",
    "distributed/checkpoint/state_dict.py",
)
# These functions also set a model up, but call back into the program, whose own calls do count.
_BUILDING = frozenset(
    {"distribute_module", "distribute_tensor", "from_local", "_apply", "apply", "load_state_dict"}
)
_SHARDERS = "distributed/tensor/", "distributed/fsdp/", "distributed/_shard/"
_PROGRAM = Origin.USER, Origin.LIBRARY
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


def _report_missing_data(group: Any) -> None:
    rank = any_rank()
    if rank is None or rank.is_in_a_fork or group is None or state_of(group) is None:
        return  # a group of the `fake` backend, say, which the program chose
    if _wants_data([frame for frame, _ in traceback.walk_stack(sys._getframe())]):
        rank.record(Hazard("no-data", "a collective or a message", capture_site()))


def _wants_data(frames: list[FrameType]) -> bool:
    """The frames come innermost first."""
    files = (frame.f_code.co_filename for frame in frames)
    in_torch = itertools.takewhile(lambda file: origin(file) not in _PROGRAM, files)
    is_own_call = not any(file.rpartition("/torch/")[2].startswith(_SHARDERS) for file in in_torch)
    return not any(_only_wants_shapes(frame, is_own_call) for frame in frames)


def note_a_missing_kernel(error: BaseException) -> None:
    """Takes the error that ends a rank. A few calls fail without data, and might not with it."""
    rank, described = any_rank(), describe(error, brief=True)
    if rank is None or not _NO_KERNEL.search(described.message):
        return
    if _wants_data([frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]):
        what = "meta or fake tensors in a call that torch cannot answer without data"
        rank.record(Hazard("unsupported", what, CallSite(described.frames)))


def _create_fake_work(real: Callable[..., object], args: tuple[Any, ...], **kwargs: Any) -> object:
    """Every meta kernel of a `c10d::` operator ends in this."""
    boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
    _report_missing_data(dist.ProcessGroup.unbox(boxed))
    return real(args, **kwargs)


def _call_operator(real: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    with torch._C.DisableTorchFunction():
        tensors = (arg for arg in tree_leaves((args, kwargs)) if isinstance(arg, torch.Tensor))
        lacks_data = any(isinstance(tensor, FakeTensor) or tensor.is_meta for tensor in tensors)
    if lacks_data:
        _report_missing_data(dist.group.WORLD)
    return real(*args, **kwargs)


def _watch_functional_collectives(patches: Patches, module: Any) -> None:
    """Importing the module gives them meta kernels, which bypass the `c10d::` operators."""
    for operator in _functional_operators():
        patches.wrap(operator, "_op", _call_operator)


@functools.cache
def _functional_operators() -> list[Any]:
    """Returns each one that takes a group, as `torch.ops` has it with and without `.default`."""
    names = (name.split("::") for name in torch._C._dispatch_get_all_op_names())
    packets = [
        getattr(getattr(torch.ops, space), name)
        for space, name in names
        if space in _FUNCTIONAL and "." not in name
    ]
    packets = [packet for packet in packets if "group" in str(packet.default._schema)]
    return [operator for packet in packets for operator in (packet, packet.default)]


def install(patches: Patches) -> None:
    """This patches functions, since the dispatcher cannot put back a replaced Python kernel."""
    patches.wrap(_meta_registrations, "create_fakework", _create_fake_work)
    once_imported(
        patches, "torch.distributed._functional_collectives", _watch_functional_collectives
    )
