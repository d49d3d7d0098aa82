"""The forks of a rank's forks, such as a daemon's.

Such a process may have left its rank's session and lost its parent, and its environment has no mark
of the rank. So its parent lists it in a file, beside the run's inbox.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

CLOCK_DRIFT = 2.0  # seconds; two processes may read a third's start time differently


def _file_of(mark: str) -> str:
    rank = json.loads(mark.rstrip(", ") + "}")
    return f"{rank['inbox']}.forks.{rank['rank']}" if rank["inbox"] else os.devnull


def record_fork(mark: str, pid: int) -> None:
    import psutil

    with contextlib.suppress(OSError, psutil.Error), open(_file_of(mark), "a") as file:
        file.write(f"{pid} {psutil.Process(pid).create_time()}\n")


def recorded_forks(mark: str) -> Iterator[psutil.Process]:
    """Yields those that still exist."""
    import psutil

    if not (mark and os.path.exists(path := _file_of(mark))):
        return
    with contextlib.suppress(OSError), open(path) as file:
        for pid, created in (line.split() for line in file if line.endswith("\n")):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(int(pid))
                if abs(process.create_time() - float(created)) < CLOCK_DRIFT:
                    yield process
