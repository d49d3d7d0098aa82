"""Ending a run that is about to use up the machine's memory, before the system kills something."""

from __future__ import annotations

import contextlib
import threading

from emulator.errors import MachineError
from emulator.host_memory import host_memory
from emulator.kernel.real_time import monotonic
from emulator.model.gpu_memory import size_text
from emulator.model.job import Job

_INTERVAL = 0.05  # real seconds, in which a core fills about 100 MiB
_FIRST_CHECK = 0.25
_LEAST_SHARE = 0.1  # of the machine's memory. With less, the fault is another program's


class MemoryGuard:
    def __init__(self, job: Job) -> None:
        self._job, self._due = job, monotonic() + _FIRST_CHECK
        self._thread = threading.get_ident()  # a rank's thread may run the engine too

    def check(self) -> None:
        if monotonic() < self._due or threading.get_ident() != self._thread:
            return
        if (memory := host_memory()).usable < 0:
            used = _used_by_the_run()
            if used > _LEAST_SHARE * memory.total:
                raise MachineError(
                    f"the run was stopped at {size_text(used)}, since it was about to use up this "
                    f"machine's {size_text(memory.total)} of memory; {self._advice()}"
                )
        self._due = monotonic() + _INTERVAL

    def _advice(self) -> str:
        if self._job.data:
            return "with `--no-data` (`data=False` in Python), large tensors take none"
        return f"try fewer ranks than {self._job.world:,}"


def _used_by_the_run() -> int:
    """The pages that forks share count once, where the system can tell."""
    import psutil  # late, since it is slow to import

    used, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()
            used += getattr(memory, "pss", memory.rss) + getattr(memory, "swap", 0)
    return used
