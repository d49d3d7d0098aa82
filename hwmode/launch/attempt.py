"""One attempt of a run, in real time: collecting the ranks' logs, and injecting faults."""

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
from emulator.hosts.process.host import error_of_exit_code
from emulator.hosts.process.stacks import STACK_SIGNAL
from emulator.model.faults.fault import DEADLY, FROM_OUTSIDE, ON_THE_NETWORK, Fault, FaultKind
from emulator.model.job import MONITOR_INTERVAL, TEARDOWN_GRACE, Job
from emulator.model.trace.injections import Injection
from emulator.model.trace.waits import RankEnd, Status
from emulator.model.units import MILLISECOND, SECOND, from_seconds
from emulator.runtime.output import Echo
from hwmode import protocol
from hwmode.launch.worker_pool import START_TIMEOUT, Worker
from hwmode.network.run_network import RunNetwork
from hwmode.record import entries
from hwmode.record.rank_log import RankLog, Termination
from hwmode.settings import Hardware

_SHORTEST_GRACE = SECOND  # real time; the time scale does not shorten the work of a handler
_STACK_DUMP_WAIT = 200 * MILLISECOND


class AttemptMonitor:
    """Its times are the job's: real time since the run began, divided by the time scale."""

    def __init__(
        self,
        job: Job,
        hardware: Hardware,
        workers: Sequence[Worker],
        network: RunNetwork | None,
        echo: Echo | None,
    ) -> None:
        self.logs = [RankLog(rank, echo) for rank in range(len(workers))]
        self.injections: list[Injection] = []
        self._job, self._hardware, self._workers = job, hardware, workers
        self._network = network
        self._clock_offsets = [worker.clock_offset() for worker in workers]
        self._start = monotonic_ns()
        self._timers: list[tuple[int, int, Callable[[], None]]] = []
        self._timer_ids = itertools.count()
        self._frozen_until: dict[int, float] = {}
        self._is_tearing_down = False
        self.ended_for_a_join: frozenset[int] = frozenset()

    def _send(self, rank: int, command: protocol.Command) -> None:
        self._workers[rank].send(command)

    def _job_time(self, clock: int) -> int:
        return max(round((clock - self._start) / self._hardware.scale), 0)

    def now(self) -> int:
        return self._job_time(monotonic_ns())

    def _at(self, time: float, action: Callable[[], None]) -> None:
        self._after(self._start + round(time * self._hardware.scale) - monotonic_ns(), action)

    def _after(self, real_delay: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (monotonic_ns() + real_delay, next(self._timer_ids), action))

    def run(self, starts: Sequence[protocol.StartRank]) -> None:
        with selectors.DefaultSelector() as self._selector:
            for rank, (worker, start) in enumerate(zip(self._workers, starts, strict=True)):
                self._selector.register(worker.connection, selectors.EVENT_READ, rank)
                worker.send(start)
            if self._network is not None:
                self._selector.register(self._network, selectors.EVENT_READ)
            if not self._poll_until(self._are_all_ready, from_seconds(START_TIMEOUT)):
                raise MachineError(f"the ranks were not ready after {START_TIMEOUT:g} s")
            self._release_ranks()
            if not self._poll_until(self._is_over, from_seconds(self._hardware.deadline)):
                self._on_deadline()
            self.mark_terminated(Status.STUCK)

    def _release_ranks(self) -> None:
        for log in self.logs:
            if log.process_exit is not None:
                last = log.output.text("stderr").strip().rpartition("\n")[2]
                raise MachineError(f"a rank could not be set up: {last or log.process_exit}")
        self._start = monotonic_ns() - round(self._job.start * self._hardware.scale)
        job, timed = self._job, [fault for fault in self._job.faults if fault.has_timer]
        if self._network is not None:
            self.injections += self._network.start_attempt(job, self._start, self._hardware.scale)
        for fault in timed:
            if fault.kind in ON_THE_NETWORK and fault.trigger.at <= job.start:
                self._on_timer(fault)  # before any rank can connect
            else:
                self._at(fault.trigger.at, functools.partial(self._on_timer, fault))
        for worker in self._workers:
            worker.send(protocol.Proceed())
        if self._job.next_join is not None:
            self._at(self._job.next_join, self._on_join)

    def _are_all_ready(self) -> bool:
        return all(log.is_ready or log.process_exit for log in self.logs)

    def _is_over(self) -> bool:
        alive = [rank for rank, log in enumerate(self.logs) if log.process_exit is None]
        if any(self._frozen_until.get(rank) != math.inf for rank in alive):
            return False
        return not self._timers or not any(self.logs[rank].is_running for rank in alive)

    def _poll_until(self, is_done: Callable[[], bool], timeout: int) -> bool:
        until = monotonic_ns() + timeout
        while not is_done():
            if (now := monotonic_ns()) >= until:
                return False
            if self._timers and self._timers[0][0] <= now:
                heapq.heappop(self._timers)[2]()
                continue
            wake = min(until, self._timers[0][0] if self._timers else until, now + 60 * SECOND)
            for key, _ in self._selector.select((wake - now) / SECOND):
                if key.data is not None:
                    self._on_message(key.data, self._workers[key.data].receive())
                elif self._network is not None:
                    self._network.check()
        return True

    def _on_message(self, rank: int, message: object) -> None:
        log, offset = self.logs[rank], self._clock_offsets[rank]
        if isinstance(message, protocol.RankExited):
            log.process_exit = message._replace(time=self._job_time(message.time + offset))
            if log.has_failed:
                self._on_rank_failure()
            if _is_torn_down(log) and log.end_after_sigterm is None:
                error = error_of_exit_code(message.code, ())
                log.end_after_sigterm = RankEnd(Status.KILLED, log.process_exit.time, error)
        elif isinstance(message, protocol.PipeData):
            for clock, entry in log.decode(message):
                time = self._job_time(clock + offset)
                is_counted = log.add(time, entry)
                if isinstance(entry, Inject) and (is_counted or _is_torn_down(log)):
                    self._on_fault_request(rank, time, entry)
                elif isinstance(entry, Exit) and entry.error:
                    self._on_rank_failure()
                    if not is_counted:
                        log.end_after_sigterm = RankEnd(Status.FAILED, time, entry.error)

    def _victims(self, fault: Fault, default: tuple[int, ...]) -> tuple[int, ...]:
        hosts = [rank for rank, log in enumerate(self.logs) if log.serves_store]
        named = fault.part.ranks if fault.part else fault.side or default
        targets = hosts if fault.kind is FaultKind.STORE_CRASH else named
        present = (rank for rank in targets if rank < len(self.logs))
        return tuple(rank for rank in present if _is_alive(self.logs[rank]))

    def _on_timer(self, fault: Fault) -> None:
        victims = self._victims(fault, fault.ranks)
        if victims or fault.part or fault.kind is FaultKind.STORE_CRASH:
            self._inject(Injection(fault, self.now(), victims))

    def _on_fault_request(self, rank: int, time: int, request: Inject) -> None:
        fault = self._job.faults[request.fault]
        self._inject(Injection(fault, time, self._victims(fault, (rank,)), rank, *request[1:]))
        if fault.kind in entries.COORDINATOR_FAULTS:
            self._send(rank, protocol.Proceed())

    def _inject(self, injection: Injection) -> None:
        fault = injection.fault
        self.injections.append(injection)
        if fault.kind is FaultKind.STORE_CRASH:
            self._workers[0].send(protocol.KillStore())
        if fault.kind in ON_THE_NETWORK:
            assert self._network is not None
            self._network.inject(injection)
            return
        if fault.kind is FaultKind.PREEMPT:
            self._preempt(injection)
            return
        for rank in injection.victims if fault.kind in FROM_OUTSIDE else ():
            if fault.kind in DEADLY and self.logs[rank].is_running:
                self.logs[rank].termination = Termination(Status.FAILED, injection.time, injection)
            if fault.kind is FaultKind.STALL or fault.silent:
                self._freeze(rank, injection)
            else:
                self._send(rank, protocol.SendSignal(signal.SIGKILL))
                self._on_rank_failure()

    def _preempt(self, injection: Injection) -> None:
        for rank in injection.victims:
            self.logs[rank].preemption = injection
            if rank != injection.rank:  # which signals itself, at the right point of its call
                self._send(rank, protocol.Terminate())
        self._kill_after(injection.fault.grace, injection.victims)

    def _kill_after(self, grace: int, ranks: Sequence[int]) -> None:
        real_grace = max(round(grace * self._hardware.scale), min(grace, _SHORTEST_GRACE))
        self._after(real_grace, functools.partial(self._signal, ranks, signal.SIGKILL))

    def _freeze(self, rank: int, injection: Injection) -> None:
        def resume() -> None:
            if self._frozen_until.get(rank) == injection.until:
                self._send(rank, protocol.SendSignal(signal.SIGCONT))

        # A rank that triggered its own stall stops itself.
        if injection.rank != rank or injection.fault.silent:
            self._send(rank, protocol.SendSignal(signal.SIGSTOP))
        self._frozen_until[rank] = max(self._frozen_until.get(rank, 0), injection.until)
        if injection.until < math.inf:
            self._at(injection.until, resume)

    def _on_rank_failure(self) -> None:
        if self._job.tears_down and not self._is_tearing_down:
            self._is_tearing_down = True
            self._after(MONITOR_INTERVAL, self._tear_down)

    def _on_join(self) -> None:
        """If another node has gone meanwhile, the failure that follows ends the attempt."""
        if not (self._is_tearing_down or any(each.fault.takes_nodes for each in self.injections)):
            self._is_tearing_down = True
            self.ended_for_a_join = frozenset(log.rank for log in self.logs if log.is_running)
            self._tear_down()

    def _tear_down(self) -> None:
        """Ends all ranks as torchrun does."""
        self.mark_terminated(Status.KILLED)
        ranks = [log.rank for log in self.logs if log.termination]
        for rank in ranks:
            if _is_torn_down(self.logs[rank]):
                self._send(rank, protocol.Terminate())
            else:  # a silent fault has only stopped it
                self._send(rank, protocol.SendSignal(signal.SIGKILL))
        self._kill_after(TEARDOWN_GRACE, range(len(self.logs)))

    def _signal(self, ranks: Sequence[int], number: int) -> None:
        for rank in ranks:
            self._send(rank, protocol.SendSignal(number))

    def _on_deadline(self) -> None:
        self._timers.clear()
        self.mark_terminated(Status.STUCK, is_overdue=True)
        self._signal(range(len(self.logs)), STACK_SIGNAL)
        self._poll_until(lambda: False, _STACK_DUMP_WAIT)

    def mark_terminated(self, status: Status, is_overdue: bool = False) -> None:
        """Fixes the status of each running rank, before it is signalled."""
        termination = Termination(status, self.now(), is_overdue=is_overdue)
        for log in self.logs:
            if log.is_running:
                log.termination = termination

    def stop(self) -> None:
        """Leaves the supervisors ready for another run, or their agent free to go on."""
        self.mark_terminated(Status.KILLED)
        for worker in self._workers:
            worker.send(protocol.StopRun())
        for worker, log in zip(self._workers, self.logs, strict=True):
            while not isinstance(message := worker.receive(), protocol.RunStopped):
                if isinstance(message, protocol.PipeData) and message.pipe != protocol.RECORDS:
                    log.decode(message)
            log.output.mute()
        if self._job.max_restarts:  # the agent restarts its workers if they fail
            status = bool(self.ended_for_a_join) or any(log.has_failed for log in self.logs)
            for worker in self._workers:
                worker.send(protocol.Shutdown(int(status)))


def _is_torn_down(log: RankLog) -> bool:
    return log.termination is not None and log.termination.status is Status.KILLED


def _is_alive(log: RankLog) -> bool:
    """A rank that the launcher is ending may still be in its handler."""
    return log.is_running or (_is_torn_down(log) and not (log.exit or log.process_exit))
