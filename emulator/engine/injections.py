"""Carrying out the faults that act from outside a rank's code."""

from __future__ import annotations

import functools
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace

from emulator.comm.links.faults import LinkFault, lasting_injections
from emulator.comm.protocol import Inject
from emulator.comm.stores.servers import StoreServers
from emulator.comm.world import RankTask, World
from emulator.engine.signals import Signals
from emulator.model.faults.fault import DEADLY, FROM_OUTSIDE, Fault, FaultKind
from emulator.model.job import Job
from emulator.model.source import ErrorInfo
from emulator.model.trace.injections import Injection


class Injections:
    def __init__(
        self,
        world: World,
        servers: StoreServers,
        signals: Signals,
        interrupt: Callable[[LinkFault], None],
        kill: Callable[[RankTask, Injection, int], None],
    ) -> None:
        self._world = world
        self._interrupt = interrupt
        self._servers = servers
        self._signals = signals
        self._kill = kill
        self._preempted: dict[RankTask, Fault] = {}
        for fault in world.trace.faults:
            if fault.has_timer:
                delay = max(fault.trigger.at - world.now, 0)
                world.after(delay, functools.partial(self._on_timer, fault))

    def inherit(self, earlier: World, earlier_job: Job, job: Job) -> None:
        world, fired = self._world, [fault.injection for fault in earlier.network.faults]
        for injection in lasting_injections(fired, earlier_job, job, world.now):
            world.network.faults.append(world.traffic.add_fault(injection))
            world.trace.injections.append(injection)

    def _victims(self, fault: Fault, otherwise: tuple[int, ...]) -> tuple[int, ...]:
        if fault.kind is FaultKind.STORE_CRASH:
            return self._servers.host_ranks()
        ranks = self._world.ranks  # a parent may have started fewer than the fault names
        named = fault.part.ranks if fault.part else fault.side or otherwise
        return tuple(rank for rank in named if rank < len(ranks) and ranks[rank].alive)

    def _on_timer(self, fault: Fault) -> None:
        victims = self._victims(fault, fault.ranks)
        if victims or fault.part or fault.kind is FaultKind.STORE_CRASH:
            self._inject(Injection(fault, self._world.now, victims))

    def on_request(self, rank: RankTask, request: Inject) -> None:
        fault = self._world.trace.faults[request.fault]
        victims = self._victims(fault, (rank.index,))
        self._inject(Injection(fault, self._world.now, victims, rank.index, *request[1:]))

    def _inject(self, injection: Injection) -> None:
        world, fault = self._world, injection.fault
        world.trace.injections.append(injection)
        world.digest.event(world.now, injection.rank, f"fault {fault.kind.value}")
        if fault.kind not in FROM_OUTSIDE:
            return
        victims = [world.ranks[rank] for rank in injection.victims]
        if fault.kind is FaultKind.PREEMPT:
            self._preempted |= dict.fromkeys(victims, fault)
            kill = functools.partial(self._end_preempted, injection)
            self._signals.terminate(victims, fault.grace, kill)
            return
        link_fault = world.traffic.add_fault(injection)
        if fault.kind not in DEADLY or fault.silent:
            world.network.faults.append(link_fault)
        if link_fault.stops_transfers:
            self._interrupt(link_fault)
        if fault.kind is FaultKind.STORE_CRASH:
            self._servers.crash_launchers_stores()
        for rank in victims:
            if fault.kind is FaultKind.STALL:
                for task in rank.tasks:
                    task.frozen_until = max(task.frozen_until, injection.until)
            elif fault.kind in DEADLY:
                self._kill(rank, injection, signal.SIGKILL)

    def _end_preempted(self, injection: Injection, ranks: Sequence[RankTask], number: int) -> None:
        self._interrupt(LinkFault(replace(injection, victims=tuple(r.index for r in ranks))))
        for rank in ranks:
            self._kill(rank, injection, number)

    def cause_of(self, rank: RankTask, error: ErrorInfo | None) -> Fault | None:
        """A handler often ends by sending SIGTERM again, and the rank then dies of its fault."""
        return self._preempted.get(rank) if error and error.type == "SIGTERM" else None
