"""The life of an NCCL or UCC operation: queued on a stream, started, met, and completed.

The kth collective of a group meets every member's kth. A peer's death is never noticed.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence

from emulator.backends import ordered_delivery
from emulator.backends.nccl import nccl2
from emulator.backends.nccl import rules as nccl
from emulator.backends.stores import ErrorReply
from emulator.backends.ucc import rules as ucc
from emulator.comm.communicators import Communicators, Seat
from emulator.comm.links.faults import LinkFault
from emulator.comm.nccl2_watchdog import Nccl2Watchdog
from emulator.comm.protocol import Completion, Post
from emulator.comm.stream_messages import Ending, Messages
from emulator.comm.stream_ops import Kernel
from emulator.comm.transfers import Transfers
from emulator.comm.watchdog import Watchdog
from emulator.comm.world import RankState, World
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.records import Call, Wait

# A collective that has started elsewhere, with its place among deadlines.
Started = tuple[Seat, Post, Call, int]


class Streams:
    def __init__(self, world: World, communicators: Communicators) -> None:
        self._world = world
        self._seats = communicators.seats
        self._kernels: defaultdict[int, dict[int, Kernel]] = defaultdict(dict)
        self._calls: defaultdict[int, dict[int, Call]] = defaultdict(dict)  # over or not
        self._ucc_order: defaultdict[int, deque[Kernel]] = defaultdict(deque)
        self._slots: defaultdict[object, dict[int, Kernel]] = defaultdict(dict)
        self._ended: Counter[object] = Counter()  # of each slot's
        self._transfers: Transfers[Kernel] = Transfers(world, self._finish, self._has_its_partners)
        self._messages = Messages(world.choices, self._transfer)
        self._watchdog = Watchdog(world, communicators, self.abort)
        self._nccl2_watchdog = Nccl2Watchdog(world, communicators, self._end_the_operations)
        self.before_meeting: Callable[[tuple[int, int]], None] = lambda key: None
        world.after_trimming = self._forget_the_trimmed

    def _forget_the_trimmed(self) -> None:
        for rank, calls in self._calls.items():
            self._calls[rank] = {op: call for op, call in calls.items() if not call.is_trimmed}

    def holds(self, rank: RankState, op: int) -> bool:
        return op in self._kernels[rank.index]

    def post(self, rank: RankState, post: Post) -> None:
        assert post.launch is not None
        seat, own = self._seats[rank.index][post.group], self._kernels[rank.index]
        call = self._world.record_call(rank, seat.group, seat.position, post)
        kernel = own[post.op] = Kernel(seat, post, post.launch, call, next(self._world.order))
        call.started = None
        if post.rejected is not None:
            self._world.fail(kernel.as_wait(), post.rejected)
            self._end(kernel, Completion(post.op, error=post.rejected))
            return
        kernel.behind = [own[op] for op in post.launch.after if op in own]
        self.link(call, post)
        for earlier in kernel.behind:
            earlier.ahead_of.append(kernel)
        seat.enqueued = post.launch.number
        if seat.watch is None:
            self._ucc_order[rank.index].append(kernel)
        self._arm(kernel)
        if not kernel.behind:
            self._start(kernel)

    def link(self, call: Call, post: Post) -> None:
        """Note in the trace what the call was queued behind."""
        assert post.launch is not None
        calls = self._calls[call.rank]
        calls[post.op], call.after = call, tuple(filter(None, map(calls.get, post.launch.after)))

    def is_meeting(self, key: tuple[int, int]) -> bool:
        return key in self._slots

    def adopt_waiting(self, members: Sequence[Started]) -> None:
        for member in members:
            self._arm(self._adopt(*member))

    def adopt_under_way(self, members: Sequence[Started]) -> Callable[[], None]:
        """The caller is to say when the bytes are across."""
        kernels = [self._adopt(*member) for member in members]
        for kernel in kernels if self._world.traffic.can_outlast_a_timeout(kernels[0].call) else ():
            self._arm(kernel)
        return self._transfers.set_off([(it, Completion(it.post.op)) for it in kernels])

    def _adopt(self, seat: Seat, post: Post, call: Call, order: int) -> Kernel:
        assert post.launch is not None
        kernel = Kernel(seat, post, post.launch, call, order, slot=(post.group, post.seq))
        self._kernels[call.rank][post.op] = self._slots[kernel.slot][call.position] = kernel
        if seat.watch is None:
            self._ucc_order[call.rank].append(kernel)
        return kernel

    def _watchdog_of(self, seat: Seat) -> Watchdog:
        return self._nccl2_watchdog if seat.is_nccl2 else self._watchdog

    def _arm(self, kernel: Kernel) -> None:
        if kernel.seat.watch is not None:
            self._watchdog_of(kernel.seat).watch(kernel)
        elif kernel.post.timeout:
            left = max(kernel.call.posted + kernel.post.timeout - self._world.now, 0)
            kernel.deadline = self._world.deadline(left, lambda: self._expire(kernel), kernel.order)

    def _expire(self, kernel: Kernel) -> None:
        rank, signature = kernel.seat.rank, kernel.call.signature
        if kernel.deadline and not self._world.put_off(rank, lambda: self._expire(kernel)):
            rank.host.log(ucc.timeout_log(kernel.post.timeout, signature.kind.value))
            self._world.fail(kernel.as_wait(), ucc.TIMED_OUT)
            kernel.call.error, kernel.ending = ucc.TIMED_OUT, None
            self._transfers.pass_on_the_holdup(kernel, self._expiring_behind(kernel))
            self._finish(kernel, Completion(kernel.post.op, error=ucc.TIMED_OUT))

    def _expiring_behind(self, kernel: Kernel) -> list[Kernel]:
        now = self._world.now
        return [it for it in kernel.ahead_of if 0 < it.post.timeout <= now - it.call.posted]

    def _start(self, kernel: Kernel) -> None:
        call = kernel.call
        call.started = self._world.now
        if call.signature.kind in POINT_TO_POINT:
            self._messages.offer(kernel)
            return
        key = kernel.slot = call.group.id, call.seq
        self.before_meeting(key)
        slot = self._slots[key]
        slot[call.position] = kernel
        if len(slot) == len(call.group.members) and self._has_its_partners(kernel):
            self._meet([slot[position] for position in range(len(slot))])

    def _meet(self, members: list[Kernel]) -> None:
        sides = [(it.call.signature, it.post.parts) for it in members]
        meeting = ordered_delivery.OrderedExchange(members[0].call.group.backend, sides)
        if meeting.can_end():
            result = meeting.result if self._world.moves_data else lambda position: ()
            self._transfer(
                [(it, Completion(it.post.op, result(at))) for at, it in enumerate(members)]
            )

    def _transfer(self, endings: list[Ending]) -> None:
        call = self._world.traffic.representative(kernel.call for kernel, _ in endings)
        self._transfers.start(call, self._world.jitter(endings[0][0].call), endings)

    def _has_its_partners(self, kernel: Kernel) -> bool:
        if kernel.slot is not None:
            calls = [other.call for other in self._slots[kernel.slot].values()]
        else:
            partner = kernel.call.partner
            calls = [kernel.call, *([partner] if partner and not partner.was_buffered else [])]
        return not any(self._has_given_up(call) for call in calls)

    def _has_given_up(self, call: Call) -> bool:
        if call.ended is not None:
            return call.error is not None
        has_expired = call.error is not None and self._seats[call.rank][call.group.id].gives_up
        return has_expired or not self._world.ranks[call.rank].alive

    def _finish(self, kernel: Kernel, completion: Completion) -> None:
        if kernel.seat.watch is not None:
            self._end(kernel, completion)
            return
        kernel.held_back, order = completion, self._ucc_order[kernel.call.rank]
        kernel.call_off_deadline()
        self._make_way(kernel)
        while order and (first := order[0].held_back) is not None:
            self._end(order.popleft(), first)

    def _end(self, kernel: Kernel, completion: Completion) -> None:
        call, world = kernel.call, self._world
        if call.ended is not None or not kernel.seat.rank.alive:
            return
        call.ended, call.error = world.now, call.error or completion.error
        kernel.call_off_deadline()
        del self._kernels[call.rank][completion.op]
        if completion.error is None:
            kernel.seat.completed = kernel.launch.number
        world.digest.event(world.now, call.rank, completion.op, completion.source)
        world.complete(kernel.seat.rank, completion)
        self._make_way(kernel)
        if (key := kernel.slot) is not None:
            self._ended[key] += 1
            if self._ended[key] == len(call.group.members):
                del self._slots[key], self._ended[key]

    def _make_way(self, kernel: Kernel) -> None:
        followers, kernel.ahead_of = kernel.ahead_of, []
        for follower in followers:
            follower.behind.remove(kernel)
            if not follower.behind:
                self._world.after(0, lambda it=follower: self._start_if_wanted(it))  # type: ignore[misc]

    def _start_if_wanted(self, kernel: Kernel) -> None:
        if not self._has_given_up(kernel.call):
            self._start(kernel)

    def begin_wait(self, rank: RankState, op: int, timeout: int | None) -> Call:
        """The call that holds this one up."""
        kernel = self._kernels[rank.index][op]
        return (self._ucc_order[rank.index][0] if kernel.held_back else kernel).head().call

    def limits_the_wait(self, rank: RankState, op: int) -> bool:
        return True

    def time_out_the_wait(self, rank: RankState, op: int, wait: Wait) -> ErrorReply:
        kernel = self._kernels[rank.index][op]
        message = self._watchdog_of(kernel.seat).time_out_a_blocking_wait(kernel, wait)
        return ErrorReply("DistBackendError", message)

    def abort(self, seat: Seat) -> None:
        """It ends this member's operations, and tells no peer."""
        seat.is_closed = True
        self._end_the_operations(seat)

    def _end_the_operations(self, seat: Seat) -> None:
        error = nccl2.WORK_FAILED if seat.is_nccl2 else nccl.aborted(seat.position)
        for kernel in list(self._kernels[seat.rank.index].values()):
            if kernel.seat is seat:
                self._end(kernel, Completion(kernel.post.op, error=error))

    def leave(self, rank: RankState, group: int | None = None) -> None:
        for number, seat in self._seats[rank.index].items():
            if number == group:
                self.abort(seat)
            seat.is_closed |= group is None
        for kernel in self._kernels[rank.index].values() if group is None else ():
            kernel.call_off_deadline()

    def interrupt(self, trouble: LinkFault) -> None:
        self._world.unload()
        in_flight = [kernel for _, own in sorted(self._kernels.items()) for kernel in own.values()]
        for kernel in self._transfers.interrupt(in_flight, trouble):
            self._arm(kernel)
