"""What one rank has made so far: its groups, its results and its work in flight."""

from __future__ import annotations

import math
from collections import Counter
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash

from emulator.model.rank_set import RankSet
from emulator.model.units import to_seconds
from emulator.scenario.step_options import WithTensor
from emulator.steps.results import MOST_LISTED, Summary
from emulator.steps.roster import Roster

# What sets the shares for different members apart.
_SHARE_STEP = 10


class InFlight(NamedTuple):
    names: tuple[str, ...]
    work: dist.Work


def as_timedelta(length: int | None) -> Any:
    return None if length is None else timedelta(seconds=to_seconds(length))


class State(Roster):
    def __init__(self, rank: int, store: dist.Store, timeout: int | None) -> None:
        super().__init__(rank, RankSet(range(dist.get_world_size())))
        self.store = store
        self.timeout = timeout
        self.backend = dist.get_backend()
        self.results: dict[str, Any] = {}
        self.in_flight: list[InFlight] = []
        self.rounds: Counter[int] = Counter()  # by the id of a step's options
        self.on_gpu = self.backend != "gloo" and torch.cuda.is_available()
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if self.on_gpu else "cpu")

    def earlier(self, name: str) -> torch.Tensor:
        result = self.results.get(name)
        if isinstance(result, list) and result and isinstance(result[0], torch.Tensor):
            return torch.cat([torch.atleast_1d(part) for part in result])
        if not isinstance(result, torch.Tensor):
            raise LookupError(f"rank {self.rank} has no tensor {name!r} at this step")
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
            number = self.rank + 1 if value is None else self.rank if value == "rank" else value
            exact = torch.int64 if isinstance(number, int) else torch.float64
            made = torch.tensor(number, dtype=exact).to(dtype).expand(shape).contiguous()
        return made.to(self.device, dtype)

    def shares(self, options: WithTensor, count: int | None = None) -> list[torch.Tensor]:
        """One for each member. An `input` is cut into them."""
        own = torch.atleast_1d(self.tensor(options))
        count = len(self.group(options).members) if count is None else count
        if options.input is not None:
            return list(own.tensor_split(count))
        return [(own + _SHARE_STEP * index).to(own.dtype) for index in range(count)]

    def synchronize(self) -> None:
        """A GPU only queues the operation, and a step is over when the operation is."""
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()

    def report(self) -> dict[str, object]:
        unfinished = {name for names, _ in self.in_flight for name in names}
        return {name: _plain(it) for name, it in self.results.items() if name not in unfinished}


def _plain(result: object) -> object:
    if isinstance(result, list):
        return [_plain(item) for item in result]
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
