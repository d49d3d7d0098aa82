"""The processes that a rank has started, which may still be running when it has ended."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from time import monotonic, sleep
from typing import TYPE_CHECKING

from emulator.comm.protocol import ChildStarted
from emulator.model.job import Job
from emulator.model.trace.trace import Trace
from emulator.startup.sitecustomize import ORIGIN

if TYPE_CHECKING:
    import psutil

NOTICE = "The program left a child running, which dryrank ended with the run"

# In real seconds. multiprocessing's own helper processes exit just after their rank.
_TIME_TO_LEAVE, _TIME_TO_DIE = 0.1, 5.0


class Descendants:
    """The processes below one rank. psutil is imported late, since most ranks start none."""

    def __init__(self) -> None:
        self.group: int | None = None  # the rank's process group, if it leads one
        self.are_possible = self.are_released = False
        self._mark = ""
        self._children: list[psutil.Process] = []  # some may have left that group

    def add(self, started: ChildStarted) -> None:
        import psutil

        self.are_possible, self._mark = True, started.mark
        self._children = list(filter(is_running, self._children))
        with contextlib.suppress(psutil.Error):
            self._children += [psutil.Process(started.pid)] if started.pid else []

    def names(self) -> list[str]:
        """Returns the names of the running processes whose parents are not among them."""
        import psutil

        until, names = monotonic() + _TIME_TO_LEAVE, []
        while (running := self._running()) and monotonic() < until:
            sleep(0.01)
        for process in running:
            with contextlib.suppress(psutil.Error):
                if process.parent() not in running:
                    names.append(process.name())
        return sorted(set(names))

    def end(self) -> None:
        if self.are_possible and not self.are_released:
            import psutil

            until = monotonic() + _TIME_TO_DIE
            while (running := self._running()) and monotonic() < until:
                for process in running:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                sleep(0.002)
            self.are_possible = False

    def _running(self) -> set[psutil.Process]:
        import psutil

        in_group = others_in_process_group(self.group) if self.group else []
        found = {*self._children, *in_group, *marked_processes(self._mark)}
        for process in list(found):
            with contextlib.suppress(psutil.Error):
                found.update(process.children(recursive=True))
        return set(filter(is_running, found))


def release_or_report(
    job: Job, trace: Trace, has_succeeded: bool, of_finished_ranks: Iterable[Descendants]
) -> None:
    """Lets children outlive a successful run if the job allows it, or else adds a notice."""
    if has_succeeded and job.resources.leaves_children:
        for descendants in of_finished_ranks:
            descendants.are_released = True
    else:
        trace.notices += notices_of(of_finished_ranks)


def notices_of(of_finished_ranks: Iterable[Descendants]) -> list[str]:
    names = {name for rank in of_finished_ranks if rank.are_possible for name in rank.names()}
    listed = ", ".join(map(repr, sorted(names)))
    rule = "Only a single `dryrank run` that succeeds lets one live on."
    return [f"{NOTICE}: {listed}. {rule}"] if names else []


def marked_processes(mark: str, orphans_of: int | None = None) -> Iterator[psutil.Process]:
    """Yields the processes that have a rank's mark in their environment, even if reparented."""
    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            is_marked = mark and process.environ().get(ORIGIN, "").startswith(mark)
            if is_marked and all(parent.pid != orphans_of for parent in process.parents()):
                yield process


def others_in_process_group(leader: int) -> list[psutil.Process]:
    import psutil

    members = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if pid != leader and os.getpgid(pid) == leader:
                members.append(psutil.Process(pid))
    return members


def is_running(process: psutil.Process) -> bool:
    import psutil

    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
