"""The options of each step. Their names are those of torch.distributed's parameters."""

from __future__ import annotations

import math
from typing import Annotated, ClassVar

from pydantic import Field, ValidationInfo, model_validator

from emulator.model.faults.fault import DEFAULT_GROUP
from emulator.scenario import selections, values
from emulator.scenario.base import BadValue, ScenarioModel, Scope, fold_case, shown, the_one_given
from emulator.scenario.selections import Participants, Position, Rank, Ranks, Root
from emulator.scenario.values import DTYPE_BYTES, NonNegativeInt, ParsedBy, Text, Timeout

NEIGHBOURS = {"next": 1, "previous": -1}
ANY_SOURCE = "any"
_REDUCE_OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
_FILL_PATTERNS = ("rank", "arange", "random")

Peer = int | str | Position
FillValue = float | str | tuple[float, ...]


def _new_name(value: object, scope: Scope) -> str:
    scope.names.add(name := values.text(value))
    return name


def _earlier_name(value: object, scope: Scope) -> str:
    return values.declared_name("result", value, scope.names)


def _fill_value(value: object, _: Scope) -> FillValue:
    items = value if isinstance(value, list) else [value]
    numbers = [item if isinstance(item, int) else values.number(item) for item in items]
    if None not in numbers:
        read = tuple(number for number in numbers if number is not None)
        return read if isinstance(value, list) else read[0]
    if fold_case(value) not in _FILL_PATTERNS:
        raise BadValue(
            f"expected a number, a list, {', '.join(_FILL_PATTERNS)}; not {shown(value)}"
        )
    return fold_case(value)


def _can_hold(dtype: str, number: float) -> bool:
    if "float" in dtype or "complex" in dtype:
        return isinstance(number, float) or abs(number) < 2**63
    count = 2 if dtype == "bool" else 256 ** DTYPE_BYTES[dtype]
    least = -count // 2 if dtype.startswith("int") else 0
    return bool(least <= number < least + count) and number == int(number)


def _peer(*words: str) -> ParsedBy:
    def read(value: object, scope: Scope) -> Peer:
        if selections.looks_like_member(value):
            return selections.member(value, scope)
        return values.choose("peer", value, (*words, *selections.ENDS), prev="previous")

    return ParsedBy(read, selections.member_schema(*words))


def rank_of(peer: Peer | None, members: tuple[int, ...], rank: int) -> int:
    """Returns the rank that a member of a group means by a root, or by a peer other than `any`."""
    if isinstance(peer, int):
        return peer
    if isinstance(peer, str):
        return members[(members.index(rank) + NEIGHBOURS[peer]) % len(members)]
    return members[0 if peer is None else peer.place]


Fill = Annotated[FillValue, ParsedBy(_fill_value, {"type": ["number", "string", "array"]})]
NewName = Annotated[str, ParsedBy(_new_name, {"type": "string"})]
EarlierName = Annotated[str, ParsedBy(_earlier_name, {"type": "string"})]
Destination = Annotated[Peer, _peer(*NEIGHBOURS)]
Source = Annotated[Peer, _peer(*NEIGHBOURS, ANY_SOURCE)]


class Options(ScenarioModel):
    ranks: Participants | None = None
    """Only these ranks take the step."""


class OnGroup(Options):
    group: values.GroupName = DEFAULT_GROUP
    """Only its members take the step. A dimension of the mesh is each rank's own group along it."""

    @model_validator(mode="after")
    def _peers_are_members(self, info: ValidationInfo) -> OnGroup:
        assert info.context is not None
        for key in ("src", "dst"):
            if cause := self._why_not_a_member(getattr(self, key, None), info.context):
                raise BadValue(cause, key)
        return self

    def _why_not_a_member(self, peer: Peer | None, scope: Scope) -> str | None:
        group = self.group
        if isinstance(peer, Position) and peer.dimension not in (None, group):
            return f"a coordinate along {peer.dimension!r} needs `group: {peer.dimension}`"
        if not isinstance(peer, int):
            return None
        if scope.mesh.sizes.get(group, scope.world) < scope.world:
            return (
                f"rank {peer} is in only one of the groups along {group!r}; name a member of "
                f"each, as first, last or {{{group}: {scope.mesh.coordinate(group, peer)}}}"
            )
        is_outside = group in scope.groups and peer not in scope.groups[group]
        return f"rank {peer} is not in the group {group!r}" if is_outside else None


class WithTensor(OnGroup):
    shape: values.Shape | None = None
    """Of one rank's share. Default: one element."""
    dtype: values.Dtype = "float32"
    bytes: values.Size | None = None
    """In place of a shape."""
    value: Fill | None = None
    """A number, a list of them, rank, arange or random. Default: the rank plus one."""
    input: EarlierName | None = None
    """The result of an earlier step, in place of a new tensor."""
    name: NewName | None = Field(None, alias="as")
    """Names the result, for later steps and for expectations."""

    @property
    def sizes(self) -> tuple[int, ...]:
        if self.bytes is not None:
            return (self.bytes // DTYPE_BYTES[self.dtype],)
        if self.shape is None:
            return (len(self.value) if isinstance(self.value, tuple) else 1,)
        return self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * DTYPE_BYTES[self.dtype]

    @model_validator(mode="after")
    def _describes_one_tensor(self) -> WithTensor:
        given = self.model_fields_set & {"shape", "dtype", "bytes", "value"}
        if self.input is not None and given:
            raise BadValue(f"`input` brings its own {min(given)}", min(given))
        the_one_given(shape=self.shape, bytes=self.bytes)
        if self.bytes is not None and self.bytes != self.nbytes:
            raise BadValue(f"{self.bytes} bytes is no whole number of {self.dtype}", "bytes")
        values.check_tensor_bytes(self.nbytes, "shape")
        count = math.prod(self.sizes)
        if isinstance(self.value, tuple) and len(self.value) != count:
            raise BadValue(f"{len(self.value)} values for {count} elements", "value")
        for number in self.value if isinstance(self.value, tuple) else [self.value]:
            if isinstance(number, int | float) and not _can_hold(self.dtype, number):
                raise BadValue(f"{self.dtype} cannot hold {shown(number)}", "value")
        return self


class Collective(WithTensor):
    async_op: bool = False
    """Go on at once; a `wait` step waits for it."""


class Reduction(Collective):
    op: Annotated[str, values.one_of("reduce op", _REDUCE_OPS, prod="product")] = "sum"


class Reduce(Reduction):
    dst: Root | None = None
    """Default: the group's first rank."""


class FromRoot(Collective):
    src: Root | None = None
    """Default: the group's first rank."""


class ToRoot(Collective):
    dst: Root | None = None
    """Default: the group's first rank."""


class Coalesced(Collective):
    count: Annotated[int, values.integers(1, 10_000)] = 2
    """How many tensors go together."""


class CoalescedReduction(Reduction, Coalesced):
    pass


class AllToAllSingle(Collective):
    input_split_sizes: list[NonNegativeInt] | None = None
    """Shares to send to each member. Default: one each."""
    output_split_sizes: list[NonNegativeInt] | None = None
    """Shares to receive from each. Default: what this rank gets if all send alike."""


class Barrier(OnGroup):
    async_op: bool = False
    name: NewName | None = Field(None, alias="as")


class MonitoredBarrier(OnGroup):
    timeout: Timeout | None = None
    wait_all_ranks: bool = False


class Message(WithTensor):
    tag: Annotated[int, values.integers(0, 2**31 - 1)] = 0


class Send(Message):
    dst: Destination


class Receive(Message):
    src: Source = ANY_SOURCE


class WithObject(OnGroup):
    value: values.AnyData = None
    """Any data. Default: the rank plus one."""
    name: NewName | None = Field(None, alias="as")


class ObjectFromRoot(WithObject):
    src: Root | None = None


class ObjectToRoot(WithObject):
    dst: Root | None = None


class SendObject(WithObject):
    dst: Destination


class ReceiveObject(OnGroup):
    src: Destination
    name: NewName | None = Field(None, alias="as")


class Wait(Options):
    short_form: ClassVar[str] = "for"
    name: EarlierName | None = Field(None, alias="for")
    """Default: everything that is in flight, oldest first."""
    timeout: Timeout | None = None


class Compute(Options):
    short_form: ClassVar[str] = "for"
    length: values.Duration = Field(alias="for")


class Touch(Options):
    short_form: ClassVar[str] = "tensor"
    tensor: EarlierName


class Raise(Options):
    short_form: ClassVar[str] = "message"
    message: Text = "raised by a step"


class NewGroup(Options):
    members: Ranks
    name: values.NewGroupName = Field(alias="as")
    timeout: Timeout | None = None
    use_local_synchronization: bool = False
    """Only the members need make the call."""

    @model_validator(mode="after")
    def _declare(self, info: ValidationInfo) -> NewGroup:
        assert info.context is not None
        earlier = info.context.groups.get(self.name, ())
        info.context.groups[self.name] = tuple(sorted({*earlier, *self.members}))
        return self


class Init(Options):
    """After destroy_process_group. `ranks` are the members; steps go on using their numbers."""


class OnKey(Options):
    short_form: ClassVar[str | None] = "key"
    key: Text
    """{rank} stands for the rank, and {round} for the round of the enclosing repeats, from 0."""
    timeout: Timeout | None = None
    name: NewName | None = Field(None, alias="as")


class WithText(OnKey):
    value: Text = "{rank}"


class CompareSet(WithText):
    expected: Text = ""


class WithAmount(OnKey):
    amount: Annotated[int, values.integers(-(2**31), 2**31)] = 1


class TextFromRoot(WithText):
    src: Rank = 0


class TextToRoot(WithText):
    dst: Rank = 0
