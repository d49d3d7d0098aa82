"""One call of an operator on a GPU: whether the host waits for it, and how long it takes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emulator.cuda import roofline
from emulator.cuda.devices import HOST, Gpus
from emulator.cuda.generators import Generator
from emulator.cuda.kernels.schemas import Operator
from emulator.cuda.placement import is_pinned
from emulator.model.source import CallSite


class GpuCall(NamedTuple):
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    read: list[Tensor]
    written: list[Tensor]
    source: int  # the GPU of what it reads, or HOST
    target: int  # that of its results
    generator: Generator | None  # if the program has given one
    site: CallSite

    @property
    def gpu(self) -> int:
        return self.source if self.target == HOST else self.target

    @property
    def is_a_transfer(self) -> bool:
        return self.source != self.target and bool(self.read)

    @property
    def is_non_blocking(self) -> bool:
        return bool(self.operator.argument("non_blocking", self.args, self.kwargs))

    def blocks_host(self) -> bool:
        """CUDA makes a copy to the host wait if the memory is not pinned, whatever was asked."""
        if self.target == HOST:
            return not (self.is_non_blocking and all(map(is_pinned, self.written)))
        if self.source == HOST and self.operator.is_copy:
            return not self.is_non_blocking
        return self.operator.reads_back(self.args, self.kwargs)

    def duration(self, gpus: Gpus, result: object, written: Sequence[Tensor]) -> int:
        gpu = gpus.rank.job.gpu
        if not self.is_a_transfer:
            size = _bytes_of(self.read) + _bytes_of(written)
            return roofline.operator_time(
                gpu, self.operator.func, self.args, self.kwargs, result, size
            )
        if HOST not in (self.source, self.target):
            return roofline.peer_copy_time(gpu, _bytes_of(written))
        on_host = written if self.target == HOST else self.read
        return roofline.copy_time(gpu, _bytes_of(on_host), all(map(is_pinned, on_host)))


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum([it.numel() * it.itemsize for it in tensors if it.layout is torch.strided])
