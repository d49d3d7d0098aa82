"""Tensors that are longer than a collective needs. The library uses their leading elements.

torch checks no sizes here. The library takes a reduce-scatter's count from the output, and an
all-to-all's from the input. An all-gather copies its whole input, past the output's end, and so is
refused.
"""

from __future__ import annotations

import dataclasses
import functools

from emulator.backends.call_plans import BoundPlan, CallTensors, Plan
from emulator.model.calls import CallSpec


def used_part(call: CallSpec) -> CallSpec:
    """Returns the call as the library sees it, which is the same call if nothing is left over."""
    if not call.operator.is_whole or call.input_splits or call.output_splits:
        return call
    if len(call.sources) != 1 or len(call.targets) != 1:
        return call
    source, target = call.sources[0], call.targets[0]
    if source.dtype != target.dtype or not (source.is_contiguous and target.is_contiguous):
        return call
    if call.name == "alltoall_base_" and target.numel > source.numel:
        return dataclasses.replace(call, targets=(target.reshaped(source.shape),))
    if call.name == "_reduce_scatter_base_" and (needed := target.numel * call.size) < source.numel:
        return dataclasses.replace(call, sources=(source.reshaped((needed,)),))
    return call


def on_the_used_part(plan: Plan, used: CallSpec) -> Plan:
    return plan._replace(bind=functools.partial(_bind, plan, used))


def _bind(plan: Plan, used: CallSpec, call: CallSpec, tensors: CallTensors) -> BoundPlan:
    ops, (source,), (target,) = tensors
    sources = [ops.leading(source, used.sources[0].numel)]
    targets = [ops.leading(target, used.targets[0].numel)]
    return plan.bind(used, CallTensors(ops, sources, targets))._replace(result=[target])
