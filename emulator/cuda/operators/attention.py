"""The flash, memory-efficient and cuDNN attention operators: their layouts and conventions.

Each stand-in gets its operator's arguments by name, since releases add parameters to them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from emulator.cuda.operators.arguments import HALVES, NoStandIn, StandIns, check
from emulator.cuda.operators.sequences import Band, Sequences

_LOGSUMEXP_ALIGNMENT = 32  # of the efficient kernel
_MASK_TYPES = (Band(), Band(after=0), Band(after=0, aligns_ends=True))  # of that kernel
_ALIASES = {
    "attn_bias": "bias",
    "grad_out_": "grad_out",
    "cu_seqlens_q": "cum_seq_q",
    "cu_seqlens_k": "cum_seq_k",
    "max_seqlen_q": "max_q",
    "max_seqlen_k": "max_k",
    "seqlen_k": "seqused_k",
    "philox_seed": "rng_state",
}


class _Call:
    """An operator's arguments as attributes. One that it lacks is None."""

    def __init__(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        parameters = getattr(torch.ops.aten, name).default._schema.arguments
        for parameter, value in itertools.zip_longest(parameters, args):
            given = kwargs.get(parameter.name, parameter.default_value) if value is None else value
            vars(self)[_ALIASES.get(parameter.name, parameter.name)] = given
        if self.return_debug_mask:
            raise NoStandIn("return_debug_mask")
        # The backward operators of dense sequences get empty tensors in place of None.
        self.is_packed = self.cum_seq_q is not None and self.cum_seq_q.numel() > 0
        self.has_heads_first = name.startswith("_scaled") or (
            name.startswith("_cudnn") and not self.is_packed
        )

    def __getattr__(self, name: str) -> Any:
        return None

    def inward(self, tensor: Tensor) -> Tensor:
        """Returns a view as (batch, heads, sequence, features)."""
        tensor = tensor[None] if self.is_packed and tensor.dim() == 3 else tensor
        check(tensor.dim() == 4, "query, key and value must be 4-dimensional")
        return tensor if self.has_heads_first else tensor.transpose(1, 2)

    def outward(self, tensor: Tensor) -> Tensor:
        tensor = tensor if self.has_heads_first else tensor.transpose(1, 2)
        return tensor[0] if self.query.dim() == 3 else tensor

    def sequences(self, band: Band) -> Sequences:
        """A forward operator draws the seed of its dropout, and returns it for the backward one."""
        seed = 0
        if self.dropout_p:
            state = torch.randint(1 << 62, ()) if self.grad_out is None else self.rng_state
            seed = int(state.flatten()[0].item())
        query, key, value = map(self.inward, (self.query, self.key, self.value))
        return Sequences(
            *(query, key, value, self.scale, band, self.dropout_p or 0.0, seed, self.bias),
            query_starts=self.cum_seq_q if self.is_packed else None,
            key_starts=self.cum_seq_k,
            key_lengths=self.seqused_k,
            pages=self.block_table,
            slopes=self.alibi_slopes,
        )

    def gradients(self, band: Band, logsumexp: Tensor, **more: Any) -> tuple[Tensor, ...]:
        gradients = self.sequences(band).backward(
            self.inward(self.grad_out), self.inward(self.out), logsumexp, **more
        )
        return tuple(map(self.outward, gradients))

    def lengths(self, sequences: Sequences) -> tuple[int, int]:
        if self.is_packed:
            return self.max_q, self.max_k
        return sequences.query.shape[2], sequences.key.shape[2]

    def row_statistics(self, tensor: Tensor) -> Tensor:
        """Returns a view as (batch, heads, sequence) of what flash or cuDNN has for each query."""
        return tensor.reshape(self.inward(self.query).shape[:3])

    def packed_rows(self) -> Iterator[tuple[int, slice, slice]]:
        """Yields each sequence's number, its rows among all, and its rows among its own."""
        for at, (start, end) in enumerate(itertools.pairwise(self.cum_seq_q.tolist())):
            yield at, slice(start, end), slice(end - start)


def _seed_and_offset(sequences: Sequences) -> tuple[Tensor, Tensor]:
    return torch.tensor(sequences.seed), torch.tensor(0)


def _flash_band(call: _Call) -> Band:
    check(call.query.dtype in HALVES, "FlashAttention only support fp16 and bf16 data type")
    sides = call.window_size_left, call.window_size_right
    before, after = (None if side is None or side < 0 else side for side in sides)
    return Band(before, 0 if call.is_causal else after, aligns_ends=True)


def _flash(call: _Call) -> tuple[Any, ...]:
    output, logsumexp = (sequences := call.sequences(_flash_band(call))).forward()
    state = torch.tensor([sequences.seed, 0], dtype=torch.uint64)
    rest = state, state.new_zeros(()), output.new_empty(0)
    if call.has_heads_first:
        return output, logsumexp, None, None, *call.lengths(sequences), *rest
    return call.outward(output), logsumexp[0] if call.is_packed else logsumexp, *rest


def _flash_backward(call: _Call) -> tuple[Tensor, ...]:
    pull = None if call.grad_logsumexp is None else call.row_statistics(call.grad_logsumexp)
    logsumexp = call.row_statistics(call.logsumexp)
    return call.gradients(_flash_band(call), logsumexp, grad_logsumexp=pull)


def _cudnn_band(call: _Call) -> Band:
    check(call.query.dtype in HALVES, "cuDNN attention only supports float16 and bfloat16")
    return Band(after=0 if call.is_causal else None, aligns_ends=call.seqused_k is not None)


def _cudnn(call: _Call) -> tuple[Any, ...]:
    output, logsumexp = (sequences := call.sequences(_cudnn_band(call))).forward()
    logsumexp = logsumexp[0] if call.is_packed else logsumexp[..., None]
    lengths, state = call.lengths(sequences), _seed_and_offset(sequences)
    return call.outward(output), logsumexp, None, None, *lengths, *state, None


def _cudnn_backward(call: _Call) -> tuple[Tensor, ...]:
    return call.gradients(_cudnn_band(call), call.row_statistics(call.logsumexp))


def _in_place(forward: Callable[[_Call], tuple[Any, ...]], call: _Call) -> Any:
    output, logsumexp, *_ = forward(call)
    call.out.copy_(output)
    return logsumexp


def _efficient_band(call: _Call) -> Band:
    check(call.query.dtype in (*HALVES, torch.float32), "cutlassF: no kernel found to launch!")
    check(
        call.bias is None or call.bias.dtype == call.query.dtype,
        "invalid dtype for bias - should match query's dtype",
    )
    if call.bias is not None and call.is_packed:
        raise NoStandIn("a bias for packed sequences")
    band: Band = _MASK_TYPES[call.custom_mask_type or bool(call.is_causal)]
    return band._replace(before=call.window_size - 1) if call.window_size else band


def _sequence_first(tensor: Tensor) -> Tensor:
    """The efficient kernel's results are contiguous as (batch, sequence, heads, features)."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _efficient(call: _Call) -> tuple[Any, ...]:
    output, logsumexp = (sequences := call.sequences(_efficient_band(call))).forward()
    lengths = call.lengths(sequences)
    width = lengths[0] + -lengths[0] % _LOGSUMEXP_ALIGNMENT
    batches = len(call.cum_seq_q) - 1 if call.is_packed else len(output)
    padded = logsumexp.new_zeros((batches, output.shape[1], width))
    if call.is_packed:
        for at, rows, own in call.packed_rows():
            padded[at, :, own] = logsumexp[0, :, rows]
    else:
        padded[..., : lengths[0]] = logsumexp
    padded = padded if call.compute_log_sumexp else padded[..., :0].clone()
    results = call.outward(_sequence_first(output)), padded, *_seed_and_offset(sequences)
    return results if call.has_heads_first else (*results, *lengths)


def _efficient_backward(call: _Call) -> tuple[Tensor | None, ...]:
    shape = call.inward(call.query).shape[:3]
    logsumexp = call.logsumexp[..., : shape[2]]
    if call.is_packed:
        logsumexp = logsumexp.new_zeros(shape)
        for at, rows, own in call.packed_rows():
            logsumexp[0, :, rows] = call.logsumexp[at, :, own]
    is_wanted = call.grad_input_mask[3] if call.has_heads_first else call.bias_requires_grad
    grad_bias = None
    if is_wanted and call.bias is not None:
        grad_bias = call.bias.new_zeros((*shape, call.inward(call.key).shape[2]))
    gradients = call.gradients(_efficient_band(call), logsumexp, grad_bias=grad_bias)
    if call.has_heads_first:
        gradients = tuple(map(_sequence_first, gradients))
    return *gradients, None if grad_bias is None else grad_bias.sum_to_size(call.bias.shape)


def _by_name(name: str, kernel: Callable[[_Call], Any], /, *args: Any, **kwargs: Any) -> Any:
    return kernel(_Call(name, args, kwargs))


_KERNELS: dict[str, Callable[[_Call], Any]] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_flash_attention_forward": _flash,
    "_flash_attention_forward_no_dropout_inplace": functools.partial(_in_place, _flash),
    "_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_cudnn_attention_forward": _cudnn,
    "_cudnn_attention_forward_no_dropout_inplace": functools.partial(_in_place, _cudnn),
    "_cudnn_attention_backward": _cudnn_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_efficient_attention_forward": _efficient,
    "_efficient_attention_backward": _efficient_backward,
}
STAND_INS: StandIns = {name: functools.partial(_by_name, name, it) for name, it in _KERNELS.items()}
