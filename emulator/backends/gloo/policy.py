"""Gloo in the engine.

Two worker threads run a member's collectives, and a member finishes as soon as those that it needs
have started. A member that times out or exits closes its connections, and its neighbours in the
algorithm fail a moment later.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import partial

from emulator.backends.gloo import messages, routes, rules
from emulator.backends.gloo.collective import GlooCollective, match_key
from emulator.backends.gloo.delivery import Exchange
from emulator.backends.gloo.members import Closure, Connections, GlooMember, GlooOperation
from emulator.backends.in_flight import LiveGroup
from emulator.backends.policy import Policy
from emulator.backends.stores import ErrorReply
from emulator.kernel.tasks import Task
from emulator.model.borrowed_buffers import BufferOwnerGoneError
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.trace.calls import Call
from emulator.model.trace.waits import Failure, RankWait


class GlooPolicy(Policy[GlooMember]):
    needs = staticmethod(rules.needs)

    def connect(self, group: LiveGroup, ranks: Sequence[Task]) -> list[GlooMember]:
        connections = Connections()
        return [
            GlooMember(rank, group, position, self._expire, connections)
            for position, rank in enumerate(ranks)
        ]

    def submit(self, operation: GlooOperation) -> None:
        member, kind = operation.member, operation.call.signature.kind
        if kind in POINT_TO_POINT:
            self._start_message(operation)
        elif not (member.running or member.queued) or kind is OpKind.MONITORED_BARRIER:
            self.start(operation)  # a monitored barrier runs on the caller's thread
        else:
            member.queued.append(operation)
            self._fill_workers(member)

    def _fill_workers(self, member: GlooMember) -> None:
        while member.queued and len(member.running) < member.worker_threads:
            if member.running and member.queued[0].call.signature.kind is OpKind.BARRIER:
                return  # a barrier first waits for the work before it
            self.start(member.queued.popleft())

    def start(self, operation: GlooOperation) -> None:
        call, now = operation.call, self.scheduler.now
        operation.member.running.append(operation)
        if rules.is_local(call.signature):
            self.complete(operation)
            return
        collective: GlooCollective = self.run.join(operation, match_key(call), GlooCollective)
        if operation.member.connections.closed and self._fail_if_cut_off(operation):
            return
        if ready := collective.arrive(operation, now):
            try:
                self._exchange(ready, collective.exchange, call)
            except BufferOwnerGoneError as gone:
                # That rank's next turn shows how it died, and the others then lose their peer.
                lost = next(other for other in ready if other.post.payload is gone.buffer)
                self.complete(lost, "gone")
        if not operation.is_under_way and call.ended is None:
            self._set_deadline(operation, operation.post.timeout)

    def _exchange(self, ready: list[GlooOperation], exchange: Exchange, last: Call) -> None:
        intact, jitter = [], self.run.jitter(last)
        for operation in ready:
            position = operation.call.position
            if not exchange.is_uniform and (overrun := exchange.overrun(position)):
                self._abort_after(last, jitter, operation, *overrun)
            elif exchange.is_uniform or not exchange.is_garbled(position):
                operation.result = exchange.result(position)
                intact.append(operation)
        self.run.transfer(last, jitter, intact)

    def _start_message(self, operation: GlooOperation) -> None:
        member, call = operation.member, operation.call
        member.messages[operation] = operation.post.timeout
        member.connections.correspondents[call.signature.peer].add(member.position)
        if self._fail_if_cut_off(operation):
            return
        partner = messages.find_partner(operation, self.scheduler.choices)
        if partner is None:
            messages.offer(operation)
            return
        call.partner, partner.call.partner = partner.call, call
        is_send = call.signature.kind is OpKind.SEND
        send, recv = (operation, partner) if is_send else (partner, operation)
        jitter = self.run.jitter(send.call)
        self.run.transfer(send.call, jitter, [send])
        sent, room = send.call.signature.nbytes, recv.call.signature.nbytes
        if sent > room:
            recv.is_under_way = True
            self._abort_after(send.call, jitter, recv, sent, room)
        else:
            recv.result, recv.source = send.post.parts, send.call.position
            self.run.transfer(send.call, jitter, [recv])

    def _abort_after(
        self, call: Call, jitter: int, victim: GlooOperation, sent: int, room: int
    ) -> None:
        """A rank that is sent more than it has room for aborts when the data arrives."""

        def abort() -> None:
            last_words = victim.call.error = rules.overrun(sent, room)
            self.run.fail(victim.as_wait(), last_words)
            self.run.abort(victim.member.rank, last_words)

        victim.cancel_deadline()
        self.scheduler.after(self.run.duration(call) + jitter, abort)

    def has_partners(self, operation: GlooOperation) -> bool:
        call, closed = operation.call, operation.member.connections.closed
        if call.position in closed:
            return False
        if (partner := call.partner) is not None:
            has_sent = partner.ended is not None and partner.error is None
            return has_sent or (partner.ended is None and partner.position not in closed)
        collective: GlooCollective = operation.collective
        needed = rules.needs(call.signature, call.position, collective.size)
        if needed is None:
            return len(collective.present) == collective.size
        return all(position in collective.present for position in needed)

    def on_interrupted(self, operation: GlooOperation) -> None:
        operation.member.connections.to_check.add(operation.call.position)
        self._set_deadline(operation, operation.post.timeout)

    def complete(
        self, operation: GlooOperation, error: str | None = None, missing: tuple[int, ...] = ()
    ) -> None:
        if operation.call.ended is not None:
            return
        self.run.end(operation, error, missing)
        member = operation.member
        if operation in member.running:
            member.running.remove(operation)
            self._leave_collective(operation)
            if member.queued:
                # Not at once: a long queue on a closed group would recurse too deep.
                self.scheduler.after(0, partial(self._fill_workers, member))
        elif operation in member.messages:
            messages.withdraw(operation)

    def _leave_collective(self, operation: GlooOperation) -> None:
        if operation.collective is not None:
            if not operation.is_under_way:  # a member that has given up passes nothing on
                operation.collective.present.pop(operation.call.position, None)
            self.run.leave_collective(operation)

    def begin_wait(self, operation: GlooOperation, timeout: int | None) -> Call:
        """A message has no deadline until now."""
        member = operation.member
        if operation.collective is not None:
            return operation.call
        if operation not in member.messages:
            return member.running[0].call if member.running else operation.call
        if not (operation.has_deadline or operation.is_under_way):
            self._set_deadline(operation, timeout or operation.post.timeout)
        return operation.call

    def time_out_wait(self, operation: GlooOperation, wait: RankWait) -> ErrorReply:
        self.run.fail(wait, rules.WAIT_TIMED_OUT)
        return ErrorReply("RuntimeError", rules.WAIT_TIMED_OUT)

    def drop(self, operation: GlooOperation) -> None:
        operation.call.dropped = True
        if not operation.is_under_way:
            self.complete(operation, "dropped")

    def _set_deadline(self, operation: GlooOperation, timeout: int) -> None:
        if timeout:
            if operation in operation.member.messages:
                operation.member.messages[operation] = timeout
            self.scheduler.set_deadline(operation, self.scheduler.now + timeout)

    def _expire(self, operation: GlooOperation) -> None:
        member, signature, scheduler = operation.member, operation.call.signature, self.scheduler
        if not operation.has_deadline or scheduler.defer_while_frozen(
            member.rank, operation.expire
        ):
            return
        timeout = member.messages.get(operation, operation.post.timeout)
        started: frozenset[int] = frozenset()
        if operation.collective is not None:
            arrivals = operation.collective.arrivals
            if (
                due := arrivals.last_progress(signature, member.position) + timeout
            ) > scheduler.now:
                scheduler.set_deadline(operation, due)
                return
            started = arrivals.positions
        size, outages = member.group.size, self.run.outages(operation)
        is_sending = routes.is_left_sending(signature, member.position, size, started, outages)
        failure = self._fail(operation, rules.timed_out(is_sending, timeout))
        self._close(member, Closure(rules.peer_closed(member.rank.index), failure))

    def _fail(
        self,
        operation: GlooOperation,
        message: str,
        closed_by: int | None = None,
        follows: Failure | None = None,
    ) -> Failure:
        missing: tuple[int, ...] = ()
        if operation.call.signature.kind is OpKind.MONITORED_BARRIER:
            collective, outages = operation.collective, self.run.outages(operation)
            absent = collective.arrivals.missing
            missing = routes.unheard_in_a_monitored_barrier(absent, collective.size, outages)
        failure = self.run.fail(operation.as_wait(), message, closed_by, follows)
        self.complete(operation, message, missing)
        return failure

    def close(self, member: GlooMember) -> None:
        self.on_exit(member, was_killed=False)

    def on_exit(self, member: GlooMember, was_killed: bool) -> None:
        describe = rules.peer_reset if was_killed else rules.peer_closed
        self._close(member, Closure(describe(member.rank.index)))

    def _close(self, member: GlooMember, closure: Closure) -> None:
        connections, now = member.connections, self.scheduler.now
        if member.position in connections.closed:
            return
        connections.close(member.position, closure)
        if closure.timeout is None:
            member.queued.clear()
            for operation in (*member.running, *member.messages):
                if not operation.is_under_way:
                    operation.cancel_deadline()
                    self._leave_collective(operation)
            member.running.clear()
            member.messages.clear()
        else:
            self._check_connections(member)
        if connections.last_closed_at != now:  # one announcement serves all that close together
            connections.last_closed_at = now
            self.scheduler.after(rules.LATENCY, partial(self._announce, member.group, connections))

    def _announce(self, group: LiveGroup, connections: Connections) -> None:
        """Lets the members that talk to a closed one notice. The others need not be visited."""
        affected, connections.to_check = connections.to_check, set()
        closed, connections.unannounced = connections.unannounced, []
        for position in closed:
            affected |= connections.correspondents[position]
        for collective in group.collectives.values():
            if collective.present:
                affected.update(rules.observers(collective.exchange.first, closed, group.size))
        for position in sorted(affected):
            self._check_connections(group.members[position])

    def _check_connections(self, member: GlooMember) -> None:
        for operation in (*member.running, *member.messages):
            if not operation.is_under_way:
                self._fail_if_cut_off(operation)

    def _fail_if_cut_off(self, operation: GlooOperation) -> bool:
        member, closed = operation.member, operation.member.connections.closed
        if own := closed.get(member.position):
            self._fail(operation, rules.CLOSED_BY_TIMEOUT, follows=own.timeout)
            return True
        lost = self._lost_peer(operation) if closed else None
        if lost is not None:
            peer = member.group.members[lost].rank.index
            self._fail(operation, closed[lost].message, peer, closed[lost].timeout)
        return lost is not None

    def _lost_peer(self, operation: GlooOperation) -> int | None:
        member, signature = operation.member, operation.call.signature
        connections, size, collective = member.connections, member.group.size, operation.collective
        peers: Collection[int]
        if (partner := operation.call.partner) and partner.ended is not None and not partner.error:
            return None  # its data is on the way, ahead of the closing
        if collective is None:
            # A receive from any source is tied to no connection, so only its timeout ends it.
            peers, needed = () if signature.peer is None else (signature.peer,), None
        else:
            peers = rules.neighbours(signature, member.position, size)
            needed = rules.needs(signature, member.position, size)
        for peer in connections.closed_in_order if isinstance(peers, range) else peers:
            if peer in connections.closed:
                connections.to_check.add(member.position)
                is_needed = not needed or peer in needed
                has_served = collective is not None and collective.has_served(peer)
                if is_needed and not has_served and self._hears_from(member, peer):
                    return peer
        return None

    def _hears_from(self, member: GlooMember, position: int) -> bool:
        """Word of a closed connection does not cross a cut link until that link heals."""
        until = self.run.cut_until(member.group.members[position].rank.index, member.rank.index)
        if until is not None and until < math.inf:
            delay = int(until) - self.scheduler.now
            self.scheduler.after(delay, partial(self._check_connections, member))
        return until is None


POLICY = GlooPolicy
