"""Measured times, from wherever they came."""

from __future__ import annotations

from typing import NamedTuple

from emulator.network.patterns import Load


class Measurement(NamedTuple):
    backend: str  # gloo, or nccl for UCC too
    nodes: int  # of the run
    world: int
    ranks: tuple[int, ...]  # that took part
    load: Load
    time: float  # in nanoseconds
    gpu: str | None = None
