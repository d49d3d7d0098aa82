"""Emulates CUDA autocast with CPU autocast, which is otherwise off for a virtual GPU's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from emulator.cuda.operators.arguments import HALVES

# Operations that CUDA autocast runs in float32, but CPU autocast does not.
_IN_FLOAT32 = frozenset(
    {"acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log10", "log1p"}
    | {"log2", "pow", "__pow__", "__rpow__", "reciprocal", "__rdiv__", "__rtruediv__", "rsqrt"}
    | {"layer_norm", "group_norm", "norm", "normalize", "renorm", "cosine_similarity", "dist"}
    | {"pdist", "softplus", "softmax", "softmin", "log_softmax", "logsumexp", "sum", "cumsum"}
    | {"cumprod", "linalg_vector_norm", "linalg_matrix_norm", "interpolate"}
)
_RECURRENT = frozenset(
    f"{kind}{cell}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")
)
_UNSAFE = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
    "Use binary_cross_entropy_with_logits or torch.nn.BCEWithLogitsLoss, which are safe."
)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALVES else value


def _recur(func: Callable[..., Any], dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    """CUDA's recurrent layers give 16 bits. Few CPUs have kernels for that, so this only rounds."""
    args, kwargs = tree_map(_widened, (args, kwargs))
    return tree_map_only(
        torch.Tensor,
        lambda it: it.to(dtype) if it.dtype is torch.float32 else it,
        func(*args, **kwargs),
    )


def run(func: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    is_on = torch.is_autocast_enabled("cuda")
    if is_on and name == "binary_cross_entropy":
        raise RuntimeError(_UNSAFE)
    if is_on and name in _IN_FLOAT32 and kwargs.get("out") is None:
        args = tuple(map(_widened, args))
        kwargs = {key: _widened(value) for key, value in kwargs.items()}
    if is_on and name in _RECURRENT:
        return _recur(func, torch.get_autocast_dtype("cuda"), args, kwargs)
    was_on, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", is_on)
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        return func(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", was_on)
        torch.set_autocast_dtype("cpu", dtype)
