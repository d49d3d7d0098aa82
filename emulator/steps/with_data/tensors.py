"""Making a step's real tensors, and turning its results into plain data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import xxhash

from emulator.scenario.step_options import WithTensor
from emulator.steps.results import MOST_LISTED, Summary

_SHARE_OFFSET = 10  # each member's share is this much more than the one before


class RealTensors:
    """A `TensorFactory`."""

    def __init__(self, rank: int, device: torch.device, results: Mapping[str, Any]) -> None:
        self._rank, self._device, self._results = rank, device, results

    def earlier(self, name: str) -> torch.Tensor:
        """Returns an earlier step's result. A list of tensors is concatenated."""
        result = self._results.get(name)
        if isinstance(result, list) and result and isinstance(result[0], torch.Tensor):
            return torch.cat([torch.atleast_1d(part) for part in result])
        if not isinstance(result, torch.Tensor):
            raise LookupError(f"rank {self._rank} has no tensor {name!r} at this step")
        return result

    def tensor(self, options: WithTensor) -> torch.Tensor:
        if options.input is not None:
            return self.earlier(options.input).clone()
        shape, dtype, value = options.sizes, getattr(torch, options.dtype), options.value
        if value == "random":
            made = torch.rand(shape) * (1 if dtype.is_floating_point or dtype.is_complex else 100)
        elif value == "arange":
            made = torch.arange(math.prod(shape)).view(shape)
        elif isinstance(value, tuple):
            exact = torch.int64 if all(isinstance(item, int) for item in value) else torch.float64
            made = torch.tensor(value, dtype=exact).view(shape)
        else:
            number = self._rank + 1 if value is None else self._rank if value == "rank" else value
            exact = torch.int64 if isinstance(number, int) else torch.float64
            made = torch.tensor(number, dtype=exact).to(dtype).expand(shape).contiguous()
        return made.to(self._device, dtype)

    def shares(self, options: WithTensor, count: int) -> list[torch.Tensor]:
        """An `input` is cut into the shares."""
        own = torch.atleast_1d(self.tensor(options))
        if options.input is not None:
            return list(own.tensor_split(count))
        return [(own + _SHARE_OFFSET * index).to(own.dtype) for index in range(count)]

    def at_least_1d(self, tensor: torch.Tensor) -> Any:
        return torch.atleast_1d(tensor)

    def zeros(self, like: torch.Tensor, count: int) -> list[torch.Tensor]:
        return [torch.zeros_like(like) for _ in range(count)]

    def zero_rows(self, like: torch.Tensor, times: int) -> torch.Tensor:
        return like.new_zeros(times * like.shape[0], *like.shape[1:])

    def join(
        self, shares: Sequence[torch.Tensor], times: Sequence[int] | None = None
    ) -> torch.Tensor:
        if times is not None:
            ones = [1] * (shares[0].dim() - 1)
            shares = [share.repeat(n, *ones) for share, n in zip(shares, times, strict=True)]
        return torch.cat(list(shares))


def as_plain_data(result: object) -> object:
    if isinstance(result, list):
        return [as_plain_data(item) for item in result]
    if isinstance(result, bytes):
        return result.decode(errors="replace")
    if not isinstance(result, torch.Tensor):
        return result
    if result.numel() <= MOST_LISTED:
        return result.tolist()
    real = torch.view_as_real(result) if result.is_complex() else result
    data = real.cpu().contiguous().view(torch.uint8).numpy().data
    bounds = float(real.min()), float(real.max())
    return Summary(tuple(result.shape), *bounds, xxhash.xxh3_64_intdigest(data))
