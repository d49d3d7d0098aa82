"""Attention, computed one tile of the score matrix at a time.

A tile has all the keys that its queries can see, so each softmax is complete within it. Every
tensor here is laid out as (batch, heads, sequence, features).
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from emulator.cuda.generators import seeded
from emulator.cuda.operators.arguments import check, widened

ROWS = 128
_MOST_SCORES = 1 << 20
_fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_fused_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class Tile(NamedTuple):
    batches: slice
    heads: slice
    rows: slice
    columns: slice | Tensor
    bias: Tensor | None = None  # is added to the scores, and is -inf where a key is masked

    @property
    def queries(self) -> tuple[slice, slice, slice]:
        return self.batches, self.heads, self.rows

    @property
    def keys(self) -> tuple[slice, slice, slice | Tensor]:
        return self.batches, self.heads, self.columns


# Returns a tile's new scores, and a function from their gradient to that of the old ones.
ScoreMod = Callable[[Tensor, Tile], tuple[Tensor, Callable[[Tensor], Tensor] | None]]


def spans(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(at, min(at + step, stop)) for at in range(start, stop, step))


def split(tile: Tile, width: int) -> Iterator[Tile]:
    """Divides the batches and heads of a tile with this many columns, until its scores are few."""
    batches, heads, rows = tile.queries
    matrices = max(1, _MOST_SCORES // ((rows.stop - rows.start) * width))
    at_once = max(1, matrices // (heads.stop - heads.start))
    for some, part in itertools.product(
        spans(batches.start, batches.stop, at_once), spans(heads.start, heads.stop, matrices)
    ):
        yield tile._replace(batches=some, heads=part)


def as_bias(is_visible: Tensor) -> Tensor:
    return torch.zeros(is_visible.shape, dtype=torch.float32).masked_fill_(~is_visible, -math.inf)


def unexpanded(tensor: Tensor) -> Tensor:
    """Keeps one element along each dimension that only repeats it."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def laid_out_like(query: Tensor, features: int) -> Tensor:
    """Returns an empty output, whose dimensions are in the order of the query's."""
    order = sorted(range(3), key=query.stride, reverse=True)
    return torch.empty_permuted((*query.shape[:3], features), (*order, 3), dtype=query.dtype)


class Results(NamedTuple):
    """In the working precision. A query that sees no key has zeros and -inf."""

    output: Tensor
    logsumexp: Tensor
    max_scores: Tensor  # only if they were asked for


class Attention:
    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        score_mod: ScoreMod | None = None,
        dropout: float = 0.0,
        seed: int = 0,
    ) -> None:
        check(
            query.shape[3] == key.shape[3] and key.shape[:3] == value.shape[:3],
            f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)} "
            "do not have matching shapes",
        )
        check(
            key.shape[0] in (1, query.shape[0]) and query.shape[1] % max(1, key.shape[1]) == 0,
            "the batch size of key/value must be that of query, and "
            "the number of heads in key/value must divide the number of heads in query",
        )
        self._key_batches, self._key_heads = key.shape[:2]
        self._query = widened(query).contiguous()
        self._key, self._value = self._for_each_query_head(key), self._for_each_query_head(value)
        self._scale = query.shape[3] ** -0.5 if scale is None else scale
        self._score_mod, self._dropout, self._seed = score_mod, dropout, seed
        self._can_fuse = not (score_mod or dropout) and query.shape[3] == value.shape[3]

    def _for_each_query_head(self, tensor: Tensor) -> Tensor:
        batches, heads = self._query.shape[:2]
        if heads != self._key_heads:
            tensor = tensor.repeat_interleave(heads // self._key_heads, 1)
        return widened(tensor).contiguous().expand(batches, -1, -1, -1)

    def _for_each_key_head(self, gradient: Tensor) -> Tensor:
        if gradient.shape[1] != self._key_heads:
            gradient = gradient.unflatten(1, (self._key_heads, -1)).sum(2)
        return gradient.sum_to_size(self._key_batches, *gradient.shape[1:])

    def _inputs(self, tile: Tile) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        bias = None if tile.bias is None else tile.bias.to(self._query.dtype)
        return self._query[tile.queries], self._key[tile.keys], self._value[tile.keys], bias

    def _seeded(self) -> contextlib.AbstractContextManager[None]:
        """Both passes visit the same tiles in the same order, and so drop the same weights."""
        return seeded(self._seed) if self._dropout else contextlib.nullcontext()

    def _kept(self, weights: Tensor) -> Tensor:
        share = 1 - self._dropout
        return torch.rand_like(weights).lt_(share).div_(share or 1)

    def _scores(
        self, query: Tensor, key: Tensor, tile: Tile
    ) -> tuple[Tensor, Callable[[Tensor], Tensor] | None]:
        scores, pull_back = (query * self._scale) @ key.mT, None
        if self._score_mod is not None:
            scores, pull_back = self._score_mod(scores, tile)
        if tile.bias is not None:  # a masked score may be a NaN
            scores = (scores + tile.bias).masked_fill_(tile.bias == -math.inf, -math.inf)
        return scores, pull_back

    def forward(self, tiles: Iterable[Tile], wants_max: bool = False) -> Results:
        output = self._query.new_zeros((*self._query.shape[:3], self._value.shape[3]))
        logsumexp = self._query.new_full(self._query.shape[:3], -math.inf)
        max_scores = logsumexp.clone()
        with self._seeded():
            for tile in tiles:
                (query, key, value, bias), at = self._inputs(tile), tile.queries
                if self._can_fuse and not wants_max:
                    output[at], logsumexp[at] = _fused(
                        query, key, value, attn_mask=bias, scale=self._scale
                    )
                    if bias is not None:
                        logsumexp[at].masked_fill_(bias.amax(-1) == -math.inf, -math.inf)
                    continue
                scores = self._scores(query, key, tile)[0]
                max_scores[at] = highest = scores.amax(-1)
                weights = (scores - _finite(highest)[..., None]).exp_()
                logsumexp[at] = (total := weights.sum(-1)).log() + _finite(highest)
                if self._dropout:
                    weights *= self._kept(weights)
                output[at] = weights @ value / total.masked_fill(total == 0, 1)[..., None]
        return Results(output, logsumexp, max_scores)

    def backward(
        self,
        tiles: Iterable[Tile],
        output: Tensor,
        logsumexp: Tensor,
        grad_output: Tensor,
        grad_logsumexp: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Ring attention passes an output and a logsumexp that cover more keys than these."""
        dtype = self._query.dtype
        output, grad_output = output.to(dtype).contiguous(), grad_output.to(dtype).contiguous()
        logsumexp = _finite(logsumexp.to(dtype))
        grad_query, grad_key, grad_value = (
            it.new_zeros(it.shape) for it in (self._query, self._key, self._value)
        )
        mean_pull = (grad_output * output).sum(-1)
        if grad_logsumexp is not None:
            mean_pull -= grad_logsumexp
        with self._seeded():
            for tile in tiles:
                at = tile.queries
                if self._can_fuse and grad_logsumexp is None:
                    *inputs, bias = self._inputs(tile)
                    given = grad_output[at], *inputs, output[at], logsumexp[at]
                    parts = _fused_backward(*given, 0.0, False, attn_mask=bias, scale=self._scale)
                else:
                    parts = self._gradients(tile, grad_output[at], logsumexp[at], mean_pull[at])
                grad_query[at] = parts[0]
                grad_key[tile.keys] += parts[1]
                grad_value[tile.keys] += parts[2]
        return grad_query, self._for_each_key_head(grad_key), self._for_each_key_head(grad_value)

    def _gradients(
        self, tile: Tile, grad_output: Tensor, logsumexp: Tensor, mean_pull: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, _ = self._inputs(tile)
        scores, pull_back = self._scores(query, key, tile)
        used = weights = (scores - logsumexp[..., None]).exp_()
        pull = grad_output @ value.mT
        if self._dropout:
            used = weights * (kept := self._kept(weights))
            pull *= kept
        grad_scores = pull.sub_(mean_pull[..., None]).mul_(weights)
        if pull_back is not None:
            grad_scores = pull_back(grad_scores)
            if tile.bias is not None:
                grad_scores = grad_scores.masked_fill(tile.bias == -math.inf, 0)
        return (
            grad_scores @ key * self._scale,
            grad_scores.mT @ query * self._scale,
            used.mT @ grad_output,
        )


def _finite(values: Tensor) -> Tensor:
    """For a query that sees no key, any finite shift leaves its weights at zero."""
    return values.masked_fill(values.isinf(), 0)
