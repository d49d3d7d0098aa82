"""Reading the arguments of a `c10d::` operator into a call that the client can take."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from emulator.backends.call_plans import CallTensors
from emulator.c10d.first_barrier import on_the_assigned_gpu
from emulator.c10d.tensors import ops
from emulator.client.invocation import Invocation
from emulator.cuda.placement import device_of
from emulator.model.calls import OPERATORS, CallSpec
from emulator.model.operations import OpKind
from emulator.model.source import CallSite
from emulator.model.tensors import TensorSpec
from emulator.runtime.memory import dtype_name

_GROUP_TYPE = "__torch__.torch.classes.c10d.ProcessGroup"
_RED_OP_TYPE: Any = dist.ReduceOp.RedOpType
_REDUCE_OPS = {int(op): name for name, op in _RED_OP_TYPE.__members__.items()}
# By the name of a parameter in the operators' schemas: its field of `CallSpec`, and how to read it.
_FIELDS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "reduce_op": ("reduce_op", lambda boxed: _REDUCE_OPS[boxed.op()]),
    "root_rank": ("root", int),
    "root_tensor": ("root_tensor", int),
    "src": ("peer", int),
    "dst": ("peer", int),
    "tag": ("tag", int),
    "input_split_sizes": ("input_splits", tuple),
    "output_split_sizes": ("output_splits", tuple),
    "device_ids": ("device_ids", tuple),
    "async_op": ("is_async", bool),
    "timeout": ("timeout_ms", int),
    "wait_all_ranks": ("wait_all_ranks", bool),
}


@functools.cache
def installed_operators() -> dict[str, int]:
    """Returns the operators that take a process group, with that argument's position."""
    found = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d":
            types = [str(argument.type) for argument in overload(name)._schema.arguments]
            if _GROUP_TYPE in types:
                found[name] = types.index(_GROUP_TYPE)
    return found


def overload(name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.c10d, packet), variant or "default")


@functools.cache
def _options_of(name: str, count: int) -> tuple[tuple[int, str, Callable[[Any], object]], ...]:
    """A call may leave out its last arguments, and so has only the first `count`."""
    parameters = [argument.name for argument in overload(name)._schema.arguments[:count]]
    return tuple((at, *_FIELDS[name]) for at, name in enumerate(parameters) if name in _FIELDS)


def _flatten(argument: Any) -> tuple[Sequence[torch.Tensor], tuple[int, ...]]:
    """Returns the tensors, and the lengths of the inner lists if there are any."""
    if not isinstance(argument, list):
        return [argument], ()
    if argument and isinstance(argument[0], list):
        return [tensor for inner in argument for tensor in inner], tuple(map(len, argument))
    return argument, ()


def _describe(tensor: torch.Tensor, has_gpus: bool) -> TensorSpec:
    is_sparse = tensor.layout is not torch.strided
    strides = None if is_sparse or tensor.is_contiguous() else tensor.stride()
    gpu = device_of(tensor) if has_gpus else None
    return _tensor_spec(tensor.dtype, tensor.shape, strides, gpu, is_sparse)


@functools.lru_cache(maxsize=4096)
def _tensor_spec(dtype: torch.dtype, shape: torch.Size, *layout: Any) -> TensorSpec:
    return TensorSpec(dtype_name(dtype), tuple(shape), *layout)


@functools.lru_cache(maxsize=4096)
def _call_spec(name: str, fixed: tuple[Any, ...], count: int, *values: object) -> CallSpec:
    fields: dict[str, Any] = {"is_async": OPERATORS[name][0].kind is not OpKind.MONITORED_BARRIER}
    fields.update(zip((field for _, field, _ in _options_of(name, count)), values, strict=True))
    return CallSpec(name, *fixed, **fields)


def read_call(
    name: str, args: Sequence[Any], group: dist.ProcessGroup, site: CallSite, has_gpus: bool
) -> Invocation:
    """Describes an operator call. Equal calls share one `CallSpec`, which caches their plan."""
    operator = OPERATORS[name][1]
    sources, lengths = ((), ()) if operator.input is None else _flatten(args[operator.input])
    with torch._C.DisableTorchFunction():
        source_specs = target_specs = tuple([_describe(tensor, has_gpus) for tensor in sources])
        targets = sources
        if operator.output != operator.input:
            targets, target_lengths = (
                ((), ()) if operator.output is None else _flatten(args[operator.output])
            )
            target_specs = tuple([_describe(tensor, has_gpus) for tensor in targets])
            lengths += target_lengths
    fixed = group.size(), group.rank(), source_specs, target_specs, lengths
    values = [read(args[at]) for at, _, read in _options_of(name, len(args))]
    spec = _call_spec(name, fixed, len(args), *values)
    if name == "barrier":
        spec = on_the_assigned_gpu(spec, group)
    return Invocation(spec, site, CallTensors(ops, sources, targets))


def write_call(call: Invocation, args: Sequence[Any], timeout_ms: int) -> list[Any]:
    """Returns the arguments for a real backend, with whatever a fault has changed in the call."""
    assert call.tensors is not None
    spec, written = call.spec, list(args)
    sides = (
        (spec.operator.input, call.tensors.sources),
        (spec.operator.output, call.tensors.targets),
    )
    for at, tensors in sides:
        if at is not None:
            written[at] = _nested_like(args[at], iter(tensors))
    changeable = {
        "input_splits": list(spec.input_splits),
        "output_splits": list(spec.output_splits),
        "device_ids": list(spec.device_ids),
        "timeout_ms": timeout_ms,
    }
    for at, field, _ in _options_of(spec.name, len(args)):
        written[at] = changeable.get(field, args[at])
    return written


def _nested_like(model: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if isinstance(model, list):
        return [_nested_like(item, tensors) for item in model]
    return next(tensors)
