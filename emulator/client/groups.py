"""One rank's side of a process group: what all backends do to number, post and await a call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from emulator.backends.call_plans import BoundPlan, Plan, Transfer
from emulator.backends.call_policy import CallPolicy
from emulator.client.blocking import Blocking, as_generator
from emulator.client.client import Client
from emulator.client.handles import CallHandle
from emulator.client.invocation import Invocation, as_posted
from emulator.client.pending_ops import GroupState, PendingOp
from emulator.comm.protocol import BlockingPost, Payload, Post, Reply, StreamLaunch
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.calls import QueuePlace
from emulator.model.trace.rank_events import Hazard
from emulator.model.trace.rendezvous import GroupSpec


def world_prefix(attempt: int, earlier_worlds: int = 0) -> str:
    """Each default group needs its own keys, since the store keeps stale addresses."""
    name = f"restart_{earlier_worlds}" if earlier_worlds else "default_pg"
    return f"attempt_{attempt}/{name}" if attempt else name


class GroupOptions(NamedTuple):
    """All that a rank needs to make its side of a group."""

    spec: GroupSpec
    timeout: int
    store_timeout: Callable[[], int]  # the program may change it before the group connects
    variables: Mapping[str, str]  # of the environment
    description: str = "undefined"
    uid: int = 0  # how many groups of this backend the rank made before
    split: tuple[int, int] | None = None  # the parent group, and which of its splits makes this one
    worker_threads: int | None = None  # as in `JoinGroup`


class TensorWatcher(Protocol):
    """Knows which tensors share memory. Only a rank with data has one."""

    def check_for_races(self, call: Invocation, bound: BoundPlan) -> None: ...


class StreamTensorWatcher(TensorWatcher, Protocol):
    def queue(
        self, batch: Sequence[tuple[Any, Any]], own: Any, current: Any
    ) -> tuple[int | None, QueuePlace]:
        """Puts each call, with its watcher and its `StreamOp`, on the backend's own stream.

        Returns when and where they start. If the time is not known yet, their `release` is called
        once it is.
        """


class GroupClient(GroupState):
    __slots__ = ("client", "is_ready", "policy", "position", "size", "spec", "timeout")

    blocking_calls_raise = True  # when the operation fails

    def __init__(self, client: Client, policy: CallPolicy, options: GroupOptions) -> None:
        super().__init__(-1)
        self.client, self.policy, self.timeout = client, policy, options.timeout
        self.spec, self.position, self.size = options.spec, options.spec.position, options.spec.size
        self.is_ready = False  # all the members are connected, and nothing has gone wrong

    def join(self, options: GroupOptions) -> Blocking[None]:
        raise NotImplementedError

    def issue(
        self, call: Invocation, gpu: int | None, watcher: TensorWatcher | None = None
    ) -> Blocking[CallHandle | None]:
        """Checks, plans and posts a call on tensors of that GPU. Returns None if it is over."""
        raise NotImplementedError

    @as_generator
    def abort(self) -> None:
        """Most backends do nothing here."""

    @as_generator
    def shutdown(self) -> None:
        """Most backends do nothing here."""

    def _bind(
        self, call: Invocation, plan: Plan, watcher: TensorWatcher | None
    ) -> BoundPlan | None:
        """Reads the call's tensors, and reports what is wrong with their use."""
        bound = call.tensors and call.tensors.ops.bind(plan, call.spec, call.tensors)
        if plan.misuse and not any(transfer.rejected for transfer in plan.transfers):
            code, what = plan.misuse
            self.client.tell(Hazard(code, f"{call.spec.kind.value} {what}", call.site))
        if watcher is not None and bound is not None:
            watcher.check_for_races(call, bound)
        return bound

    def new_op(self, transfer: Transfer) -> PendingOp:
        seq = self.next_seq(transfer.signature.kind in POINT_TO_POINT)
        return PendingOp(self.client, self, seq, transfer, self.policy.error_type)

    def post(
        self,
        op: PendingOp,
        call: Invocation,
        timeout: int,
        payload: Payload,
        rejected: str | None = None,
        continues: bool = False,
        launch: StreamLaunch | None = None,
        is_mismatch: bool = False,
    ) -> None:
        client, signature = self.client, as_posted(op.signature, call.site)
        marks = tuple([mark.add(signature, continues) for mark in client.marks])
        about = op.id, self.id, op.seq, signature, call.site, timeout, payload
        client.tell(Post(*about, rejected, continues, marks, launch, is_mismatch, call.training))

    def can_run(self, call: Invocation, gpu: int | None) -> bool:
        """Whether a blocking collective without data can be made with `run`."""
        is_idle = self.is_ready and not self.client.in_flight
        return is_idle and (self.id in call.requests or self._is_one_plain_post(call, gpu))

    def _is_one_plain_post(self, call: Invocation, gpu: int | None) -> bool:
        plan = self.policy.plan(call.spec)
        if plan.misuse or len(plan.transfers) != 1:
            return False
        return not (plan.transfers[0].rejected or plan.transfers[0].error_on_arrival)

    def run(self, call: Invocation, gpu: int | None) -> Blocking[None]:
        """Issues a call and waits for its end, in one request.

        Ranks that are in step send the very same request, and the call gets a `PendingOp` only if
        the first reply does not end it.
        """
        client = self.client
        op, seq = client.next_op, self.collectives + 1
        client.next_op, self.collectives = op + 1, seq
        key = op, seq, self.timeout, self._take_place_in_order(call, gpu, op)
        known = call.requests.get(self.id)
        if known is None or known[0] != key:
            known = call.requests[self.id] = key, self._blocking_post(call, op, seq, key[3])
        reply = yield known[1]
        if reply.completions and reply.completions[0].error is None:
            client.now = reply.now
            client.activity += 1
        else:
            yield from self._go_on_waiting(call, reply)

    def _take_place_in_order(self, call: Invocation, gpu: int | None, op: int) -> Hashable:
        """Returns what `_launch_of` needs, for a backend that orders its calls."""
        return None

    def _launch_of(self, call: Invocation, place: Hashable) -> StreamLaunch | None:
        return None

    def _blocking_post(self, call: Invocation, op: int, seq: int, place: Hashable) -> BlockingPost:
        signature = as_posted(self.policy.plan(call.spec).transfers[0].signature, call.site)
        timeout = self.policy.timeout_of(call.spec, self.timeout)
        launch = self._launch_of(call, place)
        return BlockingPost(op, self.id, seq, signature, call.site, timeout, launch=launch)

    def _go_on_waiting(self, call: Invocation, reply: Reply) -> Blocking[None]:
        client, since = self.client, self.client.now
        client.next_op -= 1  # `new_op` hands out the same numbers again
        self.collectives -= 1
        op = self.new_op(self.policy.plan(call.spec).transfers[0])
        yield from client.receive(reply)
        yield from client.wait(op, call.site, since=since)
        if self.blocking_calls_raise:
            op.raise_if_failed()
