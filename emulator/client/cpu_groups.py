"""Groups like Gloo's, which connect when they are made and run calls on worker threads."""

from __future__ import annotations

from collections.abc import Sequence

from emulator.backends.call_plans import BoundPlan, Plan
from emulator.client.blocking import Blocking
from emulator.client.groups import GroupClient, GroupOptions, TensorWatcher
from emulator.client.handles import CallHandle, WhenOver
from emulator.client.invocation import Invocation
from emulator.client.pending_ops import PendingOp
from emulator.comm.protocol import Drop, JoinGroup
from emulator.model.operations import OpKind
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import Hazard


def waited_twice(kind: OpKind, began: CallSite, site: CallSite) -> Hazard:
    what = f"wait[s] a second time for {kind.value}"
    return Hazard("waited-twice", what, site, (kind.value, began))


class CpuHandle(CallHandle):
    was_waited_for = False
    _after_wait: WhenOver | None = None

    def __init__(
        self,
        group: CpuGroup,
        call: Invocation,
        plan: Plan,
        bound: BoundPlan | None,
        ops: Sequence[PendingOp],
    ) -> None:
        super().__init__(group.client, call, plan, bound, ops)
        self._group, self.is_message = group, call.spec.is_message
        self.on_wait = bound.on_wait if bound else None

    def wait(self, timeout: int = 0) -> Blocking[None]:
        if self.is_message and self.was_waited_for and self.observe_errors() is None:
            yield from self._wait_in_vain(timeout or self._group.message_timeout)
        limit = timeout if timeout and (self.has_future or self.is_message) else None
        for op in self.ops:
            if not op.done:
                yield from self.client.wait(op, self.site_of_a_wait(), limit)
        self.was_waited_for = True
        succeeded = self.observe_errors() is None
        if succeeded and self.on_wait is not None:
            self.on_wait()
        if self._after_wait is not None:
            action, self._after_wait, self.on_wait = self._after_wait, None, None
            yield from action(succeeded)
        for op in self.ops:
            op.raise_if_failed()

    def _wait_in_vain(self, timeout: int) -> Blocking[None]:
        """The backend counts a message's completions, and each wait() uses one up."""
        self.client.tell(waited_twice(self.kind, self.site, self.client.site()))
        yield from self.client.pause(timeout)
        raise RuntimeError(self._group.policy.unmatched_wait_error(self.kind, timeout))

    def when_over(self, action: WhenOver) -> None:
        if self.has_future:
            super().when_over(action)
        else:  # the backend itself learns of the end only in wait()
            self._after_wait = action

    def cancellation(self) -> Drop | None:
        return Drop(self.ops[0].id) if self.is_message and not self.ops[0].done else None


class CpuGroup(GroupClient):
    __slots__ = ("message_timeout",)

    def join(self, options: GroupOptions) -> Blocking[None]:
        self.message_timeout = self.timeout  # a later `set_timeout` reaches only collectives
        site, backend = self.client.site(), self.policy.traits.name
        request = JoinGroup(self.spec, site, self.timeout, backend, options.worker_threads)
        self.id = yield from self.client.request(request)
        self.is_ready = True

    def issue(
        self, call: Invocation, gpu: int | None, watcher: TensorWatcher | None = None
    ) -> Blocking[CpuHandle | None]:
        plan = self.policy.plan(call.spec)
        bound = self._bind(call, plan, watcher)
        usual = self.message_timeout if call.spec.is_message else self.timeout
        timeout, ops = self.policy.timeout_of(call.spec, usual), []
        for index, transfer in enumerate(plan.transfers):
            op, payload = self.new_op(transfer), None
            if bound is not None and call.tensors is not None:
                op.deliver_to(call.tensors.ops, bound.transfers[index])
                payload = bound.transfers[index].read_payload()
            continues = call.continues or index > 0
            self.post(op, call, timeout, payload, transfer.rejected, continues)
            ops.append(op)
        if call.spec.kind is OpKind.MONITORED_BARRIER:
            yield from self._monitor(call, ops[0], timeout)
            return None
        return CpuHandle(self, call, plan, bound, ops)

    def _is_one_plain_post(self, call: Invocation, gpu: int | None) -> bool:
        is_monitored = call.spec.kind is OpKind.MONITORED_BARRIER
        return not is_monitored and super()._is_one_plain_post(call, gpu)

    def _monitor(self, call: Invocation, op: PendingOp, timeout: int) -> Blocking[None]:
        """A monitored barrier has no Work, and its error names the ranks that did not come."""
        yield from self.client.wait(op, call.site)
        if op.error is not None:
            op.observe_error()
            missing = op.missing or range(1, self.size)
            explain = self.policy.monitored_barrier_error
            message = explain(call.spec, self.position, timeout, missing, op.error)
            raise _caused_by(op.error, RuntimeError(message))


def _caused_by(cause: str, error: RuntimeError) -> RuntimeError:
    """The diagnosis matches the cause with the failure that the engine recorded."""
    vars(error)["dryrank_cause"] = cause
    return error
