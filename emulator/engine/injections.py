"""Carrying out the faults that act from outside a rank's code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from emulator.comm.protocol import Inject
from emulator.comm.stores.servers import Servers
from emulator.comm.streams import Streams
from emulator.comm.transport import Transport
from emulator.comm.world import RankState, World
from emulator.model.faults.fault import (
    DEADLY,
    EVERY_ATTEMPT,
    FROM_OUTSIDE,
    ON_THE_NETWORK,
    Fault,
    FaultKind,
)
from emulator.model.trace.records import Injection


class Injections:
    def __init__(
        self,
        world: World,
        transports: Callable[[], Sequence[Transport | Streams]],
        servers: Servers,
        kill: Callable[[RankState, Injection], None],
    ) -> None:
        self._world = world
        self._transports = transports
        self._servers = servers
        self._kill = kill
        for fault in world.trace.faults:
            if fault.has_timer:
                delay = max(fault.trigger.at - world.now, 0)
                world.after(delay, functools.partial(self._on_timer, fault))

    def inherit(self, earlier: World) -> None:
        """A restart mends no link. A fault for every attempt is set off anew instead."""
        for trouble in earlier.network.troubles:
            fault, world = trouble.injection.fault, self._world
            is_lasting = fault.kind in ON_THE_NETWORK and fault.attempt != EVERY_ATTEMPT
            if is_lasting and world.now < trouble.injection.until:
                world.network.troubles.append(world.traffic.strike(trouble.injection))
                world.trace.injections.append(trouble.injection)

    def _victims(self, fault: Fault, otherwise: tuple[int, ...]) -> tuple[int, ...]:
        if fault.kind is FaultKind.STORE_CRASH:
            return self._servers.hosts()
        ranks = self._world.ranks  # a parent may have started fewer than the fault names
        meant = fault.part.ranks if fault.part else fault.side or otherwise
        return tuple(r for r in meant if r < len(ranks) and ranks[r].alive)

    def _on_timer(self, fault: Fault) -> None:
        victims = self._victims(fault, fault.ranks)
        if victims or fault.part or fault.kind is FaultKind.STORE_CRASH:
            self._carry_out(Injection(fault, self._world.now, victims))

    def on_request(self, rank: RankState, request: Inject) -> None:
        fault = self._world.trace.faults[request.fault]
        victims = self._victims(fault, (rank.index,))
        self._carry_out(Injection(fault, self._world.now, victims, rank.index, *request[1:]))

    def _carry_out(self, injection: Injection) -> None:
        world, fault = self._world, injection.fault
        world.trace.injections.append(injection)
        world.digest.event(world.now, injection.rank, f"fault {fault.kind.value}")
        if fault.kind not in FROM_OUTSIDE:
            return
        victims = [world.ranks[rank] for rank in injection.victims]
        trouble = world.traffic.strike(injection)
        if fault.kind not in DEADLY or fault.silent:
            world.network.troubles.append(trouble)
        for transport in self._transports() if trouble.stops_things else ():
            transport.interrupt(trouble)
        if fault.kind is FaultKind.STORE_CRASH:
            self._servers.crash()
        for rank in victims:
            if fault.kind is FaultKind.STALL:
                rank.frozen_until = max(rank.frozen_until, injection.until)
            elif fault.kind in DEADLY:
                self._kill(rank, injection)
