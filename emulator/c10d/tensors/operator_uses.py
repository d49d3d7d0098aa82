"""Seeing which tensors a torch function really reads and writes, from its operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from emulator.cuda.kernels.outlines import are_views
from emulator.cuda.kernels.schemas import Role, describe
from emulator.runtime.dispatch_mode import DispatchMode

# It gets the tensors read, those written, and whether the operator picks only some elements.
OnUse = Callable[[list[Tensor], list[Tensor], bool], None]


class OperatorUses(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, on_use: OnUse) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_use = on_use

    def call(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return func(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload) or "c10d" in func.namespace:
            return func(*args, **kwargs)
        operator = describe(func)
        if operator.role is Role.COMPOSED and operator.cpu_key and not types:
            return self.call(func._op_dk, operator.cpu_key, *args, **kwargs)
        result = func(*args, **kwargs)
        if operator.role not in (Role.NO_KERNEL, Role.ALLOCATES, Role.RESIZES):
            with torch._C.DisableTorchFunction():
                read = operator.tensors_at(operator.read, args, kwargs)
                written = operator.written_tensors(args, kwargs)
                if written or not are_views(result, read):
                    self._on_use(read, written, operator.picks_elements)
        return result
