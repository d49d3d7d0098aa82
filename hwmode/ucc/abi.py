"""The structs and constants of UCC's C interface, as `ucc/api/ucc.h` declares them."""

from __future__ import annotations

import ctypes
import enum
from ctypes import c_double, c_int, c_int64, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p

OK, IN_PROGRESS, NO_MESSAGE = 0, 1, -6  # statuses; all errors are negative
THREAD_MULTIPLE = 2
SHARED_CONTEXT = 1

# Each struct has a mask of the fields that are set.
LIB_THREAD_MODE = 1
CONTEXT_TYPE, CONTEXT_OOB = 1, 1 << 2
TEAM_EP, TEAM_EP_RANGE, TEAM_OOB = 1 << 2, 1 << 4, 1 << 7
ARGS_FLAGS, ARGS_TAG, ARGS_ACTIVE_SET = 1, 1 << 1, 1 << 4

DATATYPES = {
    name: number << 3
    for name, number in (
        *(("int8", 0), ("int32", 2), ("int64", 3), ("uint8", 5), ("bool", 5)),
        *(("float16", 10), ("float32", 11), ("float64", 12), ("bfloat16", 13)),
    )
}
REDUCE_OPS = {"SUM": 0, "PRODUCT": 1, "MAX": 2, "MIN": 3, "BAND": 7, "BOR": 8, "BXOR": 9, "AVG": 12}


class Collective(enum.IntEnum):
    ALLGATHER = 1
    ALLGATHERV = 1 << 1
    ALLREDUCE = 1 << 2
    ALLTOALL = 1 << 3
    ALLTOALLV = 1 << 4
    BARRIER = 1 << 5
    BCAST = 1 << 6
    GATHERV = 1 << 10
    REDUCE = 1 << 11
    REDUCE_SCATTER = 1 << 12
    SCATTERV = 1 << 15


class Flag(enum.IntFlag):
    IN_PLACE = 1
    COUNTS_OF_64_BITS = 1 << 2 | 1 << 3  # and displacements
    CONTIGUOUS = 1 << 4 | 1 << 5  # both buffers
    TIMEOUT = 1 << 6


# The library copies whole structs, and its releases add fields at their ends.
_LATER_FIELDS = "later_fields", ctypes.c_char * 256

StartAllGather = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_void_p, c_size_t, c_void_p, ctypes.POINTER(c_void_p)
)
OnRequest = ctypes.CFUNCTYPE(c_int, c_void_p)


class LibParams(ctypes.Structure):
    _fields_ = (("mask", c_uint64), ("thread_mode", c_int), _LATER_FIELDS)


class OutOfBand(ctypes.Structure):
    _fields_ = (
        ("allgather", StartAllGather),
        ("req_test", OnRequest),
        ("req_free", OnRequest),
        ("coll_info", c_void_p),
        ("n_oob_eps", c_uint32),
        ("oob_ep", c_uint32),
    )


class ContextParams(ctypes.Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("type", c_int),
        ("sync_type", c_int),
        ("oob", OutOfBand),
        _LATER_FIELDS,
    )


class TeamParams(ctypes.Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("flags", c_uint64),
        ("ordering", c_int),
        ("outstanding_colls", c_uint64),
        ("ep", c_uint64),
        ("ep_list", c_void_p),
        ("ep_range", c_int),  # 0: contiguous
        ("team_size", c_uint64),
        ("sync_type", c_int),
        ("oob", OutOfBand),
        _LATER_FIELDS,
    )


class WholeBuffer(ctypes.Structure):
    _fields_ = (
        ("buffer", c_void_p),
        ("count", c_uint64),
        ("datatype", c_uint64),
        ("mem_type", c_int),  # 0: the host's
    )


class SplitBuffer(ctypes.Structure):
    _fields_ = (
        ("buffer", c_void_p),
        ("counts", ctypes.POINTER(c_uint64)),
        ("displacements", ctypes.POINTER(c_uint64)),
        ("datatype", c_uint64),
        ("mem_type", c_int),
    )


class Buffer(ctypes.Union):
    _fields_ = (("info", WholeBuffer), ("info_v", SplitBuffer))


class ActiveSet(ctypes.Structure):
    _fields_ = (("start", c_uint64), ("stride", c_int64), ("size", c_uint64))


class CollectiveArgs(ctypes.Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("coll_type", c_int),
        ("src", Buffer),
        ("dst", Buffer),
        ("op", c_int),
        ("flags", c_uint64),
        ("root", c_uint64),
        ("error_type", c_int),
        ("tag", c_uint16),
        ("global_work_buffer", c_void_p),
        ("cb", c_void_p * 2),
        ("timeout", c_double),
        ("active_set", ActiveSet),
        _LATER_FIELDS,
    )
