"""How `ProcessGroupNCCL` describes each call to its Flight Recorder."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from emulator.backends.ordered_plans import are_uneven
from emulator.model.calls import CallSpec
from emulator.model.operations import OpKind, RecorderNames
from emulator.model.recorder_entries import EntryForm
from emulator.model.tensors import TensorSpec


@functools.lru_cache(maxsize=4096)
def forms_of(call: CallSpec) -> tuple[EntryForm, ...]:
    """Uneven shares are a batch, with an entry for each share and one that closes it."""
    names, operator = call.operation.recorder or RecorderNames(), call.operator
    inputs, outputs = call.sources, call.targets
    if names.always:
        return (barrier_form(names.always),)
    if call.is_message:
        return (_form(message_name(call.kind, call.position, call.peer), call.share, call.share),)
    if names.uneven_part and not operator.is_whole:
        is_gather = call.kind is OpKind.ALL_GATHER
        if are_uneven(shares := outputs if is_gather else inputs):
            parts = (_form(names.uneven_part, [share], [share]) for share in shares)
            return *parts, EntryForm(names.uneven_end)
        stacked = (shares[0].reshaped((len(shares), *shares[0].shape)),)
        inputs, outputs = (inputs, stacked) if is_gather else (stacked, outputs)
    elif call.kind is OpKind.SCATTER:  # torch records its sides the wrong way round
        inputs, outputs = outputs, inputs
    name = names.coalesced if operator.is_coalesced else names.single if operator.is_whole else ""
    return (_form(name or call.kind.value, inputs, outputs),)


def barrier_form(name: str) -> EntryForm:
    """A barrier is an all-reduce of one float."""
    return EntryForm.of_dtype(name, ((1,),), ((1,),), "float32")


def message_name(kind: OpKind, position: int, peer: int | None) -> str:
    return f"{kind.value} {position}{'->' if kind is OpKind.SEND else '<-'}{peer}"


def _form(name: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> EntryForm:
    return EntryForm(
        name,
        tuple(tensor.shape for tensor in inputs),
        tuple(tensor.shape for tensor in outputs),
        tuple(tensor.dtype for tensor in inputs),
        tuple(tensor.dtype for tensor in outputs),
    )
