"""`scaled_dot_product_attention` on a GPU: choosing a backend, and calling its operator.

DTensor, context parallelism and selective checkpointing all know these operators by name. A backend
is turned down only for what every supported release turns it down for.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emulator.cuda.composites.tracers import gpus_that_run
from emulator.cuda.devices import Gpus, current_gpus
from emulator.cuda.operators.arguments import HALVES, check
from emulator.cuda.placement import no_torch_function
from emulator.runtime.patches import Patches

_aten = torch.ops.aten
Backend: Any = torch._C._SDPBackend
_AMPERE = (8, 0)
_MOST_FEATURES = 256  # of a head, for flash


class _Call(NamedTuple):
    """The fields are those of `SDPAParams`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def is_fusable(self) -> bool:
        query, key, value = self.inputs
        if query.layout is torch.jagged:  # torch's own Python checks the rest
            return query.dim() == 4 and self.attn_mask is None
        if any(it.is_nested or it.dim() != 4 or 0 in it.shape[1:] for it in self.inputs):
            return False
        group, rest = divmod(query.shape[1], key.shape[1])
        heads = not rest and (self.enable_gqa or group == 1)
        has_rows = all(it.stride(3) == 1 or it.shape[3] == 1 for it in self.inputs)
        return heads and has_rows and len(query) == len(key) and key.shape[:3] == value.shape[:3]

    def has_backward(self) -> bool:
        tensors = *self.inputs, self.attn_mask
        return torch.is_grad_enabled() and any(
            it is not None and it.requires_grad for it in tensors
        )


def _can_use_flash(gpus: Gpus, call: _Call) -> bool:
    return (
        torch._C._get_flash_sdp_enabled()
        and gpus.rank.job.gpu.capability >= _AMPERE
        and call.is_fusable()
        and call.query.dtype in HALVES
        and call.attn_mask is None
        and call.query.shape[3] == call.value.shape[3] <= _MOST_FEATURES
        and (not call.is_causal or call.query.is_nested or call.query.shape[2] == call.key.shape[2])
    )


def _can_use_efficient(gpus: Gpus, call: _Call) -> bool:
    dtype = call.query.dtype
    return (
        torch._C._get_mem_efficient_sdp_enabled()
        and call.is_fusable()
        and dtype in (*HALVES, torch.float32)
        and (dtype is not torch.bfloat16 or gpus.rank.job.gpu.capability >= _AMPERE)
    )


def _can_use_cudnn(gpus: Gpus, call: _Call) -> bool:
    return (
        torch._C._get_cudnn_sdp_enabled()
        and gpus.rank.job.gpu.capability >= _AMPERE
        and call.is_fusable()
        and call.query.dtype in HALVES
        and not (call.attn_mask is not None and call.attn_mask.requires_grad)
    )


_CAN_USE: dict[int, Callable[[Gpus, _Call], bool]] = {
    int(Backend.FLASH_ATTENTION): _can_use_flash,
    int(Backend.EFFICIENT_ATTENTION): _can_use_efficient,
    int(Backend.CUDNN_ATTENTION): _can_use_cudnn,
    int(Backend.MATH): lambda gpus, call: torch._C._get_math_sdp_enabled(),
}


def _choose(gpus: Gpus, call: _Call) -> Any:
    for backend in torch._C._get_sdp_priority_order():
        if backend in _CAN_USE and _CAN_USE[backend](gpus, call):
            return Backend(backend)
    raise RuntimeError("No available kernel. Aborting execution.")


def scaled_dot_product_attention(
    gpus: Gpus,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    call = _Call(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    check(
        query.dtype == key.dtype == value.dtype,
        "Expected query, key, and value to have the same dtype, but got query.dtype: "
        f"{query.dtype} key.dtype: {key.dtype} and value.dtype: {value.dtype} instead.",
    )
    check(
        attn_mask is None or attn_mask.dtype in (torch.bool, torch.float32, query.dtype),
        "Expected attn_mask dtype to be bool or float or to match query dtype",
    )
    backend, options = _choose(gpus, call), {"scale": scale}
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.full_like(attn_mask, -math.inf, dtype=query.dtype).masked_fill(
            attn_mask, 0
        )
    if backend == Backend.FLASH_ATTENTION:
        return _aten._scaled_dot_product_flash_attention(
            *call.inputs, dropout_p, is_causal, **options
        )[0]
    if backend == Backend.MATH:
        return _aten._scaled_dot_product_attention_math(
            *call.inputs, attn_mask, dropout_p, is_causal, enable_gqa=enable_gqa, **options
        )[0]
    is_cudnn = backend == Backend.CUDNN_ATTENTION
    attend = (
        _aten._scaled_dot_product_cudnn_attention
        if is_cudnn
        else _aten._scaled_dot_product_efficient_attention
    )
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    if not is_cudnn and (group := query.shape[1] // key.shape[1]) > 1:  # the kernel has no groups
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return attend(
        query, key, value, attn_mask, call.has_backward(), dropout_p, is_causal, **options
    )[0]


def _can_use(backend: Any, real: Callable[..., bool], params: Any, debug: bool) -> bool:
    with no_torch_function():
        if (gpus := gpus_that_run(params.query)) is None:
            return real(params, debug)
        return _CAN_USE[int(backend)](gpus, _Call(*(getattr(params, it) for it in _Call._fields)))


_CHECKS = {
    "_can_use_flash_attention": functools.partial(_can_use, Backend.FLASH_ATTENTION),
    "_can_use_mem_efficient_attention": functools.partial(_can_use, Backend.EFFICIENT_ATTENTION),
    "_can_use_cudnn_attention": functools.partial(_can_use, Backend.CUDNN_ATTENTION),
}


def _has_flash(real: Callable[[], bool]) -> bool:
    return current_gpus() is not None or real()


def install(patches: Patches) -> None:
    for name, can_use in _CHECKS.items():
        patches.wrap(torch._C, name, can_use)
    patches.wrap(torch._C, "_is_flash_attention_available", _has_flash)
