"""The processes that a rank has started, which may still be running when it has ended."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from emulator.comm.protocol import ChildStarted
from emulator.model.job import Job
from emulator.model.trace.trace import Trace
from emulator.runtime.children import sweeper
from emulator.runtime.children.forks import CLOCK_DRIFT, recorded_forks
from emulator.startup.sitecustomize import ORIGIN

if TYPE_CHECKING:
    import psutil

NOTICE = "The program left a child running, which dryrank ended with the run"
_TRACKER = "multiprocessing.resource_tracker"

# In real seconds. multiprocessing's own helper processes exit just after their rank.
_TIME_TO_LEAVE, _TIME_TO_DIE = 0.1, 5.0


class Descendants:
    """The processes below one rank. psutil is imported late, since most ranks start none."""

    def __init__(self, own_sweeper: sweeper.Sweeper | None = None) -> None:
        self._sweeper = own_sweeper or sweeper.current()
        self._group: int | None = None  # the rank's process group, if it leads one
        self.are_possible = self.are_released = False
        self.on_add: Callable[[], object] = bool
        self._mark = ""
        self._children: list[psutil.Process] = []  # some may have left that group

    def _tell_sweeper(self, *entry: object) -> None:
        if self._sweeper is not None:
            self._sweeper.tell(*entry)

    def add_group(self, leader: int) -> None:
        self._group = leader
        self._tell_sweeper("group", leader)

    def add(self, started: ChildStarted) -> None:
        if started.mark != self._mark:
            self._tell_sweeper("mark", started.mark)
        import psutil

        self.are_possible, self._mark = True, started.mark
        self._children = list(filter(is_running, self._children))
        with contextlib.suppress(psutil.Error):
            if started.pid:
                self._children.append(child := psutil.Process(started.pid))
                self._tell_sweeper("process", child.pid, child.create_time())
        self.on_add()

    def running_children(self) -> list[int]:
        known = *self._children, *recorded_forks(self._mark)
        return [child.pid for child in known if is_running(child)]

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
            _kill_all(self._running)
            self.are_possible = False
        if self._group is not None and not self.are_possible:
            self._tell_sweeper("ended", self._group)  # another process may get its number
            self._group = None

    def _running(self) -> set[psutil.Process]:
        return _find_running(self._children, [self._group] if self._group else [], [self._mark])


def end_abandoned(entries: list[list[Any]]) -> None:
    """Ends all that a run had told its sweeper of."""
    import psutil

    leaders: set[int] = set()
    marks: set[str] = set()
    known: list[psutil.Process] = []
    for entry in entries:
        match entry:
            case ["group", leader]:
                leaders.add(leader)
            case ["ended", leader]:
                leaders.discard(leader)
            case ["mark", mark]:
                marks.add(mark)
            case ["process", pid, created]:
                with contextlib.suppress(psutil.Error):
                    if abs((process := psutil.Process(pid)).create_time() - created) < CLOCK_DRIFT:
                        known.append(process)
    for leader in leaders:
        with contextlib.suppress(psutil.Error):
            known.append(psutil.Process(leader))
    _kill_all(lambda: _find_running(known, leaders, marks))


def _find_running(
    known: Iterable[psutil.Process], leaders: Iterable[int], marks: Iterable[str]
) -> set[psutil.Process]:
    import psutil

    found = set(known).union(*map(others_in_process_group, leaders), *map(marked_processes, marks))
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return set(filter(is_running, found))


def _kill_all(find: Callable[[], set[psutil.Process]]) -> None:
    import psutil

    until = monotonic() + _TIME_TO_DIE
    while (running := find()) and monotonic() < until:
        for process in running:
            with contextlib.suppress(psutil.Error):
                process.kill()
        sleep(0.002)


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
    """Yields the processes that have a rank's mark, and its forks' forks, even if reparented.

    multiprocessing's resource tracker is left to remove the semaphores of those that are killed.
    """
    import psutil

    forks = set(recorded_forks(mark))
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            is_marked = process in forks or (
                mark and process.environ().get(ORIGIN, "").startswith(mark)
            )
            is_marked = is_marked and _TRACKER not in " ".join(process.cmdline())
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
