"""The Flight Recorder's names for operations and dtypes."""

from __future__ import annotations

from emulator.model.operations import Kind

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

KINDS = {
    name: kind
    for kind, others in {
        Kind.ALL_GATHER: [
            *("_all_gather_base", "all_gather_single", "all_gather_into_tensor_coalesced"),
            *("all_gather_coalesced", "all_gather_v"),
        ],
        Kind.ALL_REDUCE: ["allreduce_coalesced"],
        Kind.ALL_TO_ALL: ["all_to_all_single", "all_to_all_v_single"],
        Kind.BARRIER: ["all_reduce_barrier"],
        Kind.BROADCAST: ["_broadcast_oop"],
        Kind.GATHER: [],
        Kind.RECV: [],
        Kind.REDUCE: ["_reduce_oop"],
        Kind.REDUCE_SCATTER: [
            *("_reduce_scatter_base", "reduce_scatter_single", "reduce_scatter_tensor_coalesced"),
            "reduce_scatter_v",
        ],
        Kind.SCATTER: [],
        Kind.SEND: [],
        Kind.SPARSE_ALL_REDUCE: [],
    }.items()
    for name in (kind.value, *others)
}

# Each follows the entries of a batch and holds their state. Some say what the batch stands for.
BATCH_END = "coalesced"
BATCH_ENDS = {
    BATCH_END: None,
    "ALLGATHER_coalesced": Kind.ALL_GATHER,
    "REDUCE_SCATTER_coalesced": Kind.REDUCE_SCATTER,
}
BATCH_API = "batch_isend_irecv"

# Some members can be done with these before all have come.
ROOTED = frozenset({Kind.BROADCAST, Kind.GATHER, Kind.REDUCE, Kind.SCATTER})

DEFAULT_DESCRIPTION = "default_pg"
NO_DESCRIPTION = "undefined"
