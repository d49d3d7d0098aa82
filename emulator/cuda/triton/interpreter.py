"""Running a kernel in Triton's interpreter, with what that lacks of a GPU."""

from __future__ import annotations

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from emulator.cuda.triton import libdevice
from emulator.runtime.patches import Patches

# The methods of the interpreter that use memory: where each has its addresses, and its mask.
_ACCESSES = {
    "create_masked_load": (0, 1),
    "create_masked_store": (0, 2),
    "create_atomic_rmw": (1, 3),
    "create_atomic_cas": (0, None),
}


def interpret(kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> None:
    interpreter = importlib.import_module("triton.runtime.interpreter")
    with np.errstate(all="ignore"), Patches() as patches:

        @functools.cache
        def prepared(function: Any) -> Any:
            libdevice.provide(patches, interpreter, function.__globals__)
            return interpreter.InterpretedFunction(function)

        _interpret_callees(patches, interpreter, prepared)
        _compute_in_bfloat16(patches, interpreter)
        _check_addresses(patches, interpreter, tree_leaves((args, kwargs)))
        prepared(kernel.fn).run(*args, grid=grid, warmup=False, **kwargs)


def _interpret_callees(patches: Patches, interpreter: Any, prepared: Callable[[Any], Any]) -> None:
    """Triton chose to compile them when they were defined. Some are methods of its tensors."""

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return prepared(function.fn)(*args, **kwargs)

    def bind(function: Any, instance: object, owner: object = None) -> Any:
        return function if instance is None else types.MethodType(function, instance)

    kind = interpreter.triton.runtime.JITFunction
    patches.set(kind, "__call__", call)
    patches.set(kind, "__get__", bind)


def _compute_in_bfloat16(patches: Patches, interpreter: Any) -> None:
    """The interpreter keeps it as uint16, and would add and multiply the bits as integers."""
    bfloat16, handle = interpreter.tl.bfloat16, interpreter.TensorHandle

    def numpy_dtype(real: Callable[[Any], Any], dtype: Any) -> Any:
        return np.dtype(ml_dtypes.bfloat16) if dtype.scalar == bfloat16 else real(dtype)

    def cast(builder: object, source: Any, dtype: Any) -> Any:
        return handle(source.data.astype(interpreter._get_np_dtype(dtype)), dtype.scalar)

    def constant(builder: object, value: float) -> Any:
        return handle(np.array([value], ml_dtypes.bfloat16), bfloat16)

    # The native code that loads and stores knows only NumPy's own dtypes.
    def bits(values: Any) -> Any:
        return values.view(np.uint16) if values.dtype == ml_dtypes.bfloat16 else values

    def load(real: Any, addresses: Any, mask: Any, other: Any, dtype: Any) -> Any:
        if dtype != ml_dtypes.bfloat16:
            return real(addresses, mask, other, dtype)
        return real(addresses, mask, bits(other), np.dtype(np.uint16)).view(dtype)

    def store(real: Any, addresses: Any, values: Any, mask: Any) -> Any:
        return real(addresses, bits(values), mask)

    patches.wrap(interpreter._interpreter, "load", load)
    patches.wrap(interpreter._interpreter, "store", store)
    patches.wrap(interpreter, "_get_np_dtype", numpy_dtype)
    patches.set(interpreter.InterpreterBuilder, "cast_impl", cast)
    patches.set(interpreter.InterpreterBuilder, "get_bf16", constant)


def _check_addresses(patches: Patches, interpreter: Any, arguments: list[Any]) -> None:
    """What a GPU's allocator leaves unused round a tensor is another object's memory here."""
    # A tensor descriptor, and a tensor that is viewed as another dtype, hold theirs as `base`.
    tensors = (getattr(each, "base", each) for each in arguments)
    storages = [each.untyped_storage() for each in tensors if isinstance(each, Tensor)]
    spans = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]

    def access(at: int, mask_at: int | None, real: Any, builder: object, *args: Any) -> Any:
        addresses = args[at].data
        is_safe = np.full(addresses.shape, False)
        for start, end in spans:
            is_safe |= (start <= addresses) & (addresses < end)
        if mask_at is not None:
            is_safe |= np.logical_not(args[mask_at].data)
        if not is_safe.all():
            raise IndexError("it uses memory outside its arguments")
        return real(builder, *args)

    for name, positions in _ACCESSES.items():
        patches.wrap(interpreter.InterpreterBuilder, name, functools.partial(access, *positions))
