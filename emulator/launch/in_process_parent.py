"""The calling process as the parent of ranks, for pytest tests that spawn their own.

The process has only virtual GPUs until it starts a process, opens a store or creates a group. That
begins a run, in which it takes turns with its ranks on the virtual clock.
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
from typing import Any, NoReturn

from emulator.comm.host import RankEnded
from emulator.comm.protocol import ChildStarted, CollectGenerations, Exit, Reply, Request
from emulator.cuda.seam import gpus_outside_ranks, transfer_gpus
from emulator.engine.generation import Generation
from emulator.engine.inbox import read_inbox, with_inbox
from emulator.engine.spawning import SpawningEngine
from emulator.hosts import seams
from emulator.hosts.no_engine import NoEngine
from emulator.hosts.process.coverage_data import collecting_coverage
from emulator.hosts.spawned import parent
from emulator.hosts.spawned.host import RankListener
from emulator.hosts.spawned.parent import SpawnedRanks
from emulator.hosts.thread.caller import CallerHost
from emulator.hosts.thread.host import exempt
from emulator.kernel.choices import Choices
from emulator.launch import launcher
from emulator.launch.restarts import Execution
from emulator.model.dates import Clocks
from emulator.model.job import Job, Spawning
from emulator.model.trace.rank_events import Hazard, TimedEvent, is_emulator_limit
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import PARENT
from emulator.runtime import current_rank
from emulator.runtime.call_sites import is_on_stack
from emulator.runtime.children import startup_hook, sweeper
from emulator.runtime.children.descendants import Descendants, notices_of
from emulator.runtime.children.helpers import FEEDER
from emulator.runtime.files.clock import FileClock
from emulator.runtime.output import Echo
from emulator.runtime.patches import Patches
from emulator.runtime.process_waits import ProcessWaits
from emulator.runtime.rank import Rank
from emulator.runtime.thread_tasks import Threads
from emulator.temp_folders import temporary_folder

_POOLS = "/multiprocessing/pool.py", "/concurrent/futures/process.py"
# The virtual seconds that unjoined ranks get. Few, since ranks that never end use them all.
_TIME_TO_FINISH = 0.05


def _raise_rank_ended(is_overdue: bool) -> NoReturn:
    raise RankEnded


class _ParentRun:
    """One run, with its engine on a background thread. It is also the parent's connection."""

    def __init__(self, job: Job, echo: Echo, on_deadlock: Callable[[bool], NoReturn]) -> None:
        self._on_deadlock = on_deadlock
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(sweeper.for_a_run())
        folder = self._stack.enter_context(temporary_folder())
        self._stack.enter_context(collecting_coverage(folder))
        assert job.spawning is not None
        spawning = Spawning(job.spawning.adds_gpus, folder)
        clocks = dataclasses.replace(Clocks.starting(), monotonic=monotonic_ns())
        job = dataclasses.replace(job, spawning=spawning).with_resources(
            clocks=clocks, folder=folder
        )
        self._host, self.listener = CallerHost(), RankListener(folder, echo)
        self.tell, self.send = self._host.tell, self._host.send
        self.await_turn = self._host.await_turn
        self.engine = SpawningEngine(job, self._host, self.listener.accept, Choices(job.seed))
        self.parent = Rank(job, PARENT, self)
        self.parent.threads_outlive_run = True
        self.parent.part(FileClock).start()
        self.is_over = False
        self._error: BaseException | None = None
        self.thread = threading.Thread(target=self._run_engine, name="dryrank", daemon=True)
        exempt(self.thread)
        self.thread.start()
        self._host.wait_for_first_turn()

    def _run_engine(self) -> None:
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
        return self._on_deadlock(any(each.trace.overdue for each in self.engine.generations))

    @contextlib.contextmanager
    def outside_the_test(self) -> Iterator[None]:
        """If the run ends, this only leaves the block: an error in a hook would end the session."""
        on_deadlock, self._on_deadlock = self._on_deadlock, _raise_rank_ended
        try:
            with contextlib.suppress(RankEnded):
                yield
        finally:
            self._on_deadlock = on_deadlock

    def die(self, last: Exit) -> NoReturn:
        self.close()
        os._exit(1 if last.error else 0)

    def close(self) -> None:
        if self.is_over:
            return
        self.is_over = True
        current_rank.disown_this_thread()
        self._host.leave()
        self.listener.abort()
        self.thread.join()
        self.listener.close()
        for child in list(self.parent.part(SpawnedRanks).living.values()):
            child.mark_exited(-signal.SIGKILL)
        for thread in self.parent.part(Threads).started:
            vars(thread).pop("dryrank_owner", None)
        self._stack.close()


class InProcessParent:
    """Lets the tests of one pytest session spawn emulated ranks."""

    def __init__(self, job: Job, echo: Echo, on_deadlock: Callable[[bool], NoReturn]) -> None:
        """`on_deadlock` raises in the parent when it and all its ranks would wait for ever.

        It is told whether that is only because a rank went past the wall-clock limit.
        """
        self._files = contextlib.ExitStack()
        job = self._files.enter_context(with_inbox(job))
        self._start = functools.partial(_ParentRun, job, echo, on_deadlock)
        own_sweeper = self._files.enter_context(contextlib.closing(sweeper.Sweeper()))
        self.real_children = Descendants(own_sweeper)  # multiprocessing's, which are no ranks
        self._unseen: list[Hazard] = []  # between runs
        self._idle_rank = Rank(job, PARENT, NoEngine(self._unseen.append))
        self._runs: list[_ParentRun] = []
        self._patches = Patches()
        self._is_active = False
        self._pid, self._beginning = os.getpid(), threading.Lock()
        self._threads_before_test: set[threading.Thread] = set()
        self.has_used_a_pool = False

    def open(self) -> None:
        self._patches = patches = seams.open_seams()
        self._idle_rank.answer_for_stray_threads()
        parent.install(patches)
        patches.wrap(multiprocessing.process.BaseProcess, "start", self._start_process)
        patches.enter_context(gpus_outside_ranks(self._idle_rank))
        patches.set(current_rank, "summoner", self._begin_run)
        patches.set(launcher, "suspend_seams", self.suspended)

    def close(self) -> None:
        if os.getpid() == self._pid:
            for run in self._runs:
                run.close()
            self._files.close()
        self._patches.close()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Closes the seams for a while, so that an ordinary run finds the process unchanged."""
        was_active, self._is_active = self._is_active, False
        current_rank.disown_this_thread()
        self._patches.close()
        try:
            yield
        finally:
            self.open()
            if was_active:
                self._activate()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """A run can begin or continue only inside this block."""
        self._activate()
        try:
            yield
        finally:
            self._is_active = False
            current_rank.disown_this_thread()

    def _activate(self) -> None:
        self._is_active, run = True, self._current()
        transfer_gpus(self._idle_rank, run.parent if run else self._idle_rank)
        self._idle_rank.answer_for_stray_threads()
        if run is not None:
            run.parent.adopt_this_thread()

    @property
    def has_a_run(self) -> bool:
        return self._current() is not None

    def _current(self) -> _ParentRun | None:
        return self._runs[-1] if self._runs and not self._runs[-1].is_over else None

    def _begin_run(self) -> Rank | None:
        """Begins a run or, on a thread that the test has started, joins the one under way."""
        thread = threading.current_thread()
        is_main = thread is threading.main_thread()
        is_the_tests = is_main or thread not in {*self._threads_before_test, *self._engines()}
        if not (self._is_active and is_the_tests and os.getpid() == self._pid):
            return None
        with self._beginning:
            if (run := self._current()) is None:
                self._runs.append(run := self._start())
                started = set(threading.enumerate()) - self._threads_before_test - {run.thread}
                waits = run.parent.part(ProcessWaits)
                waits.earlier_threads = [thread for thread in started if thread.name != FEEDER]
                transfer_gpus(self._idle_rank, run.parent)
        if is_main:
            self._activate()
        else:
            thread.dryrank_owner = run.parent  # type: ignore[attr-defined]
            run.parent.part(Threads).started.append(thread)
            run.parent.part(Threads).adopt()
        return run.parent

    def _engines(self) -> list[threading.Thread]:
        return [run.thread for run in self._runs]

    def begin_test(self) -> None:
        """Notes the existing threads. Only those that the test starts may serve its ranks."""
        self._threads_before_test, self.has_used_a_pool = set(threading.enumerate()), False
        startup_hook.forget_earlier_children()

    def _start_process(self, start: Callable[[Any], None], process: Any) -> None:
        self.has_used_a_pool |= any(map(is_on_stack, _POOLS))
        start(process)
        if os.getpid() == self._pid and not isinstance(process._popen, parent.RankPopen):
            self.real_children.add(ChildStarted(process.pid, self._idle_rank.mark_of_children))

    def let_ranks_finish(self) -> None:
        """Runs unjoined ranks briefly, since real ones would exit before the next ones start."""
        if (run := self._current()) and (living := run.parent.part(SpawnedRanks).living):
            waits = run.parent.part(ProcessWaits)
            with run.outside_the_test():
                waits.until(lambda _: not living, _TIME_TO_FINISH, is_for_an_exit=True)

    def take_executions(self, has_failed: bool) -> list[Execution]:
        """Returns each generation of ranks since the last call, even one that is still running."""
        generations: list[Generation] = []
        for run in self._runs:
            with run.outside_the_test():
                generations += [] if run.is_over else run.parent.ask(CollectGenerations())
            generations += run.engine.generations if run.is_over else []
        self._runs = [run for run in self._runs if not run.is_over]
        found = [launcher.execution_of(gen, has_failed) for gen in generations if gen.trace.world]
        rest = self._without_ranks([gen.trace for gen in generations if not gen.trace.world])
        return [*found, Execution(rest, [], [])] if rest.events else found

    def _without_ranks(self, traces: list[Trace]) -> Trace:
        """Returns a trace of what could not be emulated while there were no ranks."""
        trace = Trace(0)
        for earlier in traces:
            trace.events += (event for event in earlier.events if is_emulator_limit(event.event))
            earlier.events.clear()  # a run that holds a store continues into the next test
        trace.events += (TimedEvent(PARENT, 0, hazard) for hazard in self._unseen)
        self._unseen.clear()
        trace.duration = max((event.time for event in trace.events), default=0)
        read_inbox(self._idle_rank.job, trace)
        return trace

    def end_if_unused(self) -> list[str]:
        """Ends the run, unless a rank is alive or the parent holds a store or a group.

        Returns the notices about child processes that were ended with it.
        """
        if (run := self._current()) is None or run.parent.part(SpawnedRanks).living:
            return []
        if run.engine.parent_holds_store():
            gc.collect()
            run.parent.ask(CollectGenerations())  # this also tells the engine what was collected
        if run.engine.parent_holds_store() or parent.has_process_group():
            return []
        notices = notices_of(host.descendants for host in run.listener.hosts if host.has_finished)
        run.close()
        self._runs.remove(run)
        return notices
