"""What a caller holds of a call that it has issued. torch's `Work` wraps one of these."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from emulator.backends.call_plans import BoundPlan, Plan
from emulator.client.blocking import Blocking
from emulator.client.client import Client
from emulator.client.invocation import Invocation
from emulator.client.pending_ops import PendingOp
from emulator.comm.protocol import Drop
from emulator.model.source import CallSite

# It is told whether the call succeeded, before the program learns of that.
WhenOver = Callable[[bool], Blocking[None]]


class CallHandle:
    def __init__(
        self,
        client: Client,
        call: Invocation,
        plan: Plan,
        bound: BoundPlan | None,
        ops: Sequence[PendingOp],
    ) -> None:
        self.client, self.ops = client, ops
        self.site, self.is_injected, self.is_repeat = call.site, call.is_injected, call.is_repeat
        self.kind, self.is_async = call.spec.kind, call.spec.is_async
        self.op_type, self.has_future = plan.op_type, plan.has_future
        self.bound = bound  # whoever has tensors takes this, so that the handle keeps none alive

    @property
    def is_over(self) -> bool:
        return all(op.done for op in self.ops)

    def site_of_a_wait(self) -> CallSite:
        return self.client.site() if self.is_async else self.site

    def wait(self, timeout: int = 0) -> Blocking[None]:
        """Does what `Work.wait` does. A timeout of 0 is none."""
        raise NotImplementedError

    def when_over(self, action: WhenOver) -> None:
        first = self.ops[0]
        first.after_done.append(lambda: action(first.error is None))

    def cancellation(self) -> Drop | None:
        """Returns the note to send if the program lets go of the handle at this moment."""
        return None

    def observe_errors(self) -> Exception | None:
        errors = [op.observe_error() for op in self.ops]
        return next(filter(None, errors), None)
