"""How long work takes on a virtual GPU, in nanoseconds.

The FLOP formulas are dryrank's own. `torch.utils.flop_counter` imports Triton where that is
installed, and has none for the CPU's attention kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emulator.network.hardware import Gpu

# These are assumed, and the same for every GPU.
LAUNCH = 4_000
_COPY_LATENCY = 8_000
_MEMORY_EFFICIENCY = 0.7  # between that of contiguous kernels and of those that cast or broadcast
_LINK_EFFICIENCY = 0.8
_STAGING_BANDWIDTH = 20  # at which the driver copies pageable memory to its own pinned buffer

_Args = Sequence[Any]
_Kwargs = Mapping[str, Any]
_Count = Callable[[_Args, _Kwargs, Any], tuple[float, Tensor]]  # FLOPs, and an operand for its type


class _Formula(NamedTuple):
    flops: _Count
    efficiency: Callable[[Gpu], float]  # the fraction of the peak that a large problem achieves
    tf32_setting: str = "matmul"


def _product(position: int) -> _Count:
    """Each element of the result is a dot product along this argument's last dimension."""
    return lambda args, kwargs, result: (
        2 * result.numel() * args[position].shape[-1],
        args[position],
    )


def _summed_products(args: _Args, kwargs: _Kwargs, result: Tensor) -> tuple[float, Tensor]:
    return 2 * args[1].numel() * result.shape[-1], args[1]


def _grouped_products(args: _Args, kwargs: _Kwargs, result: Tensor) -> tuple[float, Tensor]:
    left, right = args[:2]
    if left.dim() == 3 and right.dim() == 2:  # the groups divide the columns
        return 2 * right.numel() * left.shape[-2], left
    return 2 * left.numel() * right.shape[-1], left


def _convolution_flops(narrow: Tensor, weight: Tensor) -> int:
    """`narrow` is the output, or the input of a transposed convolution."""
    return 2 * narrow.numel() * math.prod(weight.shape[1:])


def _convolution(is_transposed: Callable[[_Args], bool]) -> _Count:
    return lambda args, kwargs, result: (
        _convolution_flops(args[0] if is_transposed(args) else result, args[1]),
        args[1],
    )


def _convolution_backward(args: _Args, kwargs: _Kwargs, result: Any) -> tuple[float, Tensor]:
    gradient, given, weight = args[:3]
    is_transposed, wanted = args[7], args[10]
    once = _convolution_flops(given if is_transposed else gradient, weight)
    return once * (wanted[0] + wanted[1]), weight


def _attention(first: int, causal: int, passes: float, sequence: int = -2) -> _Count:
    """`first` and `causal` are the positions of the query and of `is_causal`."""

    def count(args: _Args, kwargs: _Kwargs, result: Any) -> tuple[float, Tensor]:
        query, key, value = args[first : first + 3]
        is_causal = args[causal] if len(args) > causal else kwargs.get("is_causal")
        return _attention_flops(query, key.shape[sequence], value, passes, is_causal), query

    return count


def _packed_attention(first: int, starts: int, causal: int, passes: float, sequence: int) -> _Count:
    """The sequences' lengths may not be ready, so each counts as one of average length."""
    dense = _attention(first, causal, passes, sequence)

    def count(args: _Args, kwargs: _Kwargs, result: Any) -> tuple[float, Tensor]:
        if args[starts] is None or len(args[starts]) < 2:
            return dense(args, kwargs, result)
        query, key, value = args[first : first + 3]
        keys = math.prod(key.shape[:-2]) / (len(args[starts]) - 1)
        is_causal = len(args) > causal and args[causal]
        return _attention_flops(query, keys, value, passes, is_causal), query

    return count


def _attention_flops(query: Tensor, keys: float, value: Tensor, passes: float, half: Any) -> float:
    flops = 2 * math.prod(query.shape[:-1]) * keys * (query.shape[-1] + value.shape[-1])
    return flops * passes * (0.5 if half else 1)


def _flex_attention(passes: float) -> _Count:
    """A block mask's values may not be ready, so any mask counts as hiding half of the scores."""

    def count(args: _Args, kwargs: _Kwargs, result: Any) -> tuple[float, Tensor]:
        query, key, value, blocks = args[:4]
        return _attention_flops(query, key.shape[2], value, passes, blocks[1].shape[3] > 1), query

    return count


def _lstm_layer(passes: int) -> _Count:
    return lambda args, kwargs, result: (
        2 * passes * math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel()),
        args[0],
    )


def _convolution_efficiency(gpu: Gpu) -> float:
    return 0.5


_MATMUL, _ATTENTION = attrgetter("matmul_efficiency"), attrgetter("attention_efficiency")
_CONVOLUTION = _convolution_efficiency
_BACKWARD = (
    2.5  # five matrix products to the forward pass's two, since it computes the scores again
)
_SDPA = "_scaled_dot_product"
_ATTENTIONS = {
    "scaled_dot_product_attention": _attention(0, 5, 1),
    f"{_SDPA}_flash_attention {_SDPA}_flash_attention_for_cpu": _attention(0, 4, 1),
    f"{_SDPA}_flash_attention_for_cpu_backward": _attention(1, 7, _BACKWARD),
    f"{_SDPA}_flash_attention_backward": _attention(1, 11, _BACKWARD),
    f"{_SDPA}_efficient_attention {_SDPA}_cudnn_attention": _attention(0, 6, 1),
    f"{_SDPA}_efficient_attention_backward": _attention(1, 11, _BACKWARD),
    f"{_SDPA}_cudnn_attention_backward": _attention(1, 14, _BACKWARD),
    "_flash_attention_forward": _packed_attention(0, 3, 8, 1, -3),
    "_flash_attention_forward_no_dropout_inplace": _packed_attention(1, 4, 9, 1, -3),
    "_flash_attention_backward": _packed_attention(1, 6, 11, _BACKWARD, -3),
    "_efficient_attention_forward": _packed_attention(0, 4, 9, 1, -3),
    "_efficient_attention_backward": _packed_attention(1, 6, 14, _BACKWARD, -3),
    "_cudnn_attention_forward": _packed_attention(0, 4, 10, 1, -2),
    "_cudnn_attention_forward_no_dropout_inplace": _packed_attention(1, 4, 8, 1, -2),
    "_cudnn_attention_backward": _packed_attention(1, 9, 14, _BACKWARD, -2),
}
# Composite operators such as `linear` arrive whole in inference mode.
_BY_NAMES = {
    "mm bmm mv dot matmul linear _int_mm _scaled_mm _scaled_mm_v2": _Formula(_product(0), _MATMUL),
    "addmm addmm_ baddbmm baddbmm_ addmv addmv_ _addmm_activation": _Formula(_product(1), _MATMUL),
    "addbmm addbmm_": _Formula(_summed_products, _MATMUL),
    "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2": _Formula(_grouped_products, _MATMUL),
    "convolution _convolution": _Formula(_convolution(lambda a: a[6]), _CONVOLUTION, "conv"),
    "conv1d conv2d conv3d": _Formula(_convolution(lambda a: False), _CONVOLUTION, "conv"),
    "conv_transpose1d conv_transpose2d conv_transpose3d": _Formula(
        _convolution(lambda a: True), _CONVOLUTION, "conv"
    ),
    "convolution_backward": _Formula(_convolution_backward, _CONVOLUTION, "conv"),
    **{name: _Formula(count, _ATTENTION) for name, count in _ATTENTIONS.items()},
    "mkldnn_rnn_layer": _Formula(_lstm_layer(1), _CONVOLUTION, "rnn"),
    "mkldnn_rnn_layer_backward": _Formula(_lstm_layer(2), _CONVOLUTION, "rnn"),
}
_FORMULAS = {
    f"aten::{name}": formula for names, formula in _BY_NAMES.items() for name in names.split()
} | {
    "dryrank::flex_attention": _Formula(_flex_attention(1), _ATTENTION),
    "dryrank::flex_attention_backward": _Formula(_flex_attention(_BACKWARD), _ATTENTION),
}


def _peak(gpu: Gpu, dtype: torch.dtype, tf32_setting: str) -> float:
    """Returns TFLOP/s."""
    if dtype.is_complex:
        return _peak(gpu, dtype.to_real(), tf32_setting) / 4
    if dtype is torch.float32:
        uses_tf32 = torch._C._get_fp32_precision_getter("cuda", tf32_setting) == "tf32"
        return gpu.tf32 if uses_tf32 else gpu.fp32
    if dtype is torch.bfloat16:
        return gpu.bf16
    return {1: gpu.fp8, 2: gpu.fp16, 4: gpu.fp32}.get(dtype.itemsize, gpu.fp64)


def operator_time(
    gpu: Gpu, func: Any, args: _Args, kwargs: _Kwargs, result: Any, nbytes: int
) -> int:
    """`func` is an `OpOverload`, and `nbytes` is what it reads plus what it writes."""
    time = nbytes / (gpu.memory_bandwidth * _MEMORY_EFFICIENCY)
    if (formula := _FORMULAS.get(func._overloadpacket._qualified_op_name)) is not None:
        tensors = (value for value in args if isinstance(value, Tensor))
        # A sparse or nested operand's shape says little about the work.
        if all(tensor.layout is torch.strided and not tensor.is_nested for tensor in tensors):
            flops, operand = formula.flops(args, kwargs, result)
            rate = 1000 * _peak(gpu, operand.dtype, formula.tf32_setting) * formula.efficiency(gpu)
            time = max(time, flops / rate)
    return LAUNCH + int(time)


def copy_time(gpu: Gpu, nbytes: int, is_pinned: bool) -> int:
    """Of a copy between the host and the GPU, in either direction."""
    time = nbytes / (gpu.host_bandwidth * _LINK_EFFICIENCY)
    return _COPY_LATENCY + int(time if is_pinned else time + nbytes / _STAGING_BANDWIDTH)


def peer_copy_time(gpu: Gpu, nbytes: int) -> int:
    """Of a copy between two GPUs of a node."""
    return _COPY_LATENCY + int(nbytes / (gpu.peer_bandwidth * _LINK_EFFICIENCY))


def cycles_time(gpu: Gpu, cycles: int) -> int:
    """Of a kernel that spins, as `torch.cuda._sleep` launches."""
    return LAUNCH + int(max(cycles, 0) / gpu.clock)
