"""One rank's dump, as columns. Entries that are alike share their operation and call site."""

from __future__ import annotations

import dataclasses
import functools
import marshal
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from emulator.backends.registry import traits_of_real_group
from emulator.incidents import fields, stacks
from emulator.incidents.fields import WorkBudget
from emulator.incidents.plain_data import UnreadableDump
from emulator.incidents.vocabulary import BATCH_ENDS, DTYPES, KINDS, RECORDERS
from emulator.model.backend_traits import BackendTraits
from emulator.model.operations import OPERATIONS, OpKind, Shape, Signature
from emulator.model.recorder_entries import DEFAULT_DESCRIPTION
from emulator.model.source import CallSite
from emulator.model.tensors import itemsize
from emulator.model.units import MILLISECOND
from emulator.network.patterns import Pattern

# In the order of `_parse_operation`'s parameters. Older versions of the format lack some.
DESCRIBING_KEYS = (
    *("profiling_name", "pg_id", "process_group", "timeout_ms"),
    *("input_sizes", "output_sizes", "input_dtypes", "output_dtypes"),
)
_NAME = re.compile(r"(?:(\w+):)?(\S*)(?: (\d{1,7})(?:->|<-)(\d{1,7}))?")
_WHOLE_OUTPUT = {"all_gather", "_all_gather_base"}
PENDING = -1  # in place of the time at which an entry ended


class Membership(NamedTuple):
    """One rank's membership of a process group, as its entries describe the group."""

    backend: str  # the backend whose recorder wrote the entry
    name: str
    description: str
    number: int  # `pg_id`: the index among the groups that the process has created

    @property
    def is_default(self) -> bool:
        return self.description == DEFAULT_DESCRIPTION

    @property
    def traits(self) -> BackendTraits:
        return RECORDERS[self.backend]


@dataclass(frozen=True, eq=False, slots=True)
class RecordedOp:
    """An entry without its sequence number, times and stack."""

    membership: Membership
    name: str
    signature: Signature
    timeout: int  # 0 if not recorded
    position: int | None  # the rank within the group, which only a message's name gives
    group_size: int | None  # if the tensors' sizes reveal it
    surplus: int  # for an all-to-all, the elements sent minus the elements expected
    is_message: bool
    ends_a_batch: bool

    @property
    def payload(self) -> tuple[str, int]:
        """The dtype and the number of elements, on which a send and its receive must agree."""
        return self.signature.dtype, self.signature.numel


@dataclass(eq=False)
class Dump:
    """Each column has one row for each entry, oldest first. Times are in nanoseconds."""

    operations: list[RecordedOp]
    sites: list[CallSite]
    seqs: array[int]
    posted: array[int]
    ended: array[int]  # 0 if the entry has ended but no time was recorded
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by group name
    is_whole: bool = True  # no entry has been overwritten or left out
    has_a_kernel_running: bool = False  # known only under TORCH_NCCL_ENABLE_TIMING
    taken: int = 0  # when the dump was written, if an entry reveals that
    # Groups in which messages consumed sequence numbers, so that the numbers differ between ranks.
    misnumbered: set[Membership] = field(default_factory=set)
    lists_only_pending: bool = False  # it could show calls as completed, but shows none
    last_completed: dict[str, int] = field(default_factory=dict)  # `pg_status`, by group name
    groups_with_messages: set[str] = field(default_factory=set)  # by name, listed or not
    unconfirmed: set[int] = field(default_factory=set)  # rows that are only assumed to have ended

    def __len__(self) -> int:
        return len(self.operations)

    @property
    def backend(self) -> str:
        return self.operations[0].membership.backend if self.operations else ""

    @functools.cached_property
    def latest(self) -> int:
        """The last time in any entry. The dump was taken no earlier."""
        return max(max(self.posted, default=0), max(self.ended, default=0))

    @functools.cached_property
    def first_pending(self) -> int:
        return self.ended.index(PENDING) if PENDING in self.ended else len(self)


class InternTable:
    """Keeps one object for each distinct operation and call site, across all files."""

    def __init__(self) -> None:
        self._by_bytes: dict[bytes, RecordedOp] = {}
        self._by_value: dict[tuple[object, ...], RecordedOp] = {}
        self._signatures: dict[Signature, Signature] = {}
        self._sites: dict[bytes, CallSite] = {}
        self._distinct_sites: dict[CallSite, CallSite] = {}

    def operations(self, described: Sequence[Any], budget: WorkBudget) -> list[RecordedOp]:
        found, known = [], self._by_bytes
        for key, values in zip(_keys(described, budget), described, strict=True):
            if (operation := known.get(key)) is None:
                operation = known[key] = self.intern(_parse_operation(budget, *values))
            found.append(operation)
        return found

    def intern(self, operation: RecordedOp, **changes: Any) -> RecordedOp:
        values = {name: changes.get(name, getattr(operation, name)) for name in _FIELDS}
        values["signature"] = self._signatures.setdefault(values["signature"], values["signature"])
        return self._by_value.setdefault(tuple(values.values()), RecordedOp(**values))

    def sites(self, recorded: Sequence[Any], budget: WorkBudget) -> list[CallSite]:
        if not set(map(type, recorded)) <= {list}:
            raise UnreadableDump("its stacks are not lists")
        budget.spend(sum(map(len, recorded)))
        # torch writes each distinct frame once, so within a file their ids tell stacks apart.
        ids = [tuple(map(id, stack)) for stack in recorded]
        distinct = dict(zip(ids, recorded, strict=True))
        sites, keys = {}, _keys(distinct.values(), budget)
        for key, (frame_ids, stack) in zip(keys, distinct.items(), strict=True):
            if key not in self._sites:
                site = stacks.site_of(map(stacks.read_frame, stack))
                self._sites[key] = self._distinct_sites.setdefault(site, site)
            sites[frame_ids] = self._sites[key]
        return list(map(sites.__getitem__, ids))


def _keys(values: Iterable[Any], budget: WorkBudget) -> Iterator[bytes]:
    """marshal is the quickest way to a key, and copes with lists that hold themselves."""
    try:
        for key in map(marshal.dumps, values):
            budget.spend(len(key))
            yield key
    except ValueError:
        raise UnreadableDump("its entries are nested too deep") from None


_FIELDS = [field.name for field in dataclasses.fields(RecordedOp)]


def _parse_operation(
    budget: WorkBudget,
    profiling_name: object,
    index: object,
    group: object,
    timeout: object,
    *tensors: object,
) -> RecordedOp:
    library, name, position, peer = _NAME.match(fields.text(profiling_name)).groups()  # type: ignore[union-attr]
    inputs, outputs = (tuple(map(fields.shape, fields.items(sizes or []))) for sizes in tensors[:2])
    budget.spend(sum(map(len, inputs + outputs)))
    # An unknown operation counts as a barrier, so its tensors are not compared. It keeps its name.
    kind = KINDS.get(name) or BATCH_ENDS.get(name) or OpKind.BARRIER
    spec = OPERATIONS[kind]
    is_scatter = spec.pattern is Pattern.SCATTER and not _are_swapped(inputs, outputs)
    takes_output = is_scatter or name == "_broadcast_oop" or not inputs
    dtypes = fields.items(tensors[3 if takes_output else 2] or [])
    signature = _signature(kind, outputs if takes_output else inputs, dtypes)
    is_message = spec.is_message
    if is_message and peer is not None:
        signature = signature._replace(peer=int(peer))
    sent, expected = (sum(map(math.prod, shapes)) for shapes in (inputs, outputs))
    # For a coalesced all-gather, which DTensor uses, Gloo records only one member's output.
    reveals_group_size = name in _WHOLE_OUTPUT and len(inputs) == 1 and 0 < sent < expected
    return RecordedOp(
        _membership(traits_of_real_group(library or "").recorder, fields.count(index or 0), group),
        name,
        signature,
        fields.count(timeout) * MILLISECOND if isinstance(timeout, int) and timeout > 0 else 0,
        int(position) if is_message and position is not None else None,
        expected // sent if reveals_group_size and not expected % sent else None,
        sent - expected if spec.has_splits else 0,
        is_message,
        name in BATCH_ENDS,
    )


def _are_swapped(inputs: tuple[Shape, ...], outputs: tuple[Shape, ...]) -> bool:
    """NCCL records a scatter's share as input, and as output the root's list or an empty tensor."""
    return len(inputs) == 1 and (len(outputs) > 1 or outputs == ((0,),))


def _signature(kind: OpKind, shapes: tuple[Shape, ...], dtypes: list[object]) -> Signature:
    if kind is OpKind.BARRIER:
        return Signature(kind)
    recorded = fields.text(dtypes[0]) if dtypes else ""
    width = itemsize(DTYPES[recorded]) if recorded in DTYPES else 0
    return Signature(
        kind, DTYPES.get(recorded, recorded), shapes, width * sum(map(math.prod, shapes))
    )


def _membership(backend: str, index: int, group: object) -> Membership:
    if group is None:  # before version 1.5
        return Membership(backend, str(index), DEFAULT_DESCRIPTION if index == 0 else "", index)
    parts: list[object] = [group] if isinstance(group, str) else fields.items(group)[:2]
    name, description, *_ = [*parts, "", ""]
    return Membership(backend, fields.text(name), fields.text(description), index)
