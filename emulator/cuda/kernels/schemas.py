"""What an operator does to a GPU, as its schema and its tags tell."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from emulator.cuda.operators.dtypes import wider_kernel
from emulator.cuda.operators.table import STAND_INS
from emulator.cuda.placement import tensors_among

_KEYS = torch._C.DispatchKey
_CPU_KEYS = (
    _KEYS.CPU,
    _KEYS.CompositeExplicitAutogradNonFunctional,
    _KEYS.CompositeExplicitAutograd,
    _KEYS.CompositeImplicitAutograd,
)
# These write their running statistics without declaring it.
_UPDATE_STATISTICS = frozenset(
    {"native_batch_norm", "batch_norm_update_stats", "batch_norm_gather_stats"}
    | {"batch_norm_gather_stats_with_counts"}
)
_NUMBERS = frozenset({bool, int, float, complex})
_STATISTICS = frozenset({"running_mean", "running_var"})
# torch's own operators that are made of others, or of collectives.
_COMPOSED_IN = frozenset({"fsdp", "_dtensor", "torch_attn"})


class Role(enum.Enum):
    NO_KERNEL = enum.auto()  # it makes a view, or tells a size
    ALLOCATES = enum.auto()
    RESIZES = enum.auto()
    COMPOSED = enum.auto()  # of other operators, which the host launches
    PYTHON = enum.auto()  # a custom operator, whose Python may also read memory directly
    KERNEL = enum.auto()
    READS_BACK = enum.auto()  # the host needs a value, or the size of the result


class Operator(NamedTuple):
    func: Any
    name: str
    role: Role
    parameters: Sequence[str]
    read: Sequence[int]  # positions among the parameters
    written: Sequence[int]
    is_random: bool
    is_pointwise: bool
    is_copy: bool
    only_tensors: Sequence[int]  # the positions at which it takes no number for a tensor
    cpu_key: Any  # under which the code for CPU tensors is registered
    kernel: Callable[..., Any]  # that code, or the stand-in for CUDA's

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Computes the result of a launch."""
        try:
            return self.kernel(*args, **kwargs)
        except RuntimeError as error:
            if (wider := wider_kernel(self.func, error)) is None:
                raise
        return wider(*args, **kwargs)

    @property
    def picks_elements(self) -> bool:
        return not {"index", "indices", "mask"}.isdisjoint(self.parameters)

    def argument(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns None for a parameter that the operator lacks."""
        if name not in self.parameters:
            return None
        position = self.parameters.index(name)
        if position < len(args):
            return args[position]
        return kwargs.get(name, self.func._schema.arguments[position].default_value)

    def with_tensors_for_numbers(self, args: Sequence[Any]) -> Sequence[Any]:
        """A tensor that wraps a number, as TorchScript's constants do, comes to a mode as that."""
        for at in self.only_tensors:
            if at < len(args) and type(args[at]) in _NUMBERS:
                args = (*args[:at], torch.from_numpy(np.array(args[at])), *args[at + 1 :])
        return args

    def tensors_at(
        self, positions: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[torch.Tensor]:
        count, names = len(args), self.parameters
        return tensors_among(
            [args[at] if at < count else kwargs.get(names[at]) for at in positions]
        )

    def written_tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if self.name in _UPDATE_STATISTICS and self.argument("training", args, kwargs) is False:
            return []
        return self.tensors_at(self.written, args, kwargs) if self.written else []

    def draws(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Attention, dropout and the like are tagged as random even when they are not."""
        switches = ("dropout_p", "dropout", "train", "training")
        return all(self.argument(name, args, kwargs) not in (0, False) for name in switches)

    def reads_back(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if self.role is not Role.READS_BACK:
            return False
        if (indices := self.argument("indices", args, kwargs)) is not None:
            return any(
                index.dtype in (torch.bool, torch.uint8) for index in tensors_among([indices])
            )
        return self.argument("output_size", args, kwargs) is None


@functools.cache
def describe(func: Any) -> Operator:
    name, arguments = func._opname, func._schema.arguments
    parameters = [argument.name for argument in arguments]
    tensors = [at for at, argument in enumerate(arguments) if "Tensor" in str(argument.type)]
    written = list(_written(name, arguments))
    # A factory such as `zeros_like` takes only the shape of its argument.
    is_factory = "pin_memory" in parameters and name.startswith("new_") | name.endswith("_like")
    read = (
        []
        if is_factory
        else [at for at in tensors if at not in written or name in _UPDATE_STATISTICS]
    )
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name)
    only_tensors = [
        at for at in tensors if not takes_numbers and str(arguments[at].type) == "Tensor"
    ]
    key = next((key for key in _CPU_KEYS if _has_kernel(func, key)), None)
    role, is_copy = _role_of(func, written, key), name in ("copy_", "_to_copy")
    kernel = STAND_INS.get(func.name(), func._op)
    traits = is_random, torch.Tag.pointwise in func.tags, is_copy
    return Operator(func, name, role, parameters, read, written, *traits, only_tensors, key, kernel)


def _has_kernel(func: Any, key: Any) -> bool:
    is_dispatched = torch._C._dispatch_has_kernel(name := func.name())
    return is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def _written(name: str, arguments: Sequence[Any]) -> Iterator[int]:
    for at, argument in enumerate(arguments):
        is_declared = argument.alias_info is not None and argument.alias_info.is_write
        if is_declared or (name in _UPDATE_STATISTICS and argument.name in _STATISTICS):
            yield at


def _role_of(func: Any, written: Sequence[int], cpu_key: Any) -> Role:
    name, tags, returns = func._opname, func.tags, func._schema.returns
    if not torch._C._dispatch_has_kernel(func.name()):  # it is TorchScript's, as `prim::device` is
        return Role.NO_KERNEL
    if "c10d" in func.namespace or func.namespace in _COMPOSED_IN:
        return Role.COMPOSED
    if cpu_key == _KEYS.CompositeImplicitAutograd and func.name() not in STAND_INS:
        return Role.COMPOSED  # only inference mode lets such an operator get this far
    if func.namespace != "aten" and _is_written_in_python(func):
        return Role.PYTHON
    if name in ("resize_", "resize_as_"):
        return Role.RESIZES
    if func.is_view or torch.Tag.inplace_view in tags or name in ("record_stream", "_unsafe_view"):
        return Role.NO_KERNEL
    if "empty" in name.split("_"):
        return Role.ALLOCATES
    if torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
        return Role.READS_BACK
    if not (returns or written or name.startswith("_assert")):
        return Role.READS_BACK  # it can only be a check, such as linalg's, that raises on the host
    if returns and not written and not any("Tensor" in str(value.type) for value in returns):
        return Role.NO_KERNEL if func.namespace in ("aten", "profiler") else Role.READS_BACK
    return Role.KERNEL


def _is_written_in_python(func: Any) -> bool:
    qualified = func.name().replace("::", "/")
    keys = ("CPU", "CompositeExplicitAutograd")
    return any(f"{qualified}/{key}" in torch.library._impls for key in keys)
