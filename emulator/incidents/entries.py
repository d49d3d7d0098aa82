"""What an entry says, apart from its numbers and times. Entries that are alike share one."""

from __future__ import annotations

import dataclasses
import marshal
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from emulator.incidents import fields, stacks
from emulator.incidents.fields import Allowance
from emulator.incidents.plain_data import Unreadable
from emulator.incidents.vocabulary import BATCH_ENDS, DEFAULT_DESCRIPTION, DTYPES, KINDS
from emulator.model.operations import POINT_TO_POINT, Kind, Shape, Signature
from emulator.model.source import Site
from emulator.model.units import MILLISECOND

# In the order of `_operation`'s parameters. Older versions lack some.
DESCRIBING_KEYS = (
    *("profiling_name", "pg_id", "process_group", "timeout_ms"),
    *("input_sizes", "output_sizes", "input_dtypes", "output_dtypes"),
)
_NAME = re.compile(r"(?:(\w+):)?(\S*)(?: (\d{1,7})(?:->|<-)(\d{1,7}))?")
_WHOLE_OUTPUT = {"all_gather", "_all_gather_base"}


class Membership(NamedTuple):
    """A group, as one rank's entries name it."""

    backend: str  # "gloo"; or "nccl", which stands for the libraries that are modelled on it too
    name: str
    description: str
    number: int  # among the groups that the process has made

    @property
    def is_default(self) -> bool:
        return self.description == DEFAULT_DESCRIPTION


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    membership: Membership
    name: str
    signature: Signature
    timeout: int  # 0 if not recorded
    position: int | None  # the rank's own in the group, which a message's name gives
    group_size: int | None  # where the tensors give it away
    surplus: int  # of an all-to-all, the elements sent less those expected
    is_message: bool
    ends_a_batch: bool


class Catalogue:
    """One object for each distinct operation and site, over all the files."""

    def __init__(self) -> None:
        self._by_bytes: dict[bytes, Operation] = {}
        self._by_value: dict[tuple[object, ...], Operation] = {}
        self._signatures: dict[Signature, Signature] = {}
        self._sites: dict[bytes, Site] = {}
        self._distinct_sites: dict[Site, Site] = {}

    def operations(self, described: Sequence[Any], allowance: Allowance) -> list[Operation]:
        found, known = [], self._by_bytes
        for key, values in zip(_keys(described, allowance), described, strict=True):
            if (operation := known.get(key)) is None:
                operation = known[key] = self.share(_operation(allowance, *values))
            found.append(operation)
        return found

    def share(self, operation: Operation, **changes: Any) -> Operation:
        values = {it: changes.get(it, getattr(operation, it)) for it in _FIELDS}
        values["signature"] = self._signatures.setdefault(values["signature"], values["signature"])
        return self._by_value.setdefault(tuple(values.values()), Operation(**values))

    def sites(self, written: Sequence[Any], allowance: Allowance) -> list[Site]:
        if not set(map(type, written)) <= {list}:
            raise Unreadable("its stacks are not lists")
        allowance.spend(sum(map(len, written)))
        # torch writes each distinct frame once, so within a file their ids tell stacks apart.
        ids = [tuple(map(id, stack)) for stack in written]
        distinct = dict(zip(ids, written, strict=True))
        sites, keys = {}, _keys(distinct.values(), allowance)
        for key, (own, stack) in zip(keys, distinct.items(), strict=True):
            if key not in self._sites:
                site = stacks.site_of(map(stacks.read_frame, stack))
                self._sites[key] = self._distinct_sites.setdefault(site, site)
            sites[own] = self._sites[key]
        return list(map(sites.__getitem__, ids))


def _keys(values: Iterable[Any], allowance: Allowance) -> Iterator[bytes]:
    """marshal is the quickest way to a key, and copes with lists that hold themselves."""
    try:
        for key in map(marshal.dumps, values):
            allowance.spend(len(key))
            yield key
    except ValueError:
        raise Unreadable("its entries are nested too deep") from None


_FIELDS = [field.name for field in dataclasses.fields(Operation)]


def _operation(
    allowance: Allowance,
    title: object,
    index: object,
    group: object,
    timeout: object,
    *tensors: object,
) -> Operation:
    library, name, own, peer = _NAME.match(fields.text(title)).groups()  # type: ignore[union-attr]
    inputs, outputs = (tuple(map(fields.shape, fields.items(it or []))) for it in tensors[:2])
    allowance.spend(sum(map(len, inputs + outputs)))
    # What is not known is compared with nothing but its like, and keeps its name.
    kind = KINDS.get(name) or BATCH_ENDS.get(name) or Kind.BARRIER
    is_scatter = kind is Kind.SCATTER and not _are_swapped(inputs, outputs)
    takes_output = is_scatter or name == "_broadcast_oop" or not inputs
    dtypes = fields.items(tensors[3 if takes_output else 2] or [])
    signature = _signature(kind, outputs if takes_output else inputs, dtypes)
    is_message = kind in POINT_TO_POINT
    if is_message and peer is not None:
        signature = signature._replace(peer=int(peer))
    sent, expected = (sum(map(math.prod, shapes)) for shapes in (inputs, outputs))
    # Of a coalesced all-gather, which DTensor uses, Gloo records one member's output only.
    is_counted = name in _WHOLE_OUTPUT and len(inputs) == 1 and 0 < sent < expected
    return Operation(
        _membership("gloo" if library == "gloo" else "nccl", fields.whole(index or 0), group),
        name,
        signature,
        fields.whole(timeout) * MILLISECOND if isinstance(timeout, int) and timeout > 0 else 0,
        int(own) if is_message and own is not None else None,
        expected // sent if is_counted and not expected % sent else None,
        sent - expected if kind is Kind.ALL_TO_ALL else 0,
        is_message,
        name in BATCH_ENDS,
    )


def _are_swapped(inputs: tuple[Shape, ...], outputs: tuple[Shape, ...]) -> bool:
    """NCCL records a scatter's share as input, and as output the root's list or an empty tensor."""
    return len(inputs) == 1 and (len(outputs) > 1 or outputs == ((0,),))


def _signature(kind: Kind, shapes: tuple[Shape, ...], dtypes: list[object]) -> Signature:
    if kind is Kind.BARRIER:
        return Signature(kind)
    written = fields.text(dtypes[0]) if dtypes else ""
    dtype, width = DTYPES.get(written, (written, 0))
    return Signature(kind, dtype, shapes, width * sum(map(math.prod, shapes)))


def _membership(backend: str, index: int, group: object) -> Membership:
    if group is None:  # before version 1.5
        return Membership(backend, str(index), DEFAULT_DESCRIPTION * (index == 0), index)
    name, description, *_ = (
        [group, ""] if isinstance(group, str) else [*fields.items(group)[:2], "", ""]
    )
    return Membership(backend, fields.text(name), fields.text(description), index)
