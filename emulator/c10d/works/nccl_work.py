"""What a `Work` of NCCL's has beyond one of any other backend on streams."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from emulator.c10d.works.stream_work import StreamWork
from emulator.client.stream_ops import StreamHandle, time_on_the_gpu
from emulator.cuda.devices import Gpus
from emulator.cuda.kernels.deferring import as_a_kernel
from emulator.cuda.placement import tag_untagged
from emulator.model.units import MILLISECOND


def stacked_output(gpus: Gpus, handle: StreamHandle, gpu: int | None) -> torch.Tensor:
    """Returns the one tensor into which NCCL gathers a list, and which the Work then holds."""
    assert handle.bound is not None
    shares = list(handle.bound.result)
    with as_a_kernel():
        stacked: torch.Tensor = shares[0].new_empty(len(shares), *shares[0].shape)
    tag_untagged(gpus, (stacked,), gpu)
    handle.ops[0].on_end.append(functools.partial(_fill, stacked, shares))
    return stacked


def _fill(stacked: torch.Tensor, shares: Sequence[torch.Tensor]) -> None:
    with as_a_kernel():
        for row, share in zip(stacked, shares, strict=True):
            row.copy_(share)


class NcclWork(StreamWork):
    def _get_duration(self) -> float:
        if not self.handle.ops[0].is_timed:
            raise RuntimeError("getDuration only works if timing was enabled")
        if (duration := time_on_the_gpu(self.handle.ops)) is None:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return duration / MILLISECOND

    def _get_sequence_number(self) -> int:
        return self.handle.ops[0].number


class LegacyNcclWork(NcclWork):
    def is_success(self) -> bool:
        raise NotImplementedError("WorkNCCL::isSuccess() is deprecated")
