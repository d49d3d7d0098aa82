"""The life of an operation: posted, started, matched, and then completed or failed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from emulator.backends.gloo import rules as gloo
from emulator.backends.gloo.delivery import Exchange
from emulator.backends.stores import ErrorReply
from emulator.comm.collectives import Slot, slot_key
from emulator.comm.groups import Closure, LiveGroup, Member, Operation
from emulator.comm.links.faults import LinkFault
from emulator.comm.point_to_point import await_a_partner, find_partner, withdraw
from emulator.comm.protocol import Completion, Post
from emulator.comm.transfers import Transfers
from emulator.comm.world import RankState, World
from emulator.model.borrowed_buffers import BufferOwnerGoneError
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.trace.records import Call, Failure, Group, Wait


class Transport:
    def __init__(self, world: World) -> None:
        self._world = world
        self._members: defaultdict[int, dict[int, Member]] = defaultdict(dict)
        self._operations: defaultdict[int, dict[int, Operation]] = defaultdict(dict)
        self._slots: dict[object, Slot] = {}
        self._transfers: Transfers[Operation] = Transfers(world, self._end, self._has_its_partners)

    def connect(self, name: str, ranks: Sequence[RankState], is_default: bool) -> Group:
        groups = self._world.trace.groups
        record = Group(len(groups), name, tuple(rank.index for rank in ranks), is_default)
        groups.append(record)
        group = LiveGroup(record)
        for position, rank in enumerate(ranks):
            group.members.append(Member(rank, group, position))
            self._members[rank.index][record.id] = group.members[-1]
        return record

    def is_in(self, rank: int, group: Group) -> bool:
        member = self._members[rank][group.id]
        return member.position not in member.group.closed

    def position(self, rank: RankState, group: int) -> int:
        return self._members[rank.index][group].position

    def group_at_rest(self, rank: RankState, post: Post) -> Group | None:
        """The call's group, if it would just wait there for all, with nothing else in its way."""
        group = self._members[rank.index][post.group].group
        is_at_rest = not (self._slots or group.closed) and gloo.is_a_plain_meeting(post.signature)
        return group.record if is_at_rest else None

    def post(self, rank: RankState, post: Post) -> None:
        world = self._world
        member = self._members[rank.index][post.group]
        call = world.record_call(rank, member.group.record, member.position, post)
        operation = self._operations[rank.index][post.op] = Operation(member, post, call)
        if post.rejected is not None:
            if post.is_verdict:
                world.fail(self._as_wait(operation), post.rejected)
            self._end(operation, Completion(post.op, error=post.rejected))
        elif post.signature.kind in POINT_TO_POINT:
            self._offer(operation)
        elif post.signature.kind is Kind.MONITORED_BARRIER:
            self._start(operation)  # it runs on the caller's thread
        elif not (member.running or member.queued):
            self._start(operation)
        else:
            member.queued.append(operation)
            self._fill_workers(member)

    def begin_wait(self, rank: RankState, op: int, timeout: int | None) -> Call:
        """The call that holds this one up. Point to point has no deadline until now."""
        operation = self._operations[rank.index][op]
        member = operation.member
        if operation in member.messages and operation.deadline is None and not operation.under_way:
            self._set_deadline(operation, timeout or operation.post.timeout)
        is_queued = operation.slot is None and operation not in member.messages
        return member.running[0].call if is_queued and member.running else operation.call

    def limits_the_wait(self, rank: RankState, op: int) -> bool:
        """A message takes a wait's timeout for its own."""
        return self._operations[rank.index][op].call.signature.kind not in POINT_TO_POINT

    def time_out_the_wait(self, rank: RankState, op: int, wait: Wait) -> ErrorReply:
        self._world.fail(wait, gloo.WAIT_TIMED_OUT)
        return ErrorReply("RuntimeError", gloo.WAIT_TIMED_OUT)

    def drop(self, rank: RankState, op: int) -> None:
        operation = self._operations[rank.index].get(op)
        if operation is not None:
            operation.call.dropped = True
            if not operation.under_way:
                self._end(operation, Completion(op, error="dropped"))

    def leave(self, rank: RankState, group: int | None = None, abruptly: bool = False) -> None:
        """Close a rank's connections in one group, or in all."""
        message = gloo.peer_reset(rank.index) if abruptly else gloo.peer_closed(rank.index)
        members = self._members[rank.index]
        for member in members.values() if group is None else [members[group]]:
            self._close(member, Closure(message))

    def interrupt(self, trouble: LinkFault) -> None:
        in_flight = [
            operation for _, own in sorted(self._operations.items()) for operation in own.values()
        ]
        for operation in self._transfers.interrupt(in_flight, trouble):
            self._set_deadline(operation, operation.post.timeout)

    def _has_its_partners(self, operation: Operation) -> bool:
        call, group = operation.call, operation.member.group
        if call.position in group.closed:
            return False
        if (partner := call.partner) is not None:
            has_sent = partner.ended is not None and partner.error is None
            return has_sent or (partner.ended is None and partner.position not in group.closed)
        needed = gloo.needs(call.signature, call.position, group.size)
        present = self._slots[operation.slot].present
        return len(present) == group.size if needed is None else present.keys() >= set(needed)

    def _fill_workers(self, member: Member) -> None:
        while member.queued and len(member.running) < gloo.WORKER_THREADS:
            if member.running and member.queued[0].call.signature.kind is Kind.BARRIER:
                return  # a barrier first waits for the work before it
            self._start(member.queued.popleft())

    def _start(self, operation: Operation) -> None:
        member, signature = operation.member, operation.call.signature
        member.running.append(operation)
        if gloo.is_local(signature):
            self._end(operation, Completion(operation.post.op))
            return
        key = operation.slot = slot_key(operation)
        slot = self._slots.get(key) or self._slots.setdefault(key, Slot(member.group.size))
        if member.group.closed and self._fail_if_cut_off(operation):
            return
        if ready := slot.arrive(operation, self._world.now):
            try:
                self._transfer(ready, slot.exchange, operation.call)
            except BufferOwnerGoneError as gone:
                # Its rank's next turn shows how it died, and the others then lose their peer.
                lost = next(it for it in ready if it.post.payload is gone.loan)
                self._end(lost, Completion(lost.post.op, error="gone"))
        if not operation.under_way and operation.call.ended is None:
            self._set_deadline(operation, operation.post.timeout)

    def _transfer(self, ready: list[Operation], exchange: Exchange, last: Call) -> None:
        endings, extra = [], self._world.jitter(last)
        for operation in ready:
            position = operation.member.position
            if not exchange.is_uniform and (overrun := exchange.overrun(position)):
                self._abort_after(last, extra, operation, *overrun)
            elif exchange.is_uniform or not exchange.is_garbled(position):
                result = exchange.result(position) if self._world.moves_data else ()
                endings.append((operation, Completion(operation.post.op, result)))
        self._transfers.start(last, extra, endings)

    def _offer(self, operation: Operation) -> None:
        operation.member.messages[operation] = None
        if self._fail_if_cut_off(operation):
            return
        partner = find_partner(operation, self._world.choices)
        if partner is None:
            await_a_partner(operation)
            return
        operation.call.partner, partner.call.partner = partner.call, operation.call
        is_send = operation.call.signature.kind is Kind.SEND
        send, recv = (operation, partner) if is_send else (partner, operation)
        extra = self._world.jitter(send.call)
        self._transfers.start(send.call, extra, [(send, Completion(send.post.op))])
        sent, room = send.call.signature.nbytes, recv.call.signature.nbytes
        if sent > room:
            recv.under_way = True
            self._abort_after(send.call, extra, recv, sent, room)
        else:
            arrival = Completion(recv.post.op, send.post.parts, source=send.member.position)
            self._transfers.start(send.call, extra, [(recv, arrival)])

    def _abort_after(
        self, call: Call, extra: int, operation: Operation, sent: int, room: int
    ) -> None:
        def abort() -> None:
            last_words = operation.call.error = gloo.overrun(sent, room)
            self._world.fail(self._as_wait(operation), last_words)
            self._world.abort(operation.member.rank, last_words)

        operation.call_off_deadline()
        self._world.after(self._world.traffic.duration(call) + extra, abort)

    def _end(self, operation: Operation, completion: Completion) -> None:
        call, member, world = operation.call, operation.member, self._world
        if call.ended is not None:
            return
        call.ended, call.error = world.now, call.error or completion.error
        operation.call_off_deadline()
        del self._operations[call.rank][completion.op]
        world.digest.event(world.now, call.rank, completion.op, completion.source)
        world.complete(member.rank, completion)
        if operation in member.running:
            member.running.remove(operation)
            self._leave_slot(operation)
            if member.queued:
                # Not at once: a long queue on a closed group would recurse too deep.
                world.after(0, lambda: self._fill_workers(member))
        elif operation in member.messages:
            withdraw(operation)

    def _leave_slot(self, operation: Operation) -> None:
        key = operation.slot
        if slot := self._slots.get(key):
            if not operation.under_way:
                slot.withdraw(operation)
            slot.ended += 1
            if slot.ended == slot.size:
                del self._slots[key]

    def _set_deadline(self, operation: Operation, timeout: int) -> None:
        def expire() -> None:
            member, signature, world = operation.member, operation.call.signature, self._world
            if operation.deadline is None or world.put_off(member.rank, expire):
                return
            if slot := self._slots.get(operation.slot):
                since = gloo.last_progress(signature, member.position, slot.size, slot.started)
                if since + timeout > world.now:
                    operation.deadline = world.deadline(since + timeout - world.now, expire)
                    return
            came = frozenset(slot.started if slot else ())
            sending = gloo.is_left_sending(signature, member.position, member.group.size, came)
            failure = self._fail(operation, gloo.timed_out(sending, timeout))
            self._close(member, Closure(gloo.peer_closed(member.rank.index), failure))

        if timeout:
            operation.deadline = self._world.deadline(timeout, expire)

    def _as_wait(self, operation: Operation) -> Wait:
        call, wait = operation.call, operation.member.rank.wait
        if wait is not None and wait.subject is call:
            return wait
        return Wait(call.rank, call, call.site, call.posted)

    def _fail(
        self,
        operation: Operation,
        message: str,
        closed_by: int | None = None,
        follows: Failure | None = None,
    ) -> Failure:
        missing: tuple[int, ...] = ()
        if operation.call.signature.kind is Kind.MONITORED_BARRIER:
            missing = self._slots[operation.slot].missing()
        failure = self._world.fail(self._as_wait(operation), message, closed_by, follows)
        self._end(operation, Completion(operation.post.op, error=message, missing=missing))
        return failure

    def _close(self, member: Member, closure: Closure) -> None:
        group = member.group
        if member.position in group.closed:
            return
        group.closed[member.position] = closure
        if closure.timeout is None:
            member.queued.clear()
            for operation in (*member.running, *member.messages):
                if not operation.under_way:
                    operation.call_off_deadline()
                    self._leave_slot(operation)
            member.running.clear()
            member.messages.clear()
        else:
            self._notice_closures(member)
        if group.last_closed != self._world.now:  # one look serves all that close together
            group.last_closed = self._world.now
            self._world.after(gloo.LATENCY, lambda: self._spread_closures(group))

    def _spread_closures(self, group: LiveGroup) -> None:
        for member in group.members:
            self._notice_closures(member)

    def _notice_closures(self, member: Member) -> None:
        for operation in (*member.running, *member.messages):
            if not operation.under_way:
                self._fail_if_cut_off(operation)

    def _fail_if_cut_off(self, operation: Operation) -> bool:
        member, closed = operation.member, operation.member.group.closed
        if not closed:
            return False
        if own := closed.get(member.position):
            self._fail(operation, gloo.CLOSED_BY_TIMEOUT, follows=own.timeout)
            return True
        lost = self._lost_peer(operation)
        if lost is not None:
            peer = member.group.members[lost].rank.index
            self._fail(operation, closed[lost].message, peer, closed[lost].timeout)
        return lost is not None

    def _lost_peer(self, operation: Operation) -> int | None:
        group, position = operation.member.group, operation.member.position
        signature = operation.call.signature
        if signature.kind not in POINT_TO_POINT:
            slot = self._slots[operation.slot]
            peers = gloo.neighbours(signature, position, group.size)
            needed = gloo.needs(signature, position, group.size) or range(group.size)
            lost = [
                p for p in peers if p in group.closed and p in needed and not slot.has_served(p)
            ]
        else:
            # A receive from any source is tied to no connection, so only its timeout ends it.
            lost = [signature.peer] if signature.peer in group.closed else []
        return next((p for p in lost if self._hears_from(operation.member, p)), None)

    def _hears_from(self, member: Member, position: int) -> bool:
        """Word of a closed connection does not cross a cut link until that heals."""
        world, hop = self._world, (member.group.members[position].rank.index, member.rank.index)
        obstacle = world.network.obstacle([hop], world.now, delays=False)
        if obstacle is not None and obstacle.until < math.inf:
            world.after(int(obstacle.until) - world.now, lambda: self._notice_closures(member))
        return obstacle is None
