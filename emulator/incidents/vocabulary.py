"""The Flight Recorder's names for backends, operations and dtypes."""

from __future__ import annotations

from emulator.backends.registry import BACKENDS
from emulator.model.operations import OPERATIONS

# The backends that have a recorder of their own, by the name that their entries carry.
RECORDERS = {
    backend.traits.name: backend.traits
    for backend in BACKENDS
    if backend.traits.name == backend.traits.recorder
}
LARGEST_SEND_BUFFER = max(size for traits in RECORDERS.values() for size in traits.send_buffers)

# torch's name in Python, and the bytes of an element.
DTYPES = {
    "Bool": ("bool", 1),
    "Byte": ("uint8", 1),
    "Char": ("int8", 1),
    "Short": ("int16", 2),
    "Int": ("int32", 4),
    "Long": ("int64", 8),
    "UInt16": ("uint16", 2),
    "UInt32": ("uint32", 4),
    "UInt64": ("uint64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "ComplexHalf": ("complex32", 4),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
    **{
        f"Float8_{form}": (f"float8_{form}", 1)
        for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    },
}

_NAMES = {kind: spec.recorder for kind, spec in OPERATIONS.items() if spec.recorder}
KINDS = {
    name: kind
    for kind, names in _NAMES.items()
    for name in (kind.value, names.single, names.coalesced, names.always, *names.others)
    if name
}

# The entries that close a batch and hold its state. Some say which operation the batch stands for.
BATCH_END = "coalesced"
BATCH_ENDS = {
    BATCH_END: None,
    **{names.uneven_end: kind for kind, names in _NAMES.items() if names.uneven_end},
}
BATCH_API = "batch_isend_irecv"

DEFAULT_DESCRIPTION = "default_pg"
NO_DESCRIPTION = "undefined"
