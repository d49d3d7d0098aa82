"""One run in real time: hearing the ranks, and striking when a fault or a deadline is due."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import selectors
import signal
from collections.abc import Callable, Sequence
from time import monotonic_ns

from emulator.comm.protocol import Exit, Inject
from emulator.errors import MachineError
from emulator.hosts.process.host import STACK_SIGNAL
from emulator.model.faults.fault import DEADLY, FROM_OUTSIDE, Fault, FaultKind
from emulator.model.job import MONITOR_INTERVAL, Job
from emulator.model.trace.records import Injection, Status
from emulator.model.units import MILLISECOND, SECOND, from_seconds
from emulator.runtime.output import Echo
from hwmode import protocol
from hwmode.launch.worker_pool import TIME_TO_START, Worker
from hwmode.record import entries
from hwmode.record.log import Log, Sentence
from hwmode.settings import Hardware

_TIME_TO_TERMINATE = SECOND
_TIME_TO_DUMP_STACKS = 200 * MILLISECOND


class Session:
    """Times are the job's: from the start of the run, and as they would be without scaling."""

    def __init__(
        self, job: Job, hardware: Hardware, hands: Sequence[Worker], echo: Echo | None
    ) -> None:
        self.logs = [Log(echo) for _ in hands]
        self.injections: list[Injection] = []
        self._job, self._hardware, self._hands = job, hardware, hands
        self._offsets = [hand.clock_offset() for hand in hands]
        self._start = monotonic_ns()
        self._timers: list[tuple[int, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._frozen: dict[int, float] = {}  # until when
        self._is_tearing_down = False
        self._has_an_agent = job.max_restarts > 0
        self._gone: set[int] = set()  # supervisors that have left, for their agent to notice

    def _send(self, rank: int, order: protocol.Command) -> None:
        if rank not in self._gone:
            self._hands[rank].send(order)

    def _job_time(self, clock: int) -> int:
        return max(round((clock - self._start) / self._hardware.scale), 0)

    def now(self) -> int:
        return self._job_time(monotonic_ns())

    def _at(self, time: float, action: Callable[[], None]) -> None:
        self._after(self._start + round(time * self._hardware.scale) - monotonic_ns(), action)

    def _after(self, real_delay: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (monotonic_ns() + real_delay, next(self._order), action))

    def run(self, starts: Sequence[protocol.StartRank]) -> None:
        with selectors.DefaultSelector() as self._selector:
            for rank, (hand, start) in enumerate(zip(self._hands, starts, strict=True)):
                self._selector.register(hand.link, selectors.EVENT_READ, rank)
                hand.send(start)
            if not self._listen(self._are_all_ready, from_seconds(TIME_TO_START)):
                raise MachineError(f"the ranks were not ready after {TIME_TO_START:g} s")
            self._begin()
            if not self._listen(self._is_over, from_seconds(self._hardware.deadline)):
                self._call_time()
            self.pass_sentence(Status.STUCK)

    def _begin(self) -> None:
        for log in self.logs:
            if log.death is not None:
                last = log.output.text("stderr").strip().rpartition("\n")[2]
                raise MachineError(f"a rank could not be set up: {last or log.death}")
        self._start = monotonic_ns() - round(self._job.start * self._hardware.scale)
        for hand in self._hands:
            hand.send(protocol.Proceed())
        for fault in self._job.faults:
            if fault.has_timer:
                self._at(fault.trigger.at, functools.partial(self._on_timer, fault))

    def _are_all_ready(self) -> bool:
        return all(log.is_ready or log.death for log in self.logs)

    def _is_over(self) -> bool:
        alive = [rank for rank, log in enumerate(self.logs) if log.death is None]
        if any(self._frozen.get(rank) != math.inf for rank in alive):
            return False
        return not self._timers or not any(self.logs[rank].is_running for rank in alive)

    def _listen(self, is_done: Callable[[], bool], patience: int) -> bool:
        until = monotonic_ns() + patience
        while not is_done():
            if (now := monotonic_ns()) >= until:
                return False
            if self._timers and self._timers[0][0] <= now:
                heapq.heappop(self._timers)[2]()
                continue
            wake = min(until, self._timers[0][0] if self._timers else until, now + 60 * SECOND)
            for key, _ in self._selector.select((wake - now) / SECOND):
                self._hear(key.data, self._hands[key.data].receive())
        return True

    def _hear(self, rank: int, message: object) -> None:
        log, offset = self.logs[rank], self._offsets[rank]
        if isinstance(message, protocol.RankExited):
            log.death = message._replace(time=self._job_time(message.time + offset))
            if log.has_failed:
                self._notice_a_failure()
            if log.has_failed and log.is_ready and self._has_an_agent and self._job.tears_down:
                self._selector.unregister(self._hands[rank].link)
                self._dismiss(rank)
        elif isinstance(message, protocol.AgentTerminating) and not self._is_tearing_down:
            self._is_tearing_down = True
            self._tear_down()
        elif isinstance(message, protocol.PipeData):
            for clock, entry in log.take(message):
                time = self._job_time(clock + offset)
                if log.add(time, entry) and isinstance(entry, Inject):
                    self._on_request(rank, time, entry)
                elif isinstance(entry, Exit) and entry.error:
                    self._notice_a_failure()

    def _victims(self, fault: Fault, otherwise: tuple[int, ...]) -> tuple[int, ...]:
        hosts = [rank for rank, log in enumerate(self.logs) if log.serves_a_store]
        meant = hosts if fault.kind is FaultKind.STORE_CRASH else fault.side or otherwise
        return tuple(rank for rank in meant if self.logs[rank].is_running)

    def _on_timer(self, fault: Fault) -> None:
        victims = self._victims(fault, fault.ranks)
        if victims or fault.kind is FaultKind.STORE_CRASH:
            self._strike(Injection(fault, self.now(), victims))

    def _on_request(self, rank: int, time: int, request: Inject) -> None:
        fault = self._job.faults[request.fault]
        self._strike(Injection(fault, time, self._victims(fault, (rank,)), rank, *request[1:]))
        if fault.kind in entries.COORDINATOR_FAULTS:
            self._send(rank, protocol.Proceed())

    def _strike(self, injection: Injection) -> None:
        fault = injection.fault
        self.injections.append(injection)
        if fault.kind is FaultKind.STORE_CRASH:
            self._hands[0].send(protocol.KillStore())
        for rank in injection.victims if fault.kind in FROM_OUTSIDE else ():
            if fault.kind in DEADLY:
                self.logs[rank].sentence = Sentence(Status.FAILED, injection.time, injection)
            if fault.kind is FaultKind.STALL or fault.silent:
                self._freeze(rank, injection)
            else:
                self._send(rank, protocol.SendSignal(signal.SIGKILL))
                self._notice_a_failure()

    def _freeze(self, rank: int, injection: Injection) -> None:
        def thaw() -> None:
            if self._frozen.get(rank) == injection.until:
                self._send(rank, protocol.SendSignal(signal.SIGCONT))

        if injection.rank != rank or injection.fault.silent:
            self._send(rank, protocol.SendSignal(signal.SIGSTOP))
        self._frozen[rank] = max(self._frozen.get(rank, 0), injection.until)
        if injection.until < math.inf:
            self._at(injection.until, thaw)

    def _notice_a_failure(self) -> None:
        if self._job.tears_down and not (self._is_tearing_down or self._has_an_agent):
            self._is_tearing_down = True
            self._after(MONITOR_INTERVAL, self._tear_down)

    def _tear_down(self) -> None:
        """As torchrun does it, with less patience."""
        self._timers.clear()
        self.pass_sentence(Status.KILLED)
        for rank, log in enumerate(self.logs):
            if log.sentence:
                is_frozen = self._frozen.get(rank, 0) > self.now()
                self._send(
                    rank, protocol.SendSignal(signal.SIGKILL if is_frozen else signal.SIGTERM)
                )
        self._after(_TIME_TO_TERMINATE, lambda: self._signal_all(signal.SIGKILL))

    def _signal_all(self, number: int) -> None:
        for rank in range(len(self._hands)):
            self._send(rank, protocol.SendSignal(number))

    def _call_time(self) -> None:
        self._timers.clear()
        self.pass_sentence(Status.STUCK, is_overdue=True)
        self._signal_all(STACK_SIGNAL)
        self._listen(lambda: False, _TIME_TO_DUMP_STACKS)

    def pass_sentence(self, status: Status, is_overdue: bool = False) -> None:
        sentence = Sentence(status, self.now(), is_overdue=is_overdue)
        for log in self.logs:
            if log.is_running:
                log.sentence = sentence

    def stop(self) -> None:
        """Leaves the supervisors ready for another run, or their agent free to go on."""
        self.pass_sentence(Status.KILLED)
        staying = [rank for rank in range(len(self._hands)) if rank not in self._gone]
        for rank in staying:
            self._send(rank, protocol.StopRun())
        for rank in staying:
            while not isinstance(message := self._hands[rank].receive(), protocol.RunStopped):
                if isinstance(message, protocol.PipeData) and message.pipe != protocol.RECORDS:
                    self.logs[rank].take(message)
        for rank, log in enumerate(self.logs):
            log.output.mute()
            if self._has_an_agent:
                self._dismiss(rank)

    def _dismiss(self, rank: int) -> None:
        self._send(rank, protocol.Shutdown(int(self.logs[rank].has_failed)))
        self._gone.add(rank)
