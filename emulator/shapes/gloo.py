"""Gloo on shapes."""

from __future__ import annotations

from dataclasses import dataclass

from emulator.backends.gloo import rules as gloo
from emulator.comm.protocol import CloseGroup, Completion, Drop, JoinGroup, Post
from emulator.model.operations import Kind, Signature
from emulator.model.units import MILLISECOND, SECOND, from_seconds
from emulator.shapes.backend import Backend, WhenOver, Work
from emulator.shapes.calls import Invocation
from emulator.shapes.player import Flight, Play, Player, Raised, as_torch_takes_it

DEFAULT_TIMEOUT = 1800 * SECOND


@dataclass(eq=False)
class GlooWork:
    player: Player
    call: Invocation
    flights: list[Flight]
    after_wait: WhenOver | None = None

    def wait(self, timeout: int = 0) -> Play[None]:
        player, call = self.player, self.call
        site = call.site if call.is_blocking and not call.is_message else player.site
        limit = None if call.kind is Kind.REDUCE_SCATTER else timeout or None
        for flight in self.flights:
            yield from player.wait(flight, site, limit)
        errors = list(filter(None, map(player.heed, self.flights)))
        if action := self.after_wait:
            self.after_wait = None
            yield from action(not errors)
        if errors:
            raise errors[0]

    def when_over(self, action: WhenOver) -> None:
        if self.call.is_message or self.call.kind is Kind.REDUCE_SCATTER:  # these have no future
            self.after_wait = action
        else:
            self.flights[0].on_landing.append(lambda ending: action(ending.error is None))

    def let_go(self) -> None:
        if self.call.is_message and not self.flights[0].done:
            self.player.tell(Drop(self.flights[0].op))


class Gloo(Backend):
    __slots__ = ()

    def join(self) -> Play[None]:
        player = self.player
        self.id = yield from player.ask(JoinGroup(self.enrolment, player.site, self.timeout))

    def issue(self, call: Invocation, again: Work | None = None) -> Play[Work | None]:
        if call.kind is Kind.MONITORED_BARRIER:
            yield from self._monitored_barrier(call)
            return None
        parts = enumerate(call.signatures_on_gloo)
        flights = [self._post(call, it, self.timeout, continues=at > 0) for at, it in parts]
        return GlooWork(self.player, call, flights)

    def _post(
        self, call: Invocation, signature: Signature, timeout: int, continues: bool
    ) -> Flight:
        flight, seq = self.new_flight(call.kind)
        about = signature, call.site, timeout
        self.player.tell(Post(flight.op, self.id, seq, *about, continues=continues))
        return flight

    def _monitored_barrier(self, call: Invocation) -> Play[None]:
        player, position = self.player, self.enrolment.position
        given = call.options.timeout or from_seconds(player.job.timeout or 0)
        timeout = as_torch_takes_it(given or DEFAULT_TIMEOUT) // MILLISECOND * MILLISECOND
        timeout = timeout if position == 0 else self.timeout
        flight = self._post(call, call.signature, timeout, continues=False)
        yield from player.wait(flight, call.site)
        if error := player.heed(flight):
            missing, name_all = flight.missing or range(1, call.size), call.options.wait_all_ranks
            cause = error.message
            message = gloo.monitored_barrier_failed(position, missing, timeout, name_all, cause)
            raise Raised("RuntimeError", message, cause)

    def abandon(self) -> None:
        """It finishes its collectives, and then closes its connections."""
        if awaited := [it for it in self.in_flight() if it.is_awaited_at_exit]:
            awaited[-1].on_landing.insert(0, self._try_again)
        else:
            self.player.tell(CloseGroup(self.id))

    def _try_again(self, ending: Completion) -> Play[None]:
        self.abandon()
        yield from ()
