"""UCC's policy for the rank that calls it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from emulator.backends.call_plans import Misuse, Plan
from emulator.backends.call_policy import GroupIdentity, StreamCallPolicy, StreamSettings
from emulator.backends.common_checks import BITWISE_OPS
from emulator.backends.ordered_plans import call_signature, ordered_plan
from emulator.backends.ucc import algorithms, arithmetic, checks, errors
from emulator.backends.ucc.oversized import on_the_used_part, used_part
from emulator.backends.ucc.traits import TRAITS
from emulator.model.calls import CallSpec
from emulator.model.operations import OpKind, Signature
from emulator.model.tensors import is_floating_point

_ONLY_ON_THE_HOST = frozenset({OpKind.BARRIER})


class LibraryCall(NamedTuple):
    """What the library is told of a call, beyond its signature."""

    is_on_the_host: bool = False
    is_whole: bool = False
    reduce_op: str = "SUM"


class UccCallPolicy(StreamCallPolicy):
    def make_plan(self, call: CallSpec) -> Plan:
        checks.before_connecting(call)
        used = used_part(call)
        plan = ordered_plan(used, call_signature(used), is_raw=not checks.copies_its_list(call))
        if used is not call:
            plan = on_the_used_part(plan, used)
        if _cannot_reduce(call) and not _reports_errors(call):
            what = f"{call.share[0].dtype} with {call.reduce_op}, which UCC lacks on the CPU"
            return plan._replace(misuse=Misuse("not-reduced", what))
        return plan

    def signatures(self, call: CallSpec) -> list[Signature]:
        return [call_signature(used_part(call))]

    def settings(self, group: GroupIdentity, variables: Mapping[str, str]) -> StreamSettings:
        if not (listed := variables.get("TORCH_UCC_BLOCKING_WAIT")):
            return StreamSettings(blocking_kinds=_ONLY_ON_THE_HOST)
        names = {name.strip().removesuffix("_base") for name in listed.lower().split(",")}
        kinds = {
            kind for kind in OpKind if names & {"all", kind.value, kind.value.replace("_", "")}
        }
        return StreamSettings(blocking_kinds=kinds | _ONLY_ON_THE_HOST)

    def stream_key(self, call: CallSpec, private_peer: int | None) -> Hashable:
        """Collectives, sends and receives have a stream each."""
        return call.kind if call.is_message else None

    def details(self, call: CallSpec, has_gpus: bool) -> LibraryCall:
        """A barrier is on a GPU if there is one."""
        if not call.share:
            return LibraryCall(is_on_the_host=not has_gpus)
        is_on_the_host = call.share[0].gpu is None
        return LibraryCall(is_on_the_host, checks.is_whole(call), checks.reduce_op_of(call))

    def check_launch(self, call: CallSpec, position: int) -> None:
        checks.after_connecting(call)
        if call.reduce_op is None or call.size == 1:
            return
        if call.share[0].gpu is None:
            is_refused = call.reduce_op == "AVG" and call.kind is OpKind.REDUCE_SCATTER
        else:
            is_refused = call.reduce_op in BITWISE_OPS and is_floating_point(call.share[0].dtype)
        if is_refused:
            raise RuntimeError(errors.failed_to("init collective", -1, errors.NOT_SUPPORTED))
        if _cannot_reduce(call) and _reports_errors(call):
            raise RuntimeError(errors.NOT_SUPPORTED)


def _cannot_reduce(call: CallSpec) -> bool:
    if call.reduce_op is None or call.size == 1:
        return False
    tensor = call.share[0]
    is_supported = arithmetic.can_reduce(tensor.dtype, call.reduce_op)
    return tensor.gpu is None and tensor.numel > 0 and not is_supported


def _reports_errors(call: CallSpec) -> bool:
    return algorithms.choose(
        call_signature(used_part(call)), call.size, checks.is_whole(call)
    ).reports_errors


POLICY = UccCallPolicy(TRAITS)
