"""What a rank reports about the memory of its virtual GPUs."""

from __future__ import annotations

import enum
from typing import NamedTuple

from emulator.model.source import Frame

BLOCK = 512  # CUDA's caching allocator rounds up to this


def size_text(nbytes: int) -> str:
    """As torch's allocator writes a size."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes > 1 << shift:
            return f"{nbytes / (1 << shift):.2f} {unit}"
    return f"{nbytes} bytes"


class MemoryKind(enum.IntEnum):
    """All other memory counts as activations."""

    PARAMETERS = 0
    GRADIENTS = 1
    OPTIMIZER_STATE = 2


class MemoryHistory(NamedTuple):
    """One rank's highest use of one GPU in each interval. Each report replaces the one before."""

    gpu: int
    start: int
    interval: int
    highs: tuple[int, ...]


class GpuMemoryUse(NamedTuple):
    """One rank's use of one GPU so far. Each report replaces the one before."""

    node: int
    gpu: int  # its number on the node
    peak: int
    is_claimed: bool  # the rank has made it the current device, or has communicated on it
    frames: tuple[Frame, ...]  # where the rank first held more than one block there
    capacity: int = 0
    reserved: int = 0  # the most that torch's allocator has held, its cache included
    kinds: tuple[int, int, int] = (0, 0, 0)  # at the peak, by `MemoryKind`
