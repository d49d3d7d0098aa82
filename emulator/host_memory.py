"""How much memory this machine, or the container that dryrank runs in, has left."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_RESERVE = 0.05
# By controller, for versions 2 and 1: the limit, the use, and the prefix of the statistics.
_CGROUP_FILES = {
    "": ("max", "current", ""),
    "memory": ("limit_in_bytes", "usage_in_bytes", "total_"),
}


class HostMemory(NamedTuple):
    total: int
    available: int

    @property
    def usable(self) -> int:
        """What a run may take before other programs suffer."""
        return self.available - int(_RESERVE * self.total)


def host_memory() -> HostMemory:
    import psutil  # late, since it is slow to import

    memory, swap = psutil.virtual_memory(), psutil.swap_memory()
    machine = HostMemory(memory.total, memory.available + swap.free)
    return min([machine, *_limits_of_cgroups()], key=lambda each: each.usable)


def _limits_of_cgroups() -> Iterator[HostMemory]:
    """Containers and Slurm set these. The pages that only cache files can be had."""
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, own = line.split(":", 2)
        for group in (Path(own), *Path(own).parents) if controller in _CGROUP_FILES else ():
            folder, (*names, prefix) = (
                Path(f"/sys/fs/cgroup/{controller}{group}"),
                _CGROUP_FILES[controller],
            )
            with contextlib.suppress(OSError, ValueError):  # no limit may read as "max"
                limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(counts[f"{prefix}{it}_file"]) for it in ("active", "inactive"))
                yield HostMemory(limit, limit - used + cached)
