"""Attention over a batch of sequences, of one length or packed end to end, within a band."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emulator.cuda.operators.arguments import check, working_dtype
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


class Band(NamedTuple):
    """How far before and after itself a query sees. None is no limit."""

    before: int | None = None
    after: int | None = None
    aligns_ends: bool = False  # the last query is at the last key, and not the first at the first


class _Part(NamedTuple):
    """Indices of the queries and keys that attend to each other."""

    queries: Any = ...
    keys: Any = ...
    batch: int | None = None  # None for all of them


@dataclass
class Sequences:
    """Tensors are (batch, heads, sequence, features). Packed sequences make a batch of one."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    band: Band
    dropout: float
    seed: int
    bias: Tensor | None = None
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    key_lengths: Tensor | None = None
    pages: Tensor | None = None  # each sequence's pages, which are the batches of key and value
    slopes: Tensor | None = None  # ALiBi's, for each head

    def __post_init__(self) -> None:
        check(
            self.query.dtype == self.key.dtype == self.value.dtype,
            "query, key and value must have the same dtype",
        )
        if self.bias is not None:
            self.bias = self.bias.expand(*self.query.shape[:3], self.key.shape[2])

    def _parts(self) -> Iterator[_Part]:
        lengths = None if self.key_lengths is None else self.key_lengths.tolist()
        if self.query_starts is None:
            if lengths is None:
                yield _Part()
            for at, length in enumerate(lengths or ()):
                batch = slice(at, at + 1)
                yield _Part(batch, (batch, ..., slice(length), slice(None)), at)
            return
        check(self.query_starts.dtype is torch.int32, "cu_seqlens_q must have dtype int32")
        check(
            self.key_starts is not None or (self.pages is not None and lengths is not None),
            "cumulative_sequence_length_q and cumulative_sequence_length_k must be both set or "
            "both not set",
        )
        starts = None if self.key_starts is None else self.key_starts.tolist()
        for at, (first, end) in enumerate(itertools.pairwise(self.query_starts.tolist())):
            start = 0 if starts is None or self.pages is not None else starts[at]
            length = lengths[at] if lengths else starts[at + 1] - starts[at] if starts else 0
            rows, columns = slice(first, end), slice(start, start + length)
            yield _Part((slice(None), slice(None), rows), (slice(None), slice(None), columns), at)

    def _keys(self, tensor: Tensor, part: _Part) -> Tensor:
        if self.pages is not None:
            used = -(-part.keys[2].stop // tensor.shape[2])
            tensor = tensor[self.pages[part.batch, :used]].transpose(0, 1).flatten(1, 2)[None]
        return tensor[part.keys]

    def _attention(
        self, part: _Part, score_mod: ScoreMod | None = None
    ) -> tuple[Attention, Iterator[Tile]]:
        query = self.query[part.queries]
        key, value = self._keys(self.key, part), self._keys(self.value, part)
        seed = self.seed + (part.batch or 0)
        attention = Attention(query, key, value, self.scale, score_mod, self.dropout, seed)
        return attention, self._tiles(part, query.shape, key.shape[2])

    def _tiles(self, part: _Part, shape: torch.Size, keys: int) -> Iterator[Tile]:
        batches, heads, queries = shape[:3]
        before, after, aligns_ends = self.band
        shift = keys - queries if aligns_ends else 0
        for rows in spans(0, queries if batches and heads else 0, ROWS):
            first = 0 if before is None else max(0, rows.start + shift - before)
            end = keys if after is None else min(keys, rows.stop + shift + after)
            if first >= end:
                continue
            whole = Tile(slice(0, batches), slice(0, heads), rows, slice(first, end))
            ahead = torch.arange(first, end) - torch.arange(rows.start, rows.stop)[:, None] - shift
            if before is not None or after is not None:
                least, most = -math.inf if before is None else -before, after
                whole = whole._replace(bias=as_bias(ahead.clamp(least, most) == ahead))
            for tile in split(whole, end - first):
                yield self._with_biases(tile, part, ahead)

    def _with_biases(self, tile: Tile, part: _Part, ahead: Tensor) -> Tile:
        biases = [] if tile.bias is None else [tile.bias]
        if self.bias is not None:
            biases.append(unexpanded(self.bias[part.queries][(*tile.queries, tile.columns)]))
        if (slopes := self.slopes) is not None:
            if slopes.dim() == 2:
                slopes = slopes[tile.batches if part.batch is None else part.batch]
            biases.append(-slopes[..., tile.heads, None, None] * ahead.abs())
        if not biases:
            return tile
        bias = sum(biases[1:], biases[0])
        return tile._replace(bias=bias[(None,) * (4 - bias.dim())])

    def forward(self) -> tuple[Tensor, Tensor]:
        """Returns the output, and the logsumexp of each query's scores."""
        output = laid_out_like(self.query, self.value.shape[3]).zero_()
        logsumexp = torch.zeros(self.query.shape[:3], dtype=torch.float32)
        for part in self._parts():
            attention, tiles = self._attention(part)
            output[part.queries], logsumexp[part.queries], _ = attention.forward(tiles)
        return output, logsumexp

    def backward(
        self,
        grad_output: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        grad_logsumexp: Tensor | None = None,
        grad_bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Fills `grad_bias`, if there is one."""
        grad_query, grad_key, grad_value = map(torch.zeros_like, (self.query, self.key, self.value))
        logsumexp = logsumexp.to(working_dtype(self.query))
        for part in self._parts():
            at = part.queries
            attention, tiles = self._attention(
                part, None if grad_bias is None else _copying_gradient(grad_bias[at])
            )
            pull = None if grad_logsumexp is None else grad_logsumexp[at]
            grad_query[at], grad_key[part.keys], grad_value[part.keys] = attention.backward(
                tiles, output[at], logsumexp[at], grad_output[at], pull
            )
        return grad_query, grad_key, grad_value


def _copying_gradient(grad_bias: Tensor) -> ScoreMod:
    def unchanged(scores: Tensor, tile: Tile) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def pull_back(gradient: Tensor) -> Tensor:
            grad_bias[(*tile.queries, tile.columns)] = gradient
            return gradient

        return scores, pull_back

    return unchanged
