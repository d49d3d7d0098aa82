"""The table of operations, with one row for each collective and message, and a call's signature."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from emulator.model.faults.fault import ANY, COLLECTIVE
from emulator.network.patterns import Load, Pattern


class OpKind(str, enum.Enum):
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

    __hash__ = str.__hash__  # Enum's own is written in Python, and kinds are hashed very often


class Role(enum.Enum):
    """The part that a root or a peer plays. The value is the name of torch's argument for it."""

    SOURCE = "src"
    DESTINATION = "dst"


class Extent(enum.Enum):
    """How much an input or an output holds. Where there is a root, this describes the root's."""

    NOTHING = enum.auto()
    ONE_SHARE = enum.auto()
    ALL_SHARES = enum.auto()  # one for each member


class C10dOperator(NamedTuple):
    """An operator of `torch.ops.c10d`, with the positions of the arguments it reads and writes."""

    name: str
    input: int | None = None
    output: int | None = None
    is_whole: bool = False  # one tensor holds the shares of all the members, in place of a list
    is_coalesced: bool = False  # it does the operation on several tensors at once
    is_raw: bool = False  # backends take its memory as it lies, whatever the strides
    op_type: str = ""  # its member of torch's OpType, if that is not named after the operator


@dataclass(frozen=True)
class RecorderNames:
    """What the Flight Recorder calls an operation, when it does not use the kind's own name."""

    single: str = ""  # all shares are in one tensor
    coalesced: str = ""
    uneven_part: str = ""  # uneven shares are recorded as a batch, with one such entry for each
    uneven_end: str = ""  # the entry that closes that batch
    always: str = ""  # on a backend that uses streams
    others: tuple[str, ...] = ()  # these occur in real dumps, but dryrank never writes them


@dataclass(frozen=True, kw_only=True)
class OperationSpec:
    """One row of the table of operations."""

    kind: OpKind
    pattern: Pattern
    input: Extent = Extent.ONE_SHARE
    output: Extent = Extent.ONE_SHARE
    root: Role | None = None
    peer: Role | None = None  # only messages have one
    reduces: bool = False
    functions: tuple[str, ...] = ()  # of torch.distributed
    object_function: str = ""  # the variant that carries Python objects
    operators: tuple[C10dOperator, ...] = ()
    recorder: RecorderNames | None = RecorderNames()  # None if no dump ever shows it
    variant_of: OpKind | None = None  # users count it as that kind
    label: str = ""  # what a diagnosis calls it, if not by the function that the program called

    @property
    def is_message(self) -> bool:
        return self.peer is not None

    @property
    def is_in_place(self) -> bool:
        """Whether one tensor serves as both input and output."""
        return self.input is self.output is Extent.ONE_SHARE

    @property
    def has_shares(self) -> bool:
        return Extent.ALL_SHARES in (self.input, self.output)

    @property
    def has_splits(self) -> bool:
        """Whether each pair of members may exchange a different amount."""
        return self.input is self.output is Extent.ALL_SHARES

    @property
    def counts_all_shares(self) -> bool:
        """Whether a call's signature describes the whole input, in place of one share."""
        return self.has_splits or (self.has_shares and self.reduces)

    def load(self, nbytes: int, ranks: int) -> Load:
        """Returns the load of a call whose signature has this many bytes."""
        is_one_share = self.has_shares and not self.counts_all_shares
        return Load(self.pattern, nbytes * ranks if is_one_share else nbytes)


_ROWS = (
    OperationSpec(
        kind=OpKind.ALL_REDUCE,
        pattern=Pattern.ALL_REDUCE,
        reduces=True,
        functions=("all_reduce", "all_reduce_coalesced"),
        operators=(
            C10dOperator("allreduce_", 0, 0, is_raw=True),
            C10dOperator("allreduce_coalesced_", 0, 0, is_coalesced=True),
        ),
        recorder=RecorderNames(coalesced="allreduce_coalesced"),
    ),
    OperationSpec(
        kind=OpKind.SPARSE_ALL_REDUCE,
        pattern=Pattern.ALL_REDUCE,
        reduces=True,
        variant_of=OpKind.ALL_REDUCE,
        label="sparse all_reduce",
    ),
    OperationSpec(
        kind=OpKind.REDUCE,
        pattern=Pattern.REDUCE,
        root=Role.DESTINATION,
        reduces=True,
        functions=("reduce",),
        operators=(C10dOperator("reduce_", 0, 0, is_raw=True),),
        recorder=RecorderNames(others=("_reduce_oop",)),
    ),
    OperationSpec(
        kind=OpKind.REDUCE_SCATTER,
        pattern=Pattern.REDUCE_SCATTER,
        input=Extent.ALL_SHARES,
        reduces=True,
        functions=("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
        operators=(
            C10dOperator("reduce_scatter_", 1, 0),
            C10dOperator("_reduce_scatter_base_", 1, 0, is_whole=True),
            C10dOperator(
                "reduce_scatter_tensor_coalesced_", 1, 0, is_whole=True, is_coalesced=True
            ),
        ),
        recorder=RecorderNames(
            single="_reduce_scatter_base",
            coalesced="reduce_scatter_tensor_coalesced",
            uneven_part="_reduce_oop",
            uneven_end="REDUCE_SCATTER_coalesced",
            others=("reduce_scatter_single", "reduce_scatter_v"),
        ),
    ),
    OperationSpec(
        kind=OpKind.BROADCAST,
        pattern=Pattern.BROADCAST,
        root=Role.SOURCE,
        functions=("broadcast",),
        object_function="broadcast_object_list",
        operators=(C10dOperator("broadcast_", 0, 0, is_raw=True),),
        recorder=RecorderNames(others=("_broadcast_oop",)),
    ),
    OperationSpec(
        kind=OpKind.ALL_GATHER,
        pattern=Pattern.ALL_GATHER,
        output=Extent.ALL_SHARES,
        functions=(
            "all_gather",
            "all_gather_into_tensor",
            "all_gather_single",
            "all_gather_coalesced",
        ),
        object_function="all_gather_object",
        operators=(
            C10dOperator("allgather_", 1, 0),
            C10dOperator("_allgather_base_", 1, 0, is_whole=True),
            C10dOperator("allgather_coalesced_", 1, 0, is_coalesced=True),
            C10dOperator(
                "allgather_into_tensor_coalesced_", 1, 0, is_whole=True, is_coalesced=True
            ),
        ),
        recorder=RecorderNames(
            single="_all_gather_base",
            coalesced="all_gather_into_tensor_coalesced",
            uneven_part="_broadcast_oop",
            uneven_end="ALLGATHER_coalesced",
            others=("all_gather_single", "all_gather_coalesced", "all_gather_v"),
        ),
    ),
    OperationSpec(
        kind=OpKind.GATHER,
        pattern=Pattern.GATHER,
        output=Extent.ALL_SHARES,
        root=Role.DESTINATION,
        functions=("gather",),
        object_function="gather_object",
        operators=(
            C10dOperator("gather_", 1, 0),
            C10dOperator("gather_into_tensor_", 1, 0, is_whole=True, op_type="GATHER"),
        ),
    ),
    OperationSpec(
        kind=OpKind.SCATTER,
        pattern=Pattern.SCATTER,
        input=Extent.ALL_SHARES,
        root=Role.SOURCE,
        functions=("scatter",),
        object_function="scatter_object_list",
        operators=(C10dOperator("scatter_", 1, 0, is_raw=True),),
    ),
    OperationSpec(
        kind=OpKind.ALL_TO_ALL,
        pattern=Pattern.ALL_TO_ALL,
        input=Extent.ALL_SHARES,
        output=Extent.ALL_SHARES,
        functions=("all_to_all", "all_to_all_single"),
        operators=(
            C10dOperator("alltoall_", 1, 0),
            C10dOperator("alltoall_base_", 1, 0, is_whole=True),
        ),
        recorder=RecorderNames(others=("all_to_all_single", "all_to_all_v_single")),
    ),
    OperationSpec(
        kind=OpKind.BARRIER,
        pattern=Pattern.BARRIER,
        input=Extent.NOTHING,
        output=Extent.NOTHING,
        functions=("barrier",),
        operators=(C10dOperator("barrier"),),
        recorder=RecorderNames(always="all_reduce_barrier"),
    ),
    OperationSpec(
        kind=OpKind.MONITORED_BARRIER,
        pattern=Pattern.GATHER,
        input=Extent.NOTHING,
        output=Extent.NOTHING,
        functions=("monitored_barrier",),
        operators=(C10dOperator("monitored_barrier_"),),
        recorder=None,
    ),
    OperationSpec(
        kind=OpKind.SEND,
        pattern=Pattern.MESSAGE,
        output=Extent.NOTHING,
        peer=Role.DESTINATION,
        functions=("send", "isend"),
        object_function="send_object_list",
        operators=(C10dOperator("send", 0),),
    ),
    OperationSpec(
        kind=OpKind.RECV,
        pattern=Pattern.MESSAGE,
        input=Extent.NOTHING,
        peer=Role.SOURCE,
        functions=("recv", "irecv"),
        object_function="recv_object_list",
        operators=(
            C10dOperator("recv_", None, 0),
            C10dOperator("recv_any_source_", None, 0, op_type="RECVANYSOURCE"),
        ),
    ),
)

OPERATIONS = {row.kind: row for row in _ROWS}
POINT_TO_POINT = frozenset(row.kind for row in _ROWS if row.is_message)
KIND_OF_FUNCTION = {function: row.kind for row in _ROWS for function in row.functions}


def _schema_order(function: str) -> tuple[object, ...]:
    """Sorts synonyms as the published schema of scenarios lists them."""
    row = OPERATIONS[KIND_OF_FUNCTION[function]]
    if row.is_message:
        return (True,)
    return False, row.has_splits, function.endswith("_coalesced"), row.kind


# What users can count in triggers and expectations, and torch's other names for each kind.
COUNTED_NAMES = (ANY, COLLECTIVE, *(k.value for k in OpKind if OPERATIONS[k].variant_of is None))
KIND_SYNONYMS = {
    function: KIND_OF_FUNCTION[function].value
    for function in sorted(KIND_OF_FUNCTION, key=_schema_order)
    if function not in COUNTED_NAMES
}


def counted_as(kind: OpKind) -> tuple[str, ...]:
    """Returns the names under which a call of this kind is counted, the most specific first."""
    row = OPERATIONS[kind]
    own = (row.variant_of or kind).value
    return (own, ANY) if row.is_message else (own, COLLECTIVE, ANY)


Shape = tuple[int, ...]


class Signature(NamedTuple):
    """One rank's side of an operation. Roots and peers are positions in the group."""

    kind: OpKind
    dtype: str = ""
    shapes: tuple[Shape, ...] = ()  # one rank's share; several when coalesced
    nbytes: int = 0
    reduce_op: str | None = None
    root: int | None = None
    peer: int | None = None  # None for a receive from any source
    tag: int = 0
    sends: tuple[int, ...] = ()  # in an all-to-all, the bytes for each member
    receives: tuple[int, ...] = ()
    dim_order: tuple[int, ...] = ()  # of a permuted tensor whose memory is sent as it is
    pickled: bool = False  # carries Python objects, whose bytes differ from run to run

    @property
    def numel(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)
