"""The kernels that the compiler would generate for FlexAttention. They skip masked blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emulator.cuda.operators import mods
from emulator.cuda.operators.arguments import StandIns
from emulator.cuda.operators.tiles import (
    ROWS,
    Attention,
    ScoreMod,
    Tile,
    as_bias,
    laid_out_like,
    spans,
    split,
    unexpanded,
)

_LN2 = math.log(2)  # the kernels' statistics are logarithms to base 2
_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor[] blocks, int[] block_size, float scale, "
    "int score_mod, Tensor[] score_buffers, int mask_mod, Tensor[] mask_buffers"
)
_library: Any = torch.library.Library("dryrank", "FRAGMENT")
_library.define(f"flex_attention({_INPUTS}, bool wants_max) -> (Tensor, Tensor, Tensor)")
_library.define(
    f"flex_attention_backward({_INPUTS}, Tensor output, Tensor logsumexp, Tensor grad_output, "
    "Tensor? grad_logsumexp, int[] differentiated_buffers) -> Tensor[]"
)


class FlexInputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    blocks: Sequence[Tensor]  # the counts and indices of partial blocks, then of any full ones
    block_size: Sequence[int]
    scale: float
    score_mod: int
    score_buffers: Sequence[Tensor]
    mask_mod: int
    mask_buffers: Sequence[Tensor]

    def attention(self, score_mod: ScoreMod) -> Attention:
        chosen = None if mods.MODS[self.score_mod].is_identity else score_mod
        return Attention(self.query, self.key, self.value, self.scale, chosen)

    def tiles(self) -> Iterator[Tile]:
        (batches, heads, queries, _), height = self.query.shape, self.block_size[0]
        counts = self.blocks[0].shape
        for batch, head, row in itertools.product(*map(range, counts)):
            if batch >= batches or head >= heads or row * height >= queries:
                continue
            partial, *full = (
                self._columns(indices[batch, head, row, : int(count[batch, head, row])])
                for count, indices in zip(self.blocks[::2], self.blocks[1::2], strict=True)
            )
            if not len(columns := torch.cat([partial, *full])):
                continue
            some = slice(0, batches) if counts[0] == 1 else slice(batch, batch + 1)
            part = slice(0, heads) if counts[1] == 1 else slice(head, head + 1)
            for rows in spans(row * height, min(queries, (row + 1) * height), ROWS):
                for tile in split(Tile(some, part, rows, columns), len(columns)):
                    yield self._masked(tile, partial, len(columns)) if len(partial) else tile

    def _columns(self, blocks: Tensor) -> Tensor:
        keys, width = self.key.shape[2], self.block_size[1]
        columns = (blocks.long()[:, None] * width + torch.arange(min(width, keys))).flatten()
        return columns[columns < keys]

    def _masked(self, tile: Tile, partial: Tensor, width: int) -> Tile:
        """The mask mod applies only to the partial blocks, whose columns come first."""
        indices = _indices(tile._replace(columns=partial))
        with mods.with_vmap_and_autograd():
            is_visible = mods.MODS[self.mask_mod].on_tile(self.mask_buffers, *indices)
        bias = as_bias(unexpanded(is_visible).bool()).expand(-1, -1, *is_visible.shape[2:])
        return tile._replace(bias=torch.constant_pad_nd(bias, (0, width - len(partial))))

    def modified(self, scores: Tensor, tile: Tile, buffers: Sequence[Tensor]) -> Tensor:
        with mods.with_vmap_and_autograd():
            # A mod may change its score in place.
            new = mods.MODS[self.score_mod].on_tile(buffers, scores.clone(), *_indices(tile))
            return new.to(scores.dtype)


def _indices(tile: Tile) -> list[Any]:
    return [*(torch.arange(it.start, it.stop) for it in tile.queries), tile.columns]


def _split_inputs(args: Sequence[Any]) -> tuple[FlexInputs, Sequence[Any]]:
    count = len(FlexInputs._fields)
    return FlexInputs(*args[:count]), args[count:]


def _forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, (wants_max,) = _split_inputs(args)
    buffers = [buffer.detach() for buffer in inputs.score_buffers]
    attention = inputs.attention(lambda it, tile: (inputs.modified(it, tile, buffers), None))
    output, logsumexp, max_scores = attention.forward(inputs.tiles(), wants_max)
    output = laid_out_like(inputs.query, output.shape[3]).copy_(output)
    return output, logsumexp / _LN2, max_scores / _LN2


def _backward(*args: Any) -> list[Tensor]:
    inputs, (output, logsumexp, grad_output, pull, differentiated) = _split_inputs(args)
    buffers = [buffer.detach() for buffer in inputs.score_buffers]
    leaves = [buffers[at].requires_grad_() for at in differentiated]
    totals = [torch.zeros_like(leaf, dtype=logsumexp.dtype) for leaf in leaves]

    def score_mod(scores: Tensor, tile: Tile) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        modified = inputs.modified(scores.requires_grad_(), tile, buffers)

        def pull_back(gradient: Tensor) -> Tensor:
            with mods.with_vmap_and_autograd():
                grad_scores, *parts = mods.gradients(modified, gradient, (scores, *leaves))
            for total, part in zip(totals, parts, strict=True):
                total += 0 if part is None else part
            return torch.zeros_like(gradient) if grad_scores is None else grad_scores

        return modified.detach(), pull_back

    found = inputs.attention(score_mod).backward(
        inputs.tiles(), output, logsumexp * _LN2, grad_output, None if pull is None else pull / _LN2
    )
    sources = inputs.query, inputs.key, inputs.value, *leaves
    return [
        torch.empty_like(source).copy_(gradient)
        for source, gradient in zip(sources, (*found, *totals), strict=True)
    ]


def _forward_shapes(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    query, _, value = args[:3]
    rows = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    return laid_out_like(query, value.shape[3]), rows, torch.empty_like(rows)


def _backward_shapes(*args: Any) -> list[Tensor]:
    inputs, (*_, differentiated) = _split_inputs(args)
    buffers = (inputs.score_buffers[at] for at in differentiated)
    return [torch.empty_like(it) for it in (inputs.query, inputs.key, inputs.value, *buffers)]


_library.impl("flex_attention", _forward_shapes, "Meta")
_library.impl("flex_attention_backward", _backward_shapes, "Meta")

STAND_INS: StandIns = {"flex_attention": _forward, "flex_attention_backward": _backward}
