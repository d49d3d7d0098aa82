"""This very process as the parent of ranks, for tests that spawn their own.

Until it starts a process, opens a store or makes a group, it only has virtual GPUs. From then on it
takes turns with its ranks, on a virtual clock.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import multiprocessing.process
import os
import signal
import threading
from collections.abc import Callable, Iterator
from time import monotonic_ns
from typing import NoReturn

from emulator.comm.host import RankEnded
from emulator.comm.protocol import CollectGenerations, Exit, Note, Reply, Request
from emulator.cuda.seam import hand_over_gpus, outside_gpus
from emulator.engine.generation import Generation
from emulator.engine.inbox import read_the_inbox, with_an_inbox
from emulator.engine.spawning import SpawningEngine
from emulator.hosts import seams
from emulator.hosts.process.coverage_data import measuring_ranks
from emulator.hosts.spawned import parent
from emulator.hosts.spawned.host import RankListener
from emulator.hosts.spawned.parent import Children
from emulator.hosts.thread.caller import CallerHost
from emulator.kernel.choices import Choices
from emulator.launch import launcher
from emulator.launch.restarts import Execution
from emulator.model.dates import Clocks
from emulator.model.job import Job, Spawning
from emulator.model.trace.records import PARENT, Hazard, TimedEvent, Trace
from emulator.model.trace.unseen import is_unseen
from emulator.runtime import rank as ranks
from emulator.runtime.call_sites import is_on_stack
from emulator.runtime.children import startup_hook
from emulator.runtime.children.descendants import notices_of
from emulator.runtime.children.helpers import FEEDER, Helpers
from emulator.runtime.files.clock import FileClock
from emulator.runtime.output import Echo
from emulator.runtime.patches import Patches
from emulator.runtime.process_waits import Waits
from emulator.runtime.rank import Rank
from emulator.temp_folders import temporary_folder

_POOLS = "/multiprocessing/pool.py", "/concurrent/futures/process.py"
_TIME_TO_FINISH = 0.05  # virtual seconds; ranks that go on for ever have to be run for them


class _NoRun:
    """The line of the rank that owns the virtual GPUs between runs."""

    def __init__(self) -> None:
        self.unseen: list[TimedEvent] = []

    def tell(self, note: Note) -> None:
        if isinstance(note, Hazard) and is_unseen(note):
            self.unseen.append(TimedEvent(PARENT, 0, note))

    def ask(self, request: Request) -> Reply:
        return Reply(getattr(request, "until", 0), 0)

    def die(self, last: Exit) -> NoReturn:
        raise AssertionError("it runs no program")


class _Run:
    """Is the parent's Line."""

    def __init__(self, job: Job, echo: Echo, on_impasse: Callable[[], NoReturn]) -> None:
        self._on_impasse = on_impasse
        self._stack = contextlib.ExitStack()
        folder = self._stack.enter_context(temporary_folder())
        self._stack.enter_context(measuring_ranks(folder))
        assert job.spawning is not None
        spawning = Spawning(job.spawning.adds_gpus, folder)
        clocks = dataclasses.replace(Clocks.starting(), monotonic=monotonic_ns())
        job = dataclasses.replace(job, spawning=spawning, clocks=clocks, folder=folder)
        self._host, self._door = CallerHost(), RankListener(folder, echo)
        self.tell = self._host.tell
        self.engine = SpawningEngine(job, self._host, self._door.adopt, Choices(job.seed))
        self.parent = Rank(job, PARENT, self)
        self.parent.part(FileClock).follow_the_rank()
        self.is_over = False
        self._error: BaseException | None = None
        self.thread = threading.Thread(target=self._serve, name="dryrank", daemon=True)
        self.thread.start()
        self._host.wait_for_the_first_turn()

    def _serve(self) -> None:
        try:
            self.engine.run()
        except RankEnded:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._host.stop()

    def ask(self, request: Request) -> Reply:
        __tracebackhide__ = True
        try:
            return self._host.ask(request)
        except RankEnded:
            self.close()
        except BaseException:  # Ctrl-C, or a test's time limit
            self.close()
            raise
        if self._error is not None:
            raise self._error
        return self._on_impasse()

    def notices_of_children(self) -> list[str]:
        return notices_of(host.descendants for host in self._door.hosts if host.has_finished)

    def die(self, last: Exit) -> NoReturn:
        self.close()
        os._exit(1 if last.error else 0)

    def close(self) -> None:
        if self.is_over:
            return
        self.is_over = True
        ranks.disown_this_thread()
        self._host.leave()
        self._door.abandon()
        self.thread.join()
        self._door.close()
        for child in list(self.parent.part(Children).living.values()):
            child.bury(-signal.SIGKILL)
        self.parent.part(Helpers).release()
        self._stack.close()


class Caller:
    def __init__(self, job: Job, echo: Echo, on_impasse: Callable[[], NoReturn]) -> None:
        """`on_impasse` raises in the parent, when it and all its ranks would wait for ever."""
        self._files = contextlib.ExitStack()
        job = self._files.enter_context(with_an_inbox(job))
        self._start = functools.partial(_Run, job, echo, on_impasse)
        self._no_run = _NoRun()
        self._idle = Rank(job, PARENT, self._no_run)
        self._runs: list[_Run] = []
        self._patches: Patches | None = None
        self._is_on_duty = False
        self._pid = os.getpid()
        self._old_threads: set[threading.Thread] = set()
        self.has_used_a_pool = False

    def open(self) -> None:
        self._patches = patches = seams.open_seams()
        self._idle.answer_for_stray_threads()
        parent.install(patches)
        patches.wrap(multiprocessing.process.BaseProcess, "start", self._note_pools)
        patches.enter_context(outside_gpus(self._idle))
        patches.set(ranks, "summoner", self._summon)
        patches.set(launcher, "make_way", self.away)

    def close(self) -> None:
        if os.getpid() == self._pid:
            for run in self._runs:
                run.close()
            self._files.close()
        self._close_the_seams()

    def _close_the_seams(self) -> None:
        if self._patches is not None:
            self._patches.close()
            self._patches = None

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """Leaves the process as it was, for a run of the usual kind."""
        was_on_duty, self._is_on_duty = self._is_on_duty, False
        ranks.disown_this_thread()
        self._close_the_seams()
        try:
            yield
        finally:
            self.open()
            if was_on_duty:
                self._take_up_duty()

    @contextlib.contextmanager
    def on_duty(self) -> Iterator[None]:
        """Only in here can a run begin, or go on."""
        self._take_up_duty()
        try:
            yield
        finally:
            self._is_on_duty = False
            ranks.disown_this_thread()

    def _take_up_duty(self) -> None:
        self._is_on_duty, run = True, self._current()
        hand_over_gpus(self._idle, run.parent if run else self._idle)
        self._idle.answer_for_stray_threads()
        if run is not None:
            run.parent.adopt_this_thread()

    @property
    def has_a_run(self) -> bool:
        return self._current() is not None

    def _current(self) -> _Run | None:
        return self._runs[-1] if self._runs and not self._runs[-1].is_over else None

    def _summon(self) -> Rank | None:
        is_main = threading.current_thread() is threading.main_thread()
        if not (self._is_on_duty and is_main and os.getpid() == self._pid):
            return None
        self._runs.append(run := self._start())
        run.parent.part(Waits).earlier_threads = [
            thread
            for thread in threading.enumerate()
            if thread not in self._old_threads
            and thread is not run.thread
            and thread.name != FEEDER
        ]
        self._take_up_duty()
        return run.parent

    def begin_a_test(self) -> None:
        """The threads that it starts may serve its ranks."""
        self._old_threads, self.has_used_a_pool = set(threading.enumerate()), False
        startup_hook.forget_earlier_children()

    def _note_pools(self, start: Callable[[object], None], process: object) -> None:
        self.has_used_a_pool |= any(map(is_on_stack, _POOLS))
        start(process)

    def let_the_ranks_finish(self) -> None:
        """Real ones that nobody has joined are gone before the next have started."""
        if (run := self._current()) is not None and (living := run.parent.part(Children).living):
            run.parent.part(Waits).until(lambda _: not living, _TIME_TO_FINISH, is_for_an_exit=True)

    def account(self, has_failed: bool) -> list[Execution]:
        """Of each set of ranks since the last time of asking, one that is still there included."""
        generations: list[Generation] = []
        for run in self._runs:
            generations += (
                run.engine.generations if run.is_over else run.parent.ask(CollectGenerations())
            )
        self._runs = [run for run in self._runs if not run.is_over]
        found = [launcher.execution_of(it, has_failed) for it in generations if it.trace.world]
        rest = self._without_ranks([it.trace for it in generations if not it.trace.world])
        return found + [Execution(rest, [], [])] * bool(rest.remarks)

    def _without_ranks(self, traces: list[Trace]) -> Trace:
        """What went unseen while there were none."""
        trace = Trace(0, remarks=[it for t in traces for it in t.remarks if is_unseen(it.remark)])
        for each in traces:
            each.remarks.clear()  # a run that holds a store goes on into the next test
        trace.remarks += self._no_run.unseen
        self._no_run.unseen.clear()
        trace.duration = max((it.time for it in trace.remarks), default=0)
        read_the_inbox(self._idle.job, trace)
        return trace

    def end_if_unused(self) -> list[str]:
        """A run goes on while a rank lives, or the parent holds a store or a group.

        Gives the notices of what has ended with it.
        """
        if (run := self._current()) is None or run.parent.part(Children).living:
            return []
        if run.engine.is_of_use_to_the_parent():
            gc.collect()
            run.parent.ask(CollectGenerations())  # with which go the notes of what has been let go
        if run.engine.is_of_use_to_the_parent() or parent.is_a_rank():
            return []
        notices = run.notices_of_children()
        run.close()
        self._runs.remove(run)
        return notices
