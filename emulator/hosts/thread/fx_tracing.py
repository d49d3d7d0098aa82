"""Hiding a rank's `torch.fx` tracing from the others. It sets globals and patches nn.Module."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from torch.fx import _symbolic_trace
from torch.utils import _python_dispatch

# Each global with its value when nothing is being traced. Some versions of torch lack some.
_GLOBALS = [
    (vars(module), name, idle)
    for module, name, idle in (
        (_symbolic_trace, "CURRENT_PATCHER", None),
        (_symbolic_trace, "_is_fx_tracing_flag", False),
        (_python_dispatch, "_is_in_torch_dispatch_mode", False),
        (_python_dispatch, "_is_in_non_infra_torch_dispatch_mode", False),
        (_python_dispatch, "_is_in_any_mode_without_ignore_compile_internals", False),
    )
    if hasattr(module, name)
]


class SuspendedTracing(NamedTuple):
    """One rank's tracing state, while other ranks run."""

    patcher: Any
    values: list[tuple[dict[str, Any], str, object]]

    def resume(self) -> None:
        for scope, name, value in self.values:
            scope[name] = value
        if self.patcher is not None:
            self.patcher.reapply_all_patches()


def suspend() -> SuspendedTracing | None:
    patcher = _symbolic_trace.CURRENT_PATCHER
    if patcher is None and not _python_dispatch._is_in_torch_dispatch_mode:
        return None
    variables = list(_GLOBALS)
    if (module := sys.modules.get("torch.fx.experimental.proxy_tensor")) is not None:
        variables.append((vars(module), "_CURRENT_MAKE_FX_TRACER", None))
    tracing = SuspendedTracing(
        patcher, [(scope, name, scope.get(name)) for scope, name, _ in variables]
    )
    if patcher is not None:
        patcher.revert_all_patches()
    for scope, name, idle in variables:
        scope[name] = idle
    return tracing
