"""What faults do to a call's tensors: a wrong shape or dtype, or a corrupt element."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from emulator.backends.call_plans import CallTensors, Tensor
from emulator.client.invocation import Invocation
from emulator.model.calls import CallSpec
from emulator.model.faults.fault import Fault, FaultKind
from emulator.model.tensors import (
    TensorSpec,
    is_complex,
    is_floating_point,
    itemsize,
    promote_types,
)


def why_not_applicable(fault: Fault, call: CallSpec, tensors: Sequence[TensorSpec]) -> str | None:
    """Returns why the fault can do nothing to these tensors of the call, if that is so."""
    if not tensors or tensors[0].is_sparse:
        return "has no dense tensor"
    dtype, shape = tensors[0].dtype, call.share[0].shape
    if fault.kind is FaultKind.WRONG_SHAPE:
        is_same = not tensors[0].numel if fault.shape is None else fault.shape == shape
        return f"already has the shape {list(shape)}" if is_same else None
    if fault.kind is FaultKind.WRONG_DTYPE:
        return f"already has torch.{dtype}" if fault.dtype == dtype else None
    if fault.element >= sum(tensor.numel for tensor in tensors):
        return f"has no element {fault.element}"
    if fault.kind is FaultKind.NAN and not (is_floating_point(dtype) or is_complex(dtype)):
        return f"has torch.{dtype}, which has no NaN"
    if (fault.bit or 0) >= 8 * itemsize(dtype):
        return f"has torch.{dtype}, which has no bit {fault.bit}"
    return None


def altered(fault: Fault, call: Invocation) -> Invocation:
    """Returns the call on other tensors, all changed alike so that the rank's own checks pass."""
    spec, tensors = _altered_spec(fault, call.spec), call.tensors
    if tensors is not None:
        ops = tensors.ops

        def convert(tensor: Tensor, wanted: TensorSpec) -> Tensor:
            if fault.kind is FaultKind.WRONG_DTYPE:
                return ops.cast(tensor, wanted.dtype)
            return ops.resize(tensor, wanted.shape)

        with ops.unobserved():
            sources = targets = list(map(convert, tensors.sources, spec.sources))
            if spec.operator.input != spec.operator.output:
                targets = list(map(convert, tensors.targets, spec.targets))
        tensors = CallTensors(ops, sources, targets)
    return dataclasses.replace(call, spec=spec, tensors=tensors, is_repeat=False)


def _altered_spec(fault: Fault, call: CallSpec) -> CallSpec:
    share, wanted = call.share[0], fault.shape
    if fault.kind is FaultKind.WRONG_DTYPE:
        dtype = fault.dtype or ("float32" if share.dtype == "float64" else "float64")
        return _with_each(call, lambda tensor: tensor.cloned()._replace(dtype=dtype), split_by=1)
    if wanted is None:
        return _with_each(call, lambda tensor: tensor.repeated(2), split_by=2)

    def reshape(tensor: TensorSpec) -> TensorSpec:
        shares = 1 if call.operation.has_splits else tensor.numel // max(share.numel, 1)
        return tensor.reshaped(wanted) if shares < 2 else tensor.reshaped(wanted).repeated(shares)

    return _with_each(call, reshape, split_by=0)


def _with_each(
    call: CallSpec, change: Callable[[TensorSpec], TensorSpec], split_by: int
) -> CallSpec:
    """`split_by` multiplies the splits of an all-to-all, and 0 drops them."""
    return dataclasses.replace(
        call,
        sources=tuple(map(change, call.sources)),
        targets=tuple(map(change, call.targets)),
        input_splits=tuple(split_by * rows for rows in call.input_splits if split_by),
        output_splits=tuple(split_by * rows for rows in call.output_splits if split_by),
    )


def loses_values(call: CallSpec, changed: CallSpec) -> bool:
    """Whether the result is wrong even if every rank's call is changed alike."""
    own, other = call.share[0], changed.share[0]
    if promote_types(own.dtype, other.dtype) != other.dtype:
        return True
    return other.numel < own.numel or (other.numel > own.numel and call.operation.has_shares)


def copy_back(changed: Invocation, call: Invocation) -> None:
    """The program gets as much of the result as its own tensors hold."""
    if changed.tensors is None or call.tensors is None:
        return
    ops, spec = call.tensors.ops, call.spec
    results, outputs = spec.outputs_among(changed.tensors), spec.outputs_among(call.tensors)
    with ops.unobserved():
        for result, output, own in zip(results, outputs, spec.outputs, strict=True):
            ops.copy(ops.resize(result, own.shape), output)


def corrupt(fault: Fault, call: Invocation, in_outputs: bool) -> None:
    if call.tensors is not None:
        select = call.spec.outputs_among if in_outputs else call.spec.inputs_among
        with call.tensors.ops.unobserved():
            call.tensors.ops.corrupt(select(call.tensors), fault)
