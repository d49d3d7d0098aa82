"""What faults do to a call's shapes."""

from __future__ import annotations

import dataclasses

from emulator.model.faults.fault import Fault, FaultKind
from emulator.model.operations import Kind
from emulator.scenario.values import DTYPE_BYTES
from emulator.shapes.calls import Invocation, Splits, Tensors

_IN_PLACE = (Kind.ALL_REDUCE, Kind.REDUCE, Kind.BROADCAST, Kind.SEND, Kind.RECV)


def obstacle(fault: Fault, call: Invocation, tensors: Tensors | None) -> str | None:
    """Why the fault can do nothing to these tensors of the call, if that is so."""
    if tensors is None or call.share is None:
        return "has no dense tensor"
    dtype, shape = tensors.dtype, call.share.shape
    if fault.kind is FaultKind.WRONG_SHAPE:
        return f"already has the shape {list(shape)}" if fault.shape == shape else None
    if fault.kind is FaultKind.WRONG_DTYPE:
        return f"already has torch.{dtype}" if fault.dtype == dtype else None
    if fault.element >= tensors.numel:
        return f"has no element {fault.element}"
    if fault.kind is FaultKind.NAN and "float" not in dtype:
        return f"has torch.{dtype}, which has no NaN"
    if (fault.bit or 0) >= 8 * DTYPE_BYTES[dtype]:
        return f"has torch.{dtype}, which has no bit {fault.bit}"
    return None


def disguise(fault: Fault, call: Invocation) -> Invocation:
    share, splits = call.share, call.splits
    assert share is not None

    def change(own: Tensors) -> Tensors:
        if fault.kind is FaultKind.WRONG_DTYPE:
            default = "float32" if own.dtype == "float64" else "float64"
            return own._replace(dtype=fault.dtype or default)
        if fault.shape is None:
            return own.joined(2)
        times = 1 if call.kind is Kind.ALL_TO_ALL else own.one.numel // share.one.numel
        return own._replace(shape=fault.shape).joined(times)

    if splits and fault.kind is FaultKind.WRONG_SHAPE:
        splits = Splits(*(tuple(2 * rows for rows in side) for side in splits))
    inputs, outputs = (side and change(side) for side in (call.inputs, call.outputs))
    return dataclasses.replace(call, inputs=inputs, outputs=outputs, splits=splits)


def loses_values(call: Invocation, disguised: Invocation) -> bool:
    """Even if every rank's call is disguised alike."""
    own, other = call.share, disguised.share
    assert own is not None
    assert other is not None
    if own.dtype != other.dtype and _capacity(other.dtype) <= _capacity(own.dtype):
        return True
    return other.numel < own.numel or (other.numel > own.numel and call.kind not in _IN_PLACE)


def _capacity(dtype: str) -> tuple[bool, bool, int]:
    """torch promotes to a dtype from those that have less."""
    return "float" in dtype, dtype != "bool", DTYPE_BYTES[dtype]
