"""How a job's size and timeout carry over into its scenario, whether from dumps or from a log."""

from __future__ import annotations

from collections.abc import Iterator

from emulator.model.job import MOST_GPUS
from emulator.model.units import HOUR, SECOND

MOST_RANKS_WITH_DATA = 64
USUAL_TIMEOUT = 600 * SECOND
LONGEST_TIMEOUT = 24 * HOUR
REAL_TIMEOUT = 3 * SECOND  # what a run on hardware is scaled to
_USUAL_NODE = 8


def cluster_lines(world: int) -> Iterator[str]:
    """Yields the `cluster` key, if the job has more GPUs than one node can hold."""
    if world > MOST_GPUS:
        size = next(size for size in range(_USUAL_NODE, 0, -1) if not world % size)
        yield f"cluster: {{nodes: {world // size}, gpus_per_node: {size}}}"
