"""Collectives and messages in a run without data. What arrives is as good as what was sent."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

from emulator.backends.call_plans import BoundPlan, BoundTransfer, CallTensors, Plan, Tensors
from emulator.cuda import marks
from emulator.cuda.kernels import plausible
from emulator.cuda.kernels.deferring import as_a_kernel
from emulator.model.calls import CallSpec
from emulator.model.chunks import Chunks
from emulator.model.made_up import Grade, GradedChunks, grade_of_payload
from emulator.model.operations import Role


def _nothing(*args: object) -> None:
    return None


def _without_values(ops: Any) -> Any:
    reads = dict.fromkeys(("read", "read_raw", "scale"), lambda *args: b"")
    return SimpleNamespace(
        **vars(ops) | reads | dict.fromkeys(("write", "copy", "borrow"), _nothing)
    )


def bind(plan: Plan, call: CallSpec, tensors: CallTensors) -> BoundPlan:
    """Torch functions are switched off."""
    if is_absent := marks.is_absent(*tensors.sources, *tensors.targets):
        tensors = tensors._replace(ops=_without_values(tensors.ops))
    bound = plan.bind(call, tensors)
    only_receives = call.operation.root is Role.SOURCE and not call.is_root
    sent = () if only_receives else call.inputs_among(tensors)
    only_sends = call.operation.root is Role.SOURCE and call.is_root and call.operation.is_in_place
    outputs = () if only_sends else bound.writes or call.outputs_among(tensors)
    receive = functools.partial(_receive, outputs, len(bound.transfers) == 1)
    transfers = [
        transfer._replace(
            payload=None if is_absent else functools.partial(_payload, transfer, sent),
            receive=functools.partial(receive, None if is_absent else transfer),
        )
        for transfer in bound.transfers
    ]
    return bound._replace(transfers=transfers)


def _payload(transfer: BoundTransfer, sent: Tensors) -> Any:
    payload = transfer.read_payload()
    return GradedChunks.of(payload, marks.grade_of(sent)) if isinstance(payload, tuple) else payload


def _receive(
    outputs: Tensors, is_all: bool, transfer: BoundTransfer | None, chunks: Chunks
) -> None:
    grade = grade_of_payload(chunks)
    if transfer is None or (grade and not chunks):
        with as_a_kernel():
            for tensor in outputs:
                if marks.is_large(tensor.numel(), tensor.dtype):
                    marks.mark_absent(tensor.untyped_storage())
                elif not marks.is_absent(tensor):
                    plausible.fill(tensor)
        grade = Grade.MADE_UP
    elif transfer.receive is not None:
        transfer.receive(chunks)
    for tensor in outputs:
        (marks.overwrite_grade if is_all else marks.raise_grade)(tensor, grade)
