"""`torch.cond` and its kin, run as the Python that they stand for.

torch relies on its compiler to find the tensors that their functions use and return. The compiler
does not run, so autograd would lose those gradients.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from emulator.runtime.patches import Patches

_Function = Callable[..., Any]
_KEYS = torch._C._TorchDispatchModeKey
_cond, _while_loop, _map, _scan = (
    importlib.import_module(f"torch._higher_order_ops.{name}")
    for name in ("cond", "while_loop", "map", "scan")
)


def is_traced() -> bool:
    """A tracer's modes come after the rank's own, and run operators with the CPU's kernels."""
    return any(torch._C._get_dispatch_mode(key) for key in (_KEYS.FAKE, _KEYS.PROXY))


def _branch(pred: Any, if_true: _Function, if_false: _Function, operands: Sequence[Any]) -> Any:
    if isinstance(pred, torch.Tensor) and torch._C._functorch.is_batchedtensor(pred):
        return tree_map(
            functools.partial(torch.where, pred.reshape(())),
            if_true(*operands),
            if_false(*operands),
        )
    return (if_true if pred else if_false)(*operands)


def _loop(goes_on: _Function, body: _Function, carried: Any, more: Any, **hints: Any) -> Any:
    carried = tree_map_only(torch.Tensor, torch.clone, carried)  # the body may never run
    while goes_on(*tree_leaves(carried), *more):
        carried = body(*tree_leaves(carried), *more)
    return carried


def _scan_in_order(
    combine: _Function, init: Any, xs: Any, additional_inputs: Any, **hints: Any
) -> Any:
    carry, outputs = init, []
    for items in zip(*xs, strict=True):
        carry, output = combine(*tree_leaves(carry), *items, *additional_inputs)
        outputs.append(output)
    return carry, tree_map(lambda *each: None if each[0] is None else torch.stack(each), *outputs)


def _run(in_python: _Function, call: _Function, operator: object, /, *args: Any, **kw: Any) -> Any:
    return call(operator, *args, **kw) if is_traced() else in_python(*args, **kw)


_CALLS = {
    type(_cond.cond_op): functools.partial(_run, _branch),
    type(_while_loop.while_loop_op): functools.partial(_run, _loop),
    type(_map.map_impl): functools.partial(_run, _map.map_dense),
    type(_scan.scan_op): functools.partial(_run, _scan_in_order),
}


def install(patches: Patches) -> None:
    for kind, call in _CALLS.items():
        patches.wrap(kind, "__call__", call)
