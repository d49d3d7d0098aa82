"""Exception classes by name, for code that raises torch's errors and must not import torch."""

from __future__ import annotations

import builtins
import functools
import sys


def error_class(name: str) -> type[Exception]:
    """Returns the built-in class, or torch's, or where torch is not loaded one of the same name."""
    for module in (builtins, sys.modules.get("torch"), sys.modules.get("torch.distributed")):
        found: type[Exception] | None = getattr(module, name, None)
        if found is not None:
            return found
    return _stand_in(name)


@functools.cache
def _stand_in(name: str) -> type[Exception]:
    return type(name, (RuntimeError,), {})
