"""The policies of torch's three NCCL backends, for the rank that calls them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from emulator.backends import versions
from emulator.backends.call_plans import Plan, Scaling
from emulator.backends.call_policy import (
    GroupIdentity,
    GroupStatus,
    StreamCallPolicy,
    StreamSettings,
)
from emulator.backends.nccl import checks, rules
from emulator.backends.nccl.rules import WatchdogSettings
from emulator.backends.nccl.traits import TRAITS
from emulator.backends.ordered_plans import Scale, are_uneven, call_signature, ordered_plan
from emulator.model.calls import CallSpec
from emulator.model.operations import OpKind, Signature
from emulator.model.tensors import is_floating_point, real_dtype
from emulator.model.torch_errors import error_class
from emulator.model.units import MILLISECOND

_LOGGED_VARIABLES = "NCCL_SOCKET_IFNAME", "NCCL_DEBUG", "NCCL_NTHREADS", "NCCL_IB_TIMEOUT"
_LOGGED_WITH_A_PREFIX = "NCCL_BLOCKING_WAIT", "NCCL_ASYNC_ERROR_HANDLING"  # TORCH_ comes first
# By operator, where a Work has another type than on the other backends.
_OP_TYPES = {"barrier": "ALLREDUCE", "allreduce_coalesced_": "COALESCED"}


class NcclCallPolicy(StreamCallPolicy):
    """`ProcessGroupNCCL`, which torch calls `nccl-legacy` where it has a second NCCL backend."""

    error_type = "DistBackendError"
    supports_coalescing = supports_abort = binds_to_gpus = connects_pairs = True

    def implementation(self, name: str, variables: Mapping[str, str]) -> StreamCallPolicy:
        return _IMPLEMENTATIONS[versions.implementation_of(name, variables)]

    def make_plan(self, call: CallSpec) -> Plan:
        checks.check_tensors(call)
        before = after = None
        if call.reduce_op == "PREMUL_SUM":
            before = Scale(Scaling.MULTIPLY_IN_DTYPE, None)
        elif call.reduce_op == "AVG" and is_floating_point(real_dtype(call.share[0].dtype)):
            before = Scale(Scaling.MULTIPLY_IN_DTYPE, 1 / call.size)
        elif call.reduce_op == "AVG":
            after = Scale(Scaling.DIVIDE_AND_TRUNCATE, call.size)
        plan = ordered_plan(call, self.signatures(call)[0], before, after)
        return plan._replace(op_type=_OP_TYPES.get(call.name, plan.op_type))

    def signatures(self, call: CallSpec) -> list[Signature]:
        if call.name == "allgather_" and are_uneven(call.outputs):
            # The members agree on the outputs, while their own shares differ.
            return [call_signature(call, call.outputs)]
        return super().signatures(call)

    def logging_data(self, variables: Mapping[str, str], options: Any) -> dict[str, object]:
        logged: dict[str, object] = {
            name.lower(): variables.get(name, "N/A") for name in _LOGGED_VARIABLES
        }
        for name in _LOGGED_WITH_A_PREFIX:
            logged[name.lower()] = variables.get(f"TORCH_{name}", variables.get(name, "N/A"))
        return logged

    def settings(self, group: GroupIdentity, variables: Mapping[str, str]) -> StreamSettings:
        watchdog = self._watchdog(group, variables)
        return StreamSettings(
            watchdog,
            raises_in_blocking_calls=watchdog.blocking_wait and watchdog.is_nccl2,
            connects_rings_late=rules.connects_at_run_time(variables),
        )

    def _watchdog(self, group: GroupIdentity, variables: Mapping[str, str]) -> WatchdogSettings:
        described = "" if group.description in ("", "undefined") else f"({group.description})"
        prefix = f"[PG ID {group.uid} PG GUID {group.name}{described} Rank {group.position}] "
        return WatchdogSettings.read(prefix, variables, group.position, group.uid == 0)

    def check_group(self, group: GroupStatus, gpu: int | None) -> None:
        if group.bound_gpu is not None and gpu != group.bound_gpu:
            raise error_class(self.error_type)(rules.WRONG_DEVICE)
        if group.is_aborted or group.was_aborted_by_watchdog:
            raise error_class(self.error_type)(rules.aborted(group.position, group.abort_reason))

    def check_launch(self, call: CallSpec, position: int) -> None:
        checks.check_types(call)

    def has_private_pairs(self, group: GroupStatus) -> bool:
        return group.bound_gpu is None

    def label(self, call: CallSpec, op_type: str, number: int, timeout: int) -> str:
        numel_in, numel_out = (1, 1) if call.kind is OpKind.BARRIER else call.numels
        return (
            f"WorkNCCL(SeqNum={number}, OpType={op_type}, NumelIn={numel_in}, "
            f"NumelOut={numel_out}, Timeout(ms)={timeout // MILLISECOND})"
        )

    def host_wait_limit(
        self, group: GroupStatus, kind: OpKind, gpu: int | None, given: int, ops_timeout: int
    ) -> int | None:
        limit = given or (ops_timeout if group.settings.watchdog.blocking_wait else 0)
        return limit if limit > 0 else None

    def is_abort(self, error: str, position: int) -> bool:
        return error == rules.aborted(position)


class Nccl2CallPolicy(NcclCallPolicy):
    """`ProcessGroupNCCL2`, whose groups each have one communicator, on one GPU."""

    takes_call_timeouts = binds_to_one_gpu = connects_at_creation = True
    leaves_timeouts_to_watchdog = True
    connects_with_store_timeout = False

    def make_plan(self, call: CallSpec) -> Plan:
        if call.is_message:
            checks.check_contiguous(call.share)
        return super().make_plan(call)

    def _watchdog(self, group: GroupIdentity, variables: Mapping[str, str]) -> WatchdogSettings:
        prefix = f"[TC][rank={group.position}][name={group.name}] "
        return WatchdogSettings.read_for_nccl2(prefix, variables)

    def check_group(self, group: GroupStatus, gpu: int | None) -> None:
        if group.is_aborted:
            raise RuntimeError("NCCL communicator was aborted after a previous error")
        if group.has_timed_out:
            raise RuntimeError(rules.NCCL2_TIMED_OUT)
        bound = group.bound_gpu
        if gpu is not None and bound is not None and gpu != bound:
            raise RuntimeError(f"{rules.NCCL2_WRONG_DEVICE}{bound} but found tensor on cuda:{gpu}")

    def has_private_pairs(self, group: GroupStatus) -> bool:
        return False

    def of_a_split(self) -> StreamCallPolicy:
        return NCCL2


class NcclLazyCallPolicy(Nccl2CallPolicy):
    """`ProcessGroupNCCLLazy`, which makes a communicator for each pair at its first message."""

    def has_private_pairs(self, group: GroupStatus) -> bool:
        return True


POLICY = NcclCallPolicy(TRAITS)
NCCL2 = Nccl2CallPolicy(TRAITS, versions.NCCL2)
LAZY = NcclLazyCallPolicy(TRAITS, versions.LAZY)
_IMPLEMENTATIONS = {versions.LEGACY: POLICY, versions.NCCL2: NCCL2, versions.LAZY: LAZY}
