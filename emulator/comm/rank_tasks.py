"""A rank's threads as the engine sees them, and which of their waits holds the rank up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from emulator.comm.host import Host
from emulator.comm.protocol import Completion, Request, Sleep, ThreadStarted
from emulator.kernel.tasks import Task
from emulator.model.source import CallSite
from emulator.model.trace.rendezvous import KeyWait
from emulator.model.trace.waits import NoProgress, RankWait

_MOST_THREADS_SHOWN = 8
_OUTSIDE = NoProgress.OUTSIDE, NoProgress.SPINNING


@dataclass(eq=False, slots=True)
class BackgroundThread:
    """What the engine knows of a thread other than its rank's main one."""

    started: ThreadStarted
    has_communicated: bool = False
    was_outside: bool = False  # it has run beside other tasks, in real time


@dataclass(eq=False, slots=True, kw_only=True)
class RankTask(Task):
    """One thread of a rank. The main thread's task also stands for the whole rank."""

    wait: RankWait | None = None
    host: Host
    background: BackgroundThread | None = None
    last_site: CallSite | None = None
    sleep: Sleep | None = None  # the request that ended its last turn, if that was a sleep
    is_polling: bool = False  # it has long done nothing but check something and sleep
    polls: int = 0  # its sleeps since `polls_since`
    polls_since: int = -1
    is_woken: bool = False  # a `Wake` came before the wait that it is meant for
    early_request: Request | None = None  # it came while the engine was listening for another

    # Only the main thread's task has these.
    is_parent: bool = False  # it has started the other ranks
    is_caller: bool = False  # a parent in pytest's own process, which no limit can interrupt
    completions: list[Completion] | None = None  # that the rank has yet to be told of
    signals: tuple[int, ...] = ()  # that the rank handles, and has yet to be told of
    real_seconds: float = 0  # spent in the rank's turns since it last communicated
    helpers: tuple[RankTask, ...] = ()  # the main tasks of the rank's living helper processes
    has_emulated_children: bool = False  # helpers or ranks, which it may wait for in real time
    owner: RankTask | None = None  # of a helper process: its rank
    pids: tuple[int, ...] = ()  # of a helper process and its ancestors

    @property
    def main(self) -> RankTask:
        return self if self.process is None else self.process.tasks[0]

    @property
    def tasks(self) -> Sequence[RankTask]:
        """The rank's tasks, with the main one first."""
        return (self,) if self.process is None else tuple(self.process.tasks.values())

    @property
    def thread(self) -> int:
        return 0 if self.background is None else self.background.started.thread

    @property
    def is_daemon(self) -> bool:
        is_a_daemon_thread = self.background is not None and self.background.started.is_daemon
        return is_a_daemon_thread or self.main.owner is not None

    @property
    def is_outside(self) -> bool:
        """Whether it is set aside, and is at work or waits for something other than a task."""
        return self.wait is not None and self.wait.subject in _OUTSIDE

    @property
    def is_in_torch_distributed(self) -> bool:
        return self.wait is not None and not isinstance(self.wait.subject, NoProgress)

    @property
    def is_in_a_cycle(self) -> bool:
        """Whether the main thread waits, with no timeout, for threads that wait for each other."""
        chain = self.chain_of_waits()
        return chain[-1] in chain[:-1] and not any(task.sleep for task in chain)

    def renumber(self, index: int) -> None:
        for task in self.tasks:
            task.index = index

    def wait_of_rank(self) -> RankWait | None:
        """Returns the wait of the thread that the main one waits for, directly or not."""
        if self.helpers and (of_helper := self._wait_of_awaited_helper()):
            return of_helper
        if self.process is None:
            return self.wait
        chain = self.chain_of_waits()
        wait = next((task.wait for task in reversed(chain) if task.wait), None)
        if wait is not None and wait.on is not None and chain[-1] in chain[:-1]:
            wait = wait._replace(on=wait.on._replace(is_in_a_cycle=True))
        return wait and self.with_other_threads(wait)

    def _wait_of_awaited_helper(self) -> RankWait | None:
        """A rank that is blocked on a pipe or a process waits for whatever its helper does."""
        waits = [task.wait for task in self.chain_of_waits() if task.wait]
        if waits and waits[-1].on and waits[-1].on.holder is None:
            waits += (task.wait for task in self.tasks if task.wait)
        own = [w for w in waits if w.on is None and w.subject in (NoProgress.LOCKED, *_OUTSIDE)]
        for helper in self.helpers if own else ():
            if (wait := helper.wait_of_rank()) and not isinstance(wait.subject, NoProgress):
                return wait._replace(other_threads=(*wait.other_threads, own[0]))
        return None

    def chain_of_waits(self) -> list[RankTask]:
        """Returns the main thread, the thread that it waits for, and so on. A cycle is cut off."""
        chain = [self.main]
        while chain[-1] not in chain[:-1] and (task := chain[-1]._awaited_thread()):
            chain.append(task)
        return chain

    def _awaited_thread(self) -> RankTask | None:
        if self.process is None or self.wait is None or self.wait.on is None:
            return None
        if (holder := self.wait.on.holder) is not None:
            awaited: RankTask | None = self.process.tasks.get(holder)
            return awaited
        # Nothing says who feeds a queue or sets an event. A thread that is stuck in
        # torch.distributed is the best guess, unless it is a daemon that only watches a store.
        return next((task for task in self.tasks if task._may_hold_up_others()), None)

    def _may_hold_up_others(self) -> bool:
        is_watching = self.is_daemon and self.wait and isinstance(self.wait.subject, KeyWait)
        return self.is_in_torch_distributed and not is_watching

    def with_other_threads(self, wait: RankWait) -> RankWait:
        """Adds the waits of the rank's other threads, but not those of idle workers and daemons."""
        if self.process is None:
            return wait
        chain = self.chain_of_waits()
        others = tuple(
            task.wait
            for task in self.tasks
            if task.wait is not None and task.wait.site.frames
            if (task.wait.subject, task.wait.site) != (wait.subject, wait.site)
            if task in chain or task._is_stuck()
        )
        return wait._replace(other_threads=others[:_MOST_THREADS_SHOWN])

    def _is_stuck(self) -> bool:
        assert self.wait is not None
        if self.wait.subject is not NoProgress.LOCKED:
            return self._may_hold_up_others()
        return not self.is_daemon or (self.wait.on is not None and self.wait.on.holder is not None)
