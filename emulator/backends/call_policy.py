"""What a backend decides for the rank that calls it. Each folder's `caller.py` has a `POLICY`.

A policy has no state, and only answers questions. `emulator/client/` acts on the answers.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

from emulator.backends.call_plans import Plan
from emulator.backends.ordered_plans import call_signature, ordered_plan
from emulator.model.backend_traits import BackendTraits
from emulator.model.calls import CallSpec
from emulator.model.operations import OpKind, Signature
from emulator.model.units import MILLISECOND


class CallPolicy:
    """The defaults accept every call, and post it as one operation."""

    error_type = "RuntimeError"  # of an operation that fails
    takes_call_timeouts = True  # otherwise only the group's timeout counts

    def __init__(self, traits: BackendTraits, name: str | None = None) -> None:
        self.traits = traits
        self.name = name or traits.name  # of this implementation of the backend

    def implementation(self, name: str, variables: Mapping[str, str]) -> CallPolicy:
        """Returns the policy of the class that torch builds for one of the backend's names."""
        return self

    def plan(self, call: CallSpec) -> Plan:
        """Raises what the real backend raises for the arguments, before it counts the call."""
        plan: Plan | None = call.plans.get(self)
        if plan is None:
            plan = call.plans[self] = self.make_plan(call)
        return plan

    def make_plan(self, call: CallSpec) -> Plan:
        return ordered_plan(call, call_signature(call))

    def signatures(self, call: CallSpec) -> list[Signature]:
        """Returns the call as the trace records it, without checking the arguments."""
        return [call_signature(call)]

    def timeout_of(self, call: CallSpec, groups_timeout: int) -> int:
        if call.timeout_ms < 0 or not self.takes_call_timeouts:
            return groups_timeout
        return call.timeout_ms * MILLISECOND

    def event_name(self, signature: Signature) -> str:
        """Returns what the profiler calls the operation."""
        return signature.kind.value

    def logging_data(self, variables: Mapping[str, str], options: Any) -> dict[str, object]:
        """Returns what DDP's logger adds for this backend."""
        return {}

    def unmatched_wait_error(self, kind: OpKind, timeout: int) -> str:
        """Returns the error of a second wait() for a message, which has nothing left to end it."""
        return "Operation timed out!"

    def monitored_barrier_error(
        self, call: CallSpec, position: int, timeout: int, missing: Collection[int], cause: str
    ) -> str:
        return cause


class GroupIdentity(NamedTuple):
    """How one rank's logs name a group."""

    uid: int  # how many groups of this backend the rank made before
    name: str
    description: str
    position: int


class StreamSettings(NamedTuple):
    """What a backend reads from the environment when a group is made."""

    watchdog: Any = None  # the backend's own settings, which go to the engine
    blocking_kinds: Collection[OpKind] = ()  # wait() blocks the host for these
    raises_in_blocking_calls: bool = True  # otherwise they have no Work that could be waited for
    connects_rings_late: bool = False  # in a communicator's first collective


class GroupStatus(Protocol):
    """What a policy may know of one rank's side of a group."""

    position: int
    size: int
    settings: StreamSettings
    bound_gpu: int | None
    is_aborted: bool  # by this rank's program
    abort_reason: str
    was_aborted_by_watchdog: bool

    @property
    def has_timed_out(self) -> bool: ...


class StreamCallPolicy(CallPolicy):
    """For a backend whose traits say `uses_streams`."""

    takes_call_timeouts = False
    supports_coalescing = False
    supports_abort = False  # otherwise abort() and shutdown() do nothing
    binds_to_gpus = False  # a communicator belongs to one GPU, so a barrier needs one too
    binds_to_one_gpu = False  # a group keeps to the GPU of its first call
    connects_at_creation = False  # torch gives it a device, and makes new groups by splitting
    connects_with_store_timeout = True  # otherwise with the group's
    connects_pairs = False  # two ranks connect before the first message in each direction
    leaves_timeouts_to_watchdog = False  # otherwise a wait() that times out aborts the group

    def settings(self, group: GroupIdentity, variables: Mapping[str, str]) -> StreamSettings:
        return StreamSettings()

    def of_a_split(self) -> StreamCallPolicy:
        """Returns the policy of a group that is split from one of this backend."""
        return self

    def check_group(self, group: GroupStatus, gpu: int | None) -> None:
        """Raises if the group can take no call, or none on this GPU."""

    def check_launch(self, call: CallSpec, position: int) -> None:
        """Raises for what the backend notices only once it has counted the call and connected."""

    def has_private_pairs(self, group: GroupStatus) -> bool:
        """Whether a message outside a batch gets a communicator of its two ranks alone."""
        return False

    def stream_key(self, call: CallSpec, private_peer: int | None) -> Hashable:
        """Calls with equal keys run in order, on one of the backend's own streams."""
        return private_peer

    def label(self, call: CallSpec, op_type: str, number: int, timeout: int) -> str:
        """Returns what the watchdog calls the operation."""
        return ""

    def details(self, call: CallSpec, has_gpus: bool) -> Hashable:
        """Returns what the backend's policy in the engine needs to know, beyond the signature."""
        return None

    def host_wait_limit(
        self, group: GroupStatus, kind: OpKind, gpu: int | None, given: int, ops_timeout: int
    ) -> int | None:
        """Returns how long wait(timeout=given) blocks the host: 0 is for ever, None not at all."""
        return 0 if gpu is None or kind in group.settings.blocking_kinds else None

    def is_abort(self, error: str, position: int) -> bool:
        """Whether an operation that ends with this error tells of an aborted communicator."""
        return False
