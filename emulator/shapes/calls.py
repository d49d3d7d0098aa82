"""What a step asks of a backend, with shapes in place of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from emulator.backends import versions
from emulator.comm.protocol import Stride
from emulator.model.operations import POINT_TO_POINT, Kind, Shape, Signature
from emulator.model.source import Site
from emulator.scenario.values import DTYPE_BYTES


class Tensors(NamedTuple):
    """Some that are all alike."""

    shape: Shape
    dtype: str
    many: int = 1

    @property
    def numel(self) -> int:
        return math.prod(self.shape) * self.many

    @property
    def nbytes(self) -> int:
        return self.numel * DTYPE_BYTES[self.dtype]

    @property
    def one(self) -> Tensors:
        return self._replace(many=1)

    def listed(self, many: int) -> Tensors:
        """As a step's shares, which have a dimension at least."""
        return Tensors(self.shape or (1,), self.dtype, many)

    def joined(self, times: int) -> Tensors:
        rows, *rest = self.shape or (1,)
        return self._replace(shape=(times * rows, *rest))


class Splits(NamedTuple):
    """The rows that go to each member, and that come from each."""

    sends: tuple[int, ...]
    receives: tuple[int, ...]


class Form(NamedTuple):
    """What a step is to torch."""

    kind: Kind
    api: str
    op_type: str
    # The inputs and outputs of a root, given one share and the size of the group.
    sides: Callable[[Tensors, int], tuple[Tensors | None, Tensors | None]]


def _in_place(own: Tensors, size: int) -> tuple[Tensors, Tensors]:
    return own, own


def _no_tensors(own: Tensors, size: int) -> tuple[None, None]:
    return None, None


FORMS = {
    form.api: form
    for form in (
        Form(Kind.ALL_REDUCE, "all_reduce", "ALLREDUCE", _in_place),
        Form(Kind.ALL_REDUCE, "all_reduce_coalesced", "ALLREDUCE_COALESCED", _in_place),
        Form(Kind.REDUCE, "reduce", "REDUCE", _in_place),
        Form(
            Kind.REDUCE_SCATTER,
            "reduce_scatter",
            "REDUCE_SCATTER",
            lambda own, size: (own.listed(size), own.listed(1)),
        ),
        Form(
            Kind.REDUCE_SCATTER,
            "reduce_scatter_single",
            "_REDUCE_SCATTER_BASE",
            lambda own, size: (own.joined(size), own.listed(1)),
        ),
        Form(Kind.BROADCAST, "broadcast", "BROADCAST", lambda own, size: (own, None)),
        Form(
            Kind.ALL_GATHER,
            "all_gather",
            "ALLGATHER",
            lambda own, size: (own, own._replace(many=size)),
        ),
        Form(
            Kind.ALL_GATHER,
            "all_gather_single",
            "_ALLGATHER_BASE",
            lambda own, size: (own.listed(1), own.joined(size)),
        ),
        Form(
            Kind.ALL_GATHER,
            "all_gather_coalesced",
            "ALLGATHER_COALESCED",
            lambda own, size: (own, own.listed(size * own.many)),
        ),
        Form(Kind.GATHER, "gather", "GATHER", lambda own, size: (own, own._replace(many=size))),
        Form(
            Kind.SCATTER, "scatter", "SCATTER", lambda own, size: (own.listed(size), own.listed(1))
        ),
        Form(Kind.ALL_TO_ALL, "all_to_all", "ALLTOALL", lambda own, size: (own.listed(size),) * 2),
        Form(
            Kind.ALL_TO_ALL,
            "all_to_all_single",
            "ALLTOALL_BASE",
            lambda own, size: (own.joined(size),) * 2,
        ),
        Form(Kind.BARRIER, "barrier", "ALLREDUCE", _no_tensors),
        Form(Kind.MONITORED_BARRIER, "monitored_barrier", "", _no_tensors),
        *(Form(Kind.SEND, api, "SEND", lambda own, size: (own, None)) for api in ("send", "isend")),
        *(Form(Kind.RECV, api, "RECV", lambda own, size: (None, own)) for api in ("recv", "irecv")),
    )
}
if versions.release() < (2, 13):  # the steps then call these two under their earlier names
    for _name, _api in (
        ("all_gather_single", "all_gather_into_tensor"),
        ("reduce_scatter_single", "reduce_scatter_tensor"),
    ):
        FORMS[_name] = FORMS[_name]._replace(api=_api)
FORMS["all_gather_into_tensor"] = FORMS["all_gather_single"]
FORMS["reduce_scatter_tensor"] = FORMS["reduce_scatter_single"]


# The last that was made of a call, for each `Backend.key`, with its `op` and `seq`.
Strides = dict[object, tuple[int, int, Stride]]


@dataclass(eq=False)
class Invocation:
    """Ranks that make the same call share one."""

    form: Form
    options: Any  # the step's
    site: Site
    size: int  # of the group
    inputs: Tensors | None
    outputs: Tensors | None
    root: int | None = None  # positions, as in a signature
    peer: int | None = None
    is_root: bool = False
    splits: Splits | None = None
    strides: Strides = field(default_factory=dict, init=False)

    @cached_property
    def kind(self) -> Kind:
        return self.form.kind

    @cached_property
    def is_message(self) -> bool:
        return self.kind in POINT_TO_POINT

    @cached_property
    def is_blocking(self) -> bool:
        return not (getattr(self.options, "async_op", False) or self.form.api in ("isend", "irecv"))

    @property
    def share(self) -> Tensors | None:
        """What stands for one rank's part in the operation."""
        if self.kind in (Kind.REDUCE_SCATTER, Kind.SCATTER):
            return self.outputs
        own = self.inputs or self.outputs
        return own.one if own and self.kind is Kind.ALL_TO_ALL else own

    @cached_property
    def signature(self) -> Signature:
        """For NCCL and UCC."""
        if self.form.api == "reduce_scatter" and (shares := self.inputs):
            return self._signature(Tensors((shares.many, *shares.shape), shares.dtype))
        return self._signature(self.inputs if self.kind is Kind.REDUCE_SCATTER else self.share)

    @cached_property
    def signatures_on_gloo(self) -> list[Signature]:
        """It makes a reduce-scatter of one all-reduce for each input."""
        if self.kind is Kind.REDUCE_SCATTER and self.inputs:
            return [self._signature(self.inputs.one)] * self.inputs.many
        return [self.signature]

    def _signature(self, sent: Tensors | None) -> Signature:
        if sent is None:
            return Signature(self.kind)
        op, tag = getattr(self.options, "op", "").upper(), getattr(self.options, "tag", 0)
        about = sent.dtype, (sent.shape,) * sent.many, sent.nbytes, op or None
        return Signature(self.kind, *about, self.root, self.peer, tag, *self._exchanged())

    def _exchanged(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if self.kind is not Kind.ALL_TO_ALL or self.inputs is None:
            return (), ()
        if self.splits is None:
            even = (self.inputs.nbytes // self.size,) * self.size
            return even, even
        row = self.inputs._replace(shape=self.inputs.shape[1:]).nbytes
        sends, receives = (tuple(rows * row for rows in side) for side in self.splits)
        return sends, receives


def invocation(
    form: Form, options: Any, site: Site, size: int, other: int | None, is_root: bool
) -> Invocation:
    """`other` is the position of the root or the peer."""
    own = _share_of(options)
    inputs, outputs = form.sides(own, size)
    if form.kind in POINT_TO_POINT:
        return Invocation(form, options, site, size, inputs, outputs, peer=other)
    if form.kind is Kind.BROADCAST and not is_root:
        inputs, outputs = outputs, inputs
    elif form.kind is Kind.SCATTER and not is_root:
        inputs = None
    elif form.kind is Kind.GATHER and not is_root:
        outputs = None
    return Invocation(form, options, site, size, inputs, outputs, other, is_root=is_root)


def uneven_exchange(form: Form, options: Any, site: Site, position: int) -> Invocation:
    """An all-to-all whose step gives its splits."""
    own, sends = _share_of(options).listed(1), options.input_split_sizes
    receives = options.output_split_sizes or [sends[position]] * len(sends)
    splits = Splits(*(tuple(n * own.shape[0] for n in side) for side in (sends, receives)))
    sides = own.joined(sum(sends)), own.joined(sum(receives))
    return Invocation(form, options, site, len(sends), *sides, splits=splits)


def _share_of(options: Any) -> Tensors:
    own = Tensors(getattr(options, "sizes", ()), getattr(options, "dtype", ""))
    return own.listed(options.count) if hasattr(options, "count") else own
