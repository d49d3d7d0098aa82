"""What a rank asks of a process group, apart from the values."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from emulator.model.faults.fault import ANY, COLLECTIVE


class Kind(str, enum.Enum):
    ALL_GATHER = "all_gather"
    ALL_REDUCE = "all_reduce"
    ALL_TO_ALL = "all_to_all"
    BARRIER = "barrier"
    BROADCAST = "broadcast"
    GATHER = "gather"
    MONITORED_BARRIER = "monitored_barrier"
    RECV = "recv"
    REDUCE = "reduce"
    REDUCE_SCATTER = "reduce_scatter"
    SCATTER = "scatter"
    SEND = "send"
    SPARSE_ALL_REDUCE = "sparse_all_reduce"

    __hash__ = str.__hash__  # Enum's is written in Python, and kinds are looked up all the time


POINT_TO_POINT = frozenset({Kind.SEND, Kind.RECV})

# What users count, in triggers and expectations, and torch's other names for each.
COUNTED_KINDS = tuple(kind.value for kind in Kind if kind is not Kind.SPARSE_ALL_REDUCE)
KIND_SYNONYMS = {
    **dict.fromkeys(["all_gather_into_tensor", "all_gather_single"], "all_gather"),
    **dict.fromkeys(["reduce_scatter_tensor", "reduce_scatter_single"], "reduce_scatter"),
    **{f"{name}_coalesced": name for name in ("all_gather", "all_reduce")},
    "all_to_all_single": "all_to_all",
    "isend": "send",
    "irecv": "recv",
}


def counted_as(kind: Kind) -> tuple[str, ...]:
    """The names under which a call of this kind is counted, its own first."""
    own = Kind.ALL_REDUCE if kind is Kind.SPARSE_ALL_REDUCE else kind
    return (own.value, ANY) if kind in POINT_TO_POINT else (own.value, COLLECTIVE, ANY)


Shape = tuple[int, ...]


class Signature(NamedTuple):
    """One rank's side of an operation. Roots and peers are positions in the group."""

    kind: Kind
    dtype: str = ""
    shapes: tuple[Shape, ...] = ()  # one rank's share; several when coalesced
    nbytes: int = 0
    reduce_op: str | None = None
    root: int | None = None
    peer: int | None = None  # None in a recv: any source
    tag: int = 0
    sends: tuple[int, ...] = ()  # all_to_all: bytes for each member
    receives: tuple[int, ...] = ()
    dim_order: tuple[int, ...] = ()  # of a tensor whose memory is sent as it lies, if permuted
    pickled: bool = False  # carries Python objects, whose bytes differ from run to run

    @property
    def numel(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)
