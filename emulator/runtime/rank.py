"""An emulated rank that runs torch: the client, driven by threads that block on the engine."""

from __future__ import annotations

import functools
import json
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, TypeVar

from emulator.backends import ordered_delivery
from emulator.client.blocking import Blocking, as_generator
from emulator.client.client import Awaitable, Client
from emulator.client.pending_ops import finish_collectives
from emulator.client.stream_ops import StreamOp
from emulator.comm import protocol
from emulator.comm.host import EngineConnection, RankEnded
from emulator.comm.protocol import AwaitThread, Completion, External, Note, Releaser, Reply, Request
from emulator.engine.inbox import inbox_of
from emulator.errors import UnsupportedError
from emulator.model.job import Job
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import Hazard
from emulator.model.units import SECOND
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank_base import RankBase, release_this_thread, this_thread
from emulator.runtime.rank_thread import RankThread
from emulator.startup.sitecustomize import report

T = TypeVar("T")

# The engine must hear of a rank that sleeps in a loop, to notice one that never stops.
_SLEEPS_PER_REPORT = 100
_LONGEST_CATCH_UP = SECOND
_CATCH_UP_MARGIN = 3  # times a call's nominal duration, for jitter and for slower peers
_TIME_TO_END = 5.0  # real seconds
_LOCAL_WAITS = protocol.Sleep | protocol.Yield | protocol.Unblocked | AwaitThread | None
_join: Any = threading.Thread.join


def _is_held(op: object) -> bool:
    return isinstance(op, StreamOp) and op.is_held


class Rank(Client, RankBase):
    latest: ClassVar[weakref.ref[Rank] | None] = None  # the last that began to run in this process

    def __init__(self, job: Job, index: int, line: EngineConnection) -> None:
        Client.__init__(self, job, index, line.tell)
        RankBase.__init__(self)
        self.line = line
        self.has_helpers: Callable[[], bool] = lambda: False  # live child processes
        self.main = self.thread = RankThread(self, 0)  # the latter has, or last had, the turn
        self.threads: dict[int, RankThread] = {}  # the others that are alive, by number
        self.ended_threads: list[RankThread] = []  # whose real threads may not be gone yet
        self.has_had_threads = False
        self.background_time = 0  # of the processor, since the main thread last communicated
        self.is_a_helper = False  # a process that a rank has started
        self.on_switch: Callable[[], object] = (
            bool  # is called on a thread that takes over the turn
        )
        self.threads_outlive_run = False  # as those of a test's fixtures may
        self.turns = 0  # how many turns it has ended
        self.processor_time = self.main.processor_time
        self.alarm: tuple[float, Callable[[], object]] = math.inf, bool  # a time, and what to call
        # Finalizers run at any moment and on any thread, so they only leave their work here.
        self.deferred: deque[Callable[[], None]] = deque()
        # The next flush calls each key once. Unlike `deferred`, it affects no turn.
        self.due_reports: dict[Callable[[], None], None] = {}
        self._engine_now, self._session = job.start, os.getsid(0)
        self._horizon = 0  # nothing else happens before this, so a shorter sleep needs no request

    def adopt_this_thread(self) -> None:
        super().adopt_this_thread()
        this_thread.task = self.main
        self.answer_for_stray_threads()

    def answer_for_stray_threads(self) -> None:
        Rank.latest = weakref.ref(self)

    def origin(self, site: CallSite | None = None) -> str:
        """Returns how a report to the run's inbox names this rank."""
        about = {"inbox": inbox_of(self.job), "rank": self.index, "time": self.now}
        if self.job.has_emulated_helpers and (folder := self.job.resources.folder):
            about |= {"helpers": folder, "world": self.job.world, "session": self._session}
        return json.dumps(about | {"started_at": site.frames[:2] if site else ()})

    @property
    def mark_of_children(self) -> str:
        """The start of every `origin` of this rank, which its descendants have in a variable."""
        return self.origin().partition('"time"')[0]

    def share(self, kind: type[T], owner: Rank) -> T:
        """Makes another rank's part this rank's too."""
        part = self._parts[kind] = owner.part(kind)
        return part

    def let_go(self) -> None:
        """Drops all that could keep the program's objects alive after the run."""
        self._parts.clear()
        self.main.parts.clear()
        self.in_flight.clear()
        self.due_reports.clear()
        self.signals.listen()
        self.in_hand = None

    def site(self) -> CallSite:
        return capture_site()

    def tell(self, note: Note) -> None:
        self.flush()
        self._horizon = 0  # the note may set off events that the horizon did not allow for
        self.line.tell(note)

    def tell_later(self, note: Note) -> None:
        self.deferred.append(functools.partial(self.tell, note))

    def flush(self) -> None:
        self.in_hand = None
        while self.due_reports:
            self.due_reports.popitem()[0]()
        # Another thread's work only keeps the rank's peers waiting while the main one waits too.
        used = self.processor_time.collect()
        if used and not (self.thread is self.main or self.main.is_waiting):
            self.background_time += used
        elif used:
            self.line.tell(protocol.CpuTimeUsed(used))
        if self.now > self._engine_now:
            self._engine_now = self.now
            self.line.tell(protocol.Elapsed(self.now))
        while self.deferred:
            self.deferred.popleft()()

    def count_background_time(self) -> None:
        """The main thread takes another's result, for which it would really have had to wait."""
        if self.background_time and self.thread is self.main:
            self.line.tell(protocol.CpuTimeUsed(self.background_time))
            self.background_time = 0

    def run(self, steps: Blocking[T]) -> T:
        """Drives a client generator: sends the engine each request, and blocks for the reply."""
        with self.signals:
            try:
                request = next(steps)
                while True:
                    request = steps.send(self._ask_the_engine(request))
            except StopIteration as stop:
                result: T = stop.value
                return result

    interruptibly = RankBase.interruptibly

    def _ask_the_engine(self, request: Request) -> Reply:
        thread = this_thread.task
        if thread is None or thread.rank is not self:
            thread = self.main
        with self.processor_time.paused():
            self.flush()
            self.turns += 1
            return self._exchange(thread, request)

    def take_turn(self, thread: RankThread, request: Request | None) -> None:
        """For a thread that is new, or that was blocked outside while another one ran."""
        with thread.processor_time.paused():
            reply = self._exchange(thread, request)
        self.run(self.receive(reply))

    def _exchange(self, thread: RankThread, request: Request | None) -> Reply:
        try:
            reply = thread.ask(self.line, request)
            while type(reply.answer) is protocol.GpuTurn:
                if thread is not self.thread:  # one that was blocked outside must ask for its turn
                    self._switch_to(thread)
                self._let_gpus_go_on(reply.completions)
                reply = thread.ask(self.line, protocol.BackToWaiting())
        except RankEnded:
            outlives_run = self.threads_outlive_run and thread is not self.main
            if not (outlives_run and isinstance(request, _LOCAL_WAITS)):
                raise
            release_this_thread()
            return Reply(getattr(request, "until", self.now), 0)
        self._begin_turn(thread, reply)
        return reply

    def _let_gpus_go_on(self, completions: Sequence[Completion]) -> None:
        """A completion whose callbacks might block is left for the rank's next real turn."""
        waiting, self.undelivered = self.undelivered, []
        for completion in (*waiting, *completions):
            op = self.in_flight[completion.op]
            if isinstance(op, StreamOp) and op.only_holds_up_streams and not completion.is_interim:
                del self.in_flight[completion.op]
                for _ in op.complete(completion):
                    raise AssertionError("an operation that only holds up streams has blocked")
            else:
                self.undelivered.append(completion)

    def _begin_turn(self, thread: RankThread, reply: Reply) -> None:
        if thread is not self.thread:
            self._switch_to(thread)
        thread.is_parked = False
        self._horizon = reply.horizon
        if reply.signals:
            self.signals.add(reply.signals)
        if reply.now > self.now:
            self.now = self._engine_now = reply.now
        self.check_the_alarm()

    def _switch_to(self, thread: RankThread) -> None:
        self.thread.saved = self.activity, self.polled, self.in_hand
        self.activity, self.polled, self.in_hand = thread.saved
        self.thread, thread.saved = thread, (0, None, None)
        self.processor_time = thread.processor_time
        self.on_switch()
        # Python takes a moment to end a thread, during which `is_alive` would depend on luck.
        while self.ended_threads:
            _join(self.ended_threads.pop().thread, _TIME_TO_END)

    def check_the_alarm(self) -> None:
        if self.now >= self.alarm[0]:
            self.alarm[1]()

    def ask(self, request: Request) -> Any:
        return self.run(self.request(request))

    def wait_for(self, op: Awaitable, site: CallSite) -> None:
        self.run(self.wait(op, site))

    def deliver(self) -> bool:
        """Applies the completions that have come, and returns whether there were any."""
        if not self.undelivered:
            return False
        self.run(self.apply_completions())
        return True

    def finish_collectives(self) -> None:
        self.run(finish_collectives(self))

    @as_generator
    def pause(self, duration: int) -> None:
        self.sleep(duration)

    def sleep(self, duration: int, externals: Sequence[External] = ()) -> None:
        until = self.now + duration
        self.nap(until, externals)
        while self.now < until:
            self.nap(until, externals)

    @property
    def has_started_early(self) -> bool:
        """Whether this turn has. It can only be asked at the turn's beginning."""
        return self._horizon == protocol.UNKNOWN_HORIZON

    def _await_horizon(self) -> int:
        if self.has_started_early:
            self._horizon = self.main.ask(self.line, protocol.AskHorizon()).horizon
            self.main.is_parked = False
        return self._horizon

    def wait_for_gpu(self, until: int) -> None:
        self.activity += 1  # a loop that computes is no poll
        with self.signals:
            if not self.in_hand and until < self._await_horizon():
                self.now = until
                self.check_the_alarm()
            else:
                self.run(self.wait_out(protocol.Sleep(until, capture_site(), 0, is_for_gpu=True)))

    def let_gpus_catch_up(self) -> None:
        """Before the host cuts calls short, gives those that are about to end the time to do so.

        The host's code takes no time here, so it is far further ahead than a real host would be.
        """
        limit = self.now + _LONGEST_CATCH_UP
        for op in [it for it in self.in_flight.values() if isinstance(it, StreamOp)]:
            if op.end is None or not op.is_awaited_at_exit:
                continue
            begins = max(self.now, op.ready_at)
            until = begins + _CATCH_UP_MARGIN * ordered_delivery.duration(op.signature)
            while not op.done and self.now < until <= limit:
                self.nap(until)
            if not op.done:
                return

    def wait_for_releases(self) -> None:
        """Before a wait in real time, in which the rank could not do its GPUs' work for a peer."""
        while held := next((it for it in self.in_flight.values() if _is_held(it)), None):
            assert isinstance(held, StreamOp)
            self.run(self.block_on(protocol.Await(held.id, capture_site(), None, self.now)))

    def nap(
        self, until: int, externals: Sequence[External] = (), awaited: AwaitThread | None = None
    ) -> None:
        """Sleeps until then, until an operation ends, or until the awaited thread acts."""
        thread = self.thread
        if (repeats := self.count_a_sleep()) >= _SLEEPS_PER_REPORT:
            self.processor_time.discount(until - self.now)
        thread.unreported_sleeps += 1
        externals = tuple(each for each in externals if each not in thread.exhausted)
        must_report = thread.unreported_sleeps >= _SLEEPS_PER_REPORT or externals
        if awaited is not None and awaited.releaser is not Releaser.TASK:
            must_report = True
        if not (must_report or self.deferred or self.in_hand) and until < self._await_horizon():
            self.now = until
            self.check_the_alarm()
        elif not self.deliver():
            polls, thread.unreported_sleeps = thread.unreported_sleeps, 0
            if self.job.runs_steps:  # a scenario's loops always end
                polls = repeats = 0
            about = polls, repeats, self.polled, externals, thread.checks_siblings, awaited
            thread.exhausted.update(self.ask(protocol.Sleep(until, capture_site(), *about)) or ())

    def count_a_sleep(self) -> int:
        """Returns how many sleeps came before this one, since the thread last did anything else."""
        thread = self.thread
        if thread.activity_at_sleep != self.activity:
            thread.activity_at_sleep, thread.sleeps = self.activity, 0
            thread.exhausted.clear()
            thread.checks_siblings = False
        thread.sleeps += 1
        return thread.sleeps - 1

    def refuse(self, what: str, site: CallSite | None = None) -> NoReturn:
        """Records that the program does something which is not emulated, and raises."""
        if self.is_in_a_fork:
            report(self.origin(), refused=what)
        else:
            self.line.tell(Hazard("unsupported", what, site or capture_site()))
        raise UnsupportedError(f"dryrank cannot emulate {what}")
