"""Gloo's policy for the rank that calls it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from emulator.backends.call_plans import Plan, raw_signature
from emulator.backends.call_policy import CallPolicy
from emulator.backends.gloo import reduction_plans, rules, transfer_plans
from emulator.backends.gloo.traits import TRAITS
from emulator.model.calls import CallSpec
from emulator.model.operations import OpKind, Signature
from emulator.network.patterns import Pattern

_PLANNERS: dict[Pattern, Callable[[CallSpec], Plan]] = {
    Pattern.ALL_GATHER: transfer_plans.all_gather,
    Pattern.ALL_REDUCE: reduction_plans.all_reduce,
    Pattern.ALL_TO_ALL: transfer_plans.all_to_all,
    Pattern.BARRIER: transfer_plans.barrier,
    Pattern.BROADCAST: transfer_plans.broadcast,
    Pattern.GATHER: transfer_plans.gather,
    Pattern.MESSAGE: transfer_plans.message,
    Pattern.REDUCE: reduction_plans.reduce,
    Pattern.REDUCE_SCATTER: reduction_plans.reduce_scatter,
    Pattern.SCATTER: transfer_plans.scatter,
}
# Operators that Gloo treats otherwise than the rest of their pattern.
SPECIAL_PLANNERS: dict[str, Callable[[CallSpec], Plan]] = {
    "_reduce_scatter_base_": reduction_plans.reduce_scatter_whole,
    "allgather_coalesced_": transfer_plans.all_gather_coalesced,
    "allgather_into_tensor_coalesced_": transfer_plans.all_gather_coalesced,
    "allreduce_coalesced_": reduction_plans.all_reduce_coalesced,
    "alltoall_base_": transfer_plans.all_to_all_whole,
    "monitored_barrier_": transfer_plans.monitored_barrier,
    "reduce_scatter_tensor_coalesced_": reduction_plans.reduce_scatter_whole,
}
_LOGGED_VARIABLES = "GLOO_SOCKET_IFNAME", "GLOO_DEVICE_TRANSPORT"


class GlooCallPolicy(CallPolicy):
    def make_plan(self, call: CallSpec) -> Plan:
        return SPECIAL_PLANNERS.get(call.name, _PLANNERS[call.operation.pattern])(call)

    def signatures(self, call: CallSpec) -> list[Signature]:
        if call.operation.pattern is not Pattern.REDUCE_SCATTER or not call.share:
            return super().signatures(call)
        # Gloo all-reduces each input.
        inputs = (tensor.as_real() for tensor in call.inputs)
        return [raw_signature(call.kind, tensor, reduce_op=call.reduce_op) for tensor in inputs]

    def timeout_of(self, call: CallSpec, groups_timeout: int) -> int:
        """Only rank 0 applies a monitored barrier's own timeout."""
        if call.kind is OpKind.MONITORED_BARRIER and (call.position != 0 or call.timeout_ms <= 0):
            return groups_timeout
        return super().timeout_of(call, groups_timeout)

    def event_name(self, signature: Signature) -> str:
        return rules.wire_kind(signature.kind).value

    def logging_data(self, variables: Mapping[str, str], options: Any) -> dict[str, object]:
        logged = {name.lower(): variables.get(name, "N/A") for name in _LOGGED_VARIABLES}
        return {**logged, "gloo_num_threads": options._threads}

    def unmatched_wait_error(self, kind: OpKind, timeout: int) -> str:
        return rules.timed_out(kind is OpKind.SEND, timeout)

    def monitored_barrier_error(
        self, call: CallSpec, position: int, timeout: int, missing: Collection[int], cause: str
    ) -> str:
        given = timeout if call.timeout_ms else 0
        return rules.monitored_barrier_failed(position, missing, given, call.wait_all_ranks, cause)


POLICY = GlooCallPolicy(TRAITS)
