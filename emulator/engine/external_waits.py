"""Real time for ranks that may be sleeping until something happens outside the job."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from time import sleep

from emulator.comm.protocol import External, ExternalKind, Sleep
from emulator.comm.world import RankTask, World
from emulator.engine.progress import SilenceMonitor
from emulator.kernel.real_time import monotonic
from emulator.model.units import to_seconds

_CHECK_INTERVAL = 0.02  # real seconds
_BUSY_CHILD = 0.01  # of a core
_SLEEPS_OF_A_LOOP = 3
_MOST_ASSUMPTIONS = 3

_CONDITIONS = {
    ExternalKind.CHILD: "its child process {} was running",
    ExternalKind.PATH: "{!r} was missing",
    ExternalKind.FOLDER: "it was watching the folder {!r}",
    ExternalKind.PORT: "nothing listened on {}",
}


class RealTimePacer:
    """While such a rank sleeps, virtual time runs no faster than real time, up to a limit."""

    def __init__(self, world: World, limit: float, silence: SilenceMonitor) -> None:
        self._world, self._limit, self._silence = world, limit, silence
        self.sleepers: dict[RankTask, Sleep] = {}
        self._given: defaultdict[External, float] = defaultdict(float)  # real seconds
        self._child_cpu_time: defaultdict[External, float] = defaultdict(float)
        self._given_up_on: dict[External, int] = {}  # with the first rank that slept on each

    def pace(self, next_time: int) -> None:
        """Lets real time pass, before virtual time moves on to `next_time`."""
        left = to_seconds(next_time - self._world.now)
        while left > 0 and (owed := list(self._owed())):
            began = monotonic()
            sleep(min(left, _CHECK_INTERVAL))
            left -= (took := monotonic() - began)
            for rank in {rank.main for rank, _ in owed}:
                rank.real_seconds += took
            for external in {external for _, external in owed}:
                self._given[external] += took
            self._silence.check()

    def spent(self, request: Sleep) -> list[External]:
        """Returns the externals that get no more real time. The rank stops reporting them."""
        return [
            external
            for external in request.externals
            if external in self._given_up_on and self._is_spent(external)
        ]

    def _is_spent(self, external: External) -> bool:
        return self._given[external] >= self._limit

    def _owed(self) -> Iterator[tuple[RankTask, External]]:
        """Yields the externals that should get more real time, each with a rank that waits."""
        for rank, request in self.sleepers.items():
            for external in request.externals:
                if _is_a_task(external, rank) or _has_happened(external):
                    self._given.pop(external, None)
                elif self._is_owed(rank, request, external):
                    yield rank, external
                else:
                    self._given_up_on.setdefault(external, rank.index)

    def _is_owed(self, rank: RankTask, request: Sleep, external: External) -> bool:
        if external.kind is not ExternalKind.CHILD:
            return not (self._is_spent(external) or self._is_another_yet_to_run(rank, request))
        if self._is_spent(external) and request.repeats and self._has_worked(external):
            self._given[external] = 0
        return not self._is_spent(external)

    def _is_another_yet_to_run(self, sleeper: RankTask, request: Sleep) -> bool:
        """A rank in one long sleep may well be the one to write the file, or to open the port."""
        assert sleeper.wait is not None
        length = request.until - sleeper.wait.since
        return any(
            rank.wait and other.until - rank.wait.since > length
            for rank in self._world.ranks
            if (other := rank.sleep) and other.repeats < _SLEEPS_OF_A_LOOP and not other.externals
        )

    def _has_worked(self, child: External) -> bool:
        """A child that is at work, while its rank polls, may work up to the wall-clock limit."""
        import psutil  # late, since most runs never wait for one

        before = self._child_cpu_time[child]
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(child.pid)
            processes = (process, *process.children(recursive=True))
            self._child_cpu_time[child] = sum(sum(each.cpu_times()[:4]) for each in processes)
        return self._child_cpu_time[child] - before > _BUSY_CHILD * self._limit

    def assumptions(self) -> list[str]:
        """Returns the assumptions on which an outcome other than `ok` may rest."""
        return [
            f"Rank {rank} slept while {_CONDITIONS[external.kind].format(external.name)}. After "
            f"{min(self._given[external], self._limit):.3g} s of real time, dryrank assumed that "
            "nothing outside the job was going to change that. To wait longer, use "
            "--outside-wait SECONDS."
            for external, rank in self._given_up_on.items()
            if self._is_spent(external) or not _has_happened(external)
        ][-_MOST_ASSUMPTIONS:]


def _is_a_task(external: External, sleeper: RankTask) -> bool:
    """A helper that takes turns needs no real time."""
    return any(
        helper.pids[0] == external.pid and not any(task.is_outside for task in helper.tasks)
        for helper in sleeper.main.helpers
    )


def _has_happened(external: External) -> bool:
    """Only the rank can tell for a port or a folder: to connect would disturb the server."""
    if external.kind is ExternalKind.CHILD:
        import psutil

        try:
            return bool(psutil.Process(external.pid).status() == psutil.STATUS_ZOMBIE)
        except psutil.Error:
            return True
    return external.kind is ExternalKind.PATH and os.path.exists(external.name)
