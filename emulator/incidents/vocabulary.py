"""The Flight Recorder's names for backends, operations and dtypes."""

from __future__ import annotations

from emulator.backends.registry import BACKENDS
from emulator.model.operations import OPERATIONS
from emulator.model.recorder_entries import BATCH_END
from emulator.model.tensors import scalar_type_name

# The backends that have a recorder of their own, by the name that their entries carry.
RECORDERS = {
    backend.traits.name: backend.traits
    for backend in BACKENDS
    if backend.traits.name == backend.traits.recorder
}
LARGEST_SEND_BUFFER = max(size for traits in RECORDERS.values() for size in traits.send_buffers)

# The dtypes that a dump may name, each with torch's name for it in Python.
DTYPES = {
    scalar_type_name(dtype): dtype
    for dtype in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
        *(f"float8_{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
    )
}

_NAMES = {kind: spec.recorder for kind, spec in OPERATIONS.items() if spec.recorder}
KINDS = {
    name: kind
    for kind, names in _NAMES.items()
    for name in (kind.value, names.single, names.coalesced, names.always, *names.others)
    if name
}

# The entries that close a batch and hold its state. Some say which operation the batch stands for.
BATCH_ENDS = {
    BATCH_END: None,
    **{names.uneven_end: kind for kind, names in _NAMES.items() if names.uneven_end},
}
BATCH_API = "batch_isend_irecv"
