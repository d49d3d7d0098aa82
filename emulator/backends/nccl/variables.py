"""Reading the environment variables of torch's NCCL backends, as strictly as torch does."""

from __future__ import annotations

import re
from collections.abc import Mapping

_TRUTHS = {
    **dict.fromkeys(("1", "y", "yes", "t", "true"), True),
    **dict.fromkeys(("0", "n", "no", "f", "false"), False),
}
# The variables that have several names, with the one that wins first.
_NAMES = {
    **{
        f"TORCH_NCCL_{name}": (f"TORCH_NCCL_{name}", f"NCCL_{name}")
        for name in ("ASYNC_ERROR_HANDLING", "BLOCKING_WAIT", "DESYNC_DEBUG", "ENABLE_TIMING")
    },
    **{
        f"TORCH_NCCL_{name}": (f"TORCH_FR_{newer}", f"TORCH_NCCL_{name}")
        for name, newer in (
            ("TRACE_BUFFER_SIZE", "BUFFER_SIZE"),
            ("DEBUG_INFO_TEMP_FILE", "DUMP_TEMP_FILE"),
        )
    },
}


def text(variables: Mapping[str, str], name: str) -> str | None:
    return next((variables[it] for it in _NAMES.get(name, (name,)) if it in variables), None)


def flag(variables: Mapping[str, str], name: str, default: bool = False) -> bool:
    if (given := text(variables, name)) is None:
        return default
    if given.lower() not in _TRUTHS:
        raise _invalid(name)
    return _TRUTHS[given.lower()]


def number(variables: Mapping[str, str], name: str, default: int) -> int:
    """C++ reads an `int`, and ignores what follows its digits."""
    if (given := text(variables, name)) is None:
        return default
    if not (digits := re.match(r"\s*[-+]?[0-9]+", given)) or abs(int(digits[0])) >= 2**31:
        raise _invalid(name)
    return int(digits[0])


def _invalid(name: str) -> RuntimeError:
    return RuntimeError(f"Invalid value for environment variable: {name}")
