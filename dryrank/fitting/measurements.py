"""The measured time of one operation, from nccl-tests or from a run on hardware."""

from __future__ import annotations

from typing import NamedTuple

from emulator.network.patterns import Load


class MeasuredTime(NamedTuple):
    backend: str  # the name of its cost model
    nodes: int  # of the run
    world: int
    ranks: tuple[int, ...]  # that took part
    load: Load
    time: float  # in nanoseconds
    gpu: str | None = None
