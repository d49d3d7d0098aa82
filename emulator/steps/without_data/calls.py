"""A step's call with specs in place of tensors, and the GPU that such a call runs on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from emulator.client.groups import GroupClient
from emulator.client.invocation import Invocation
from emulator.model.calls import CallSpec
from emulator.model.operations import Extent, OpKind
from emulator.model.tensors import TensorSpec
from emulator.model.units import MILLISECOND
from emulator.steps.arguments import arguments_of
from emulator.steps.compiled import CompiledStep
from emulator.steps.without_data.shared import SharedRun, as_torch_takes_it


class _Stream:
    __slots__ = ("pending", "recent")

    def __init__(self) -> None:
        self.pending: list[Any] = []
        self.recent: tuple[int, ...] = ()


class PlainGpus(_Stream):
    """The client's `Devices` for steps, which only ever use one current stream: this one."""

    __slots__ = ("count",)

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def physical(self, index: int) -> int:
        return index

    def current_stream(self, index: int) -> _Stream:
        return self

    def new_stream(self, index: int) -> _Stream:
        return _Stream()


class _SpecFactory:
    """A `TensorFactory`. Ranks on different GPUs share their calls, so every spec says GPU 0."""

    def __init__(self, is_on_gpus: bool) -> None:
        self._gpu = 0 if is_on_gpus else None

    def tensor(self, options: Any) -> TensorSpec:
        return TensorSpec(options.dtype, options.sizes, gpu=self._gpu)

    def shares(self, options: Any, count: int) -> list[TensorSpec]:
        return [self.at_least_1d(self.tensor(options))] * count

    def at_least_1d(self, tensor: TensorSpec) -> TensorSpec:
        return tensor.repeated(1)

    def zeros(self, like: TensorSpec, count: int) -> list[TensorSpec]:
        return [like] * count

    def zero_rows(self, like: TensorSpec, times: int) -> TensorSpec:
        return like.repeated(times)

    def join(self, shares: Sequence[TensorSpec], times: Sequence[int] | None = None) -> TensorSpec:
        return shares[0].repeated(len(shares) if times is None else sum(times))


def _flatten(side: Any) -> tuple[TensorSpec, ...]:
    if not isinstance(side, list):
        return () if side is None else (side,)
    is_nested = bool(side) and isinstance(side[0], list)
    return tuple(tensor for inner in side for tensor in inner) if is_nested else tuple(side)


def invocation_of(
    run: SharedRun, step: CompiledStep, group: GroupClient, other: int | None
) -> Invocation:
    """`other` is the position of the root or the peer. Ranks whose calls are alike share one."""
    role = group.position if step.differs_by_position else other == group.position
    call: Invocation | None = step.cache.get(key := (group.size, other, role))
    if call is None:
        call = step.cache[key] = Invocation(_call_spec(run, step, group, other), step.site)
    return call


def _call_spec(
    run: SharedRun, step: CompiledStep, group: GroupClient, other: int | None
) -> CallSpec:
    assert step.call is not None
    options, (_, operation, operator) = step.options, step.call
    size, position, factory = group.size, group.position, _SpecFactory(run.is_on_gpus)
    sent, received, splits = arguments_of(step, factory, size, position, other == position)
    fields: dict[str, Any] = {"is_async": step.is_async or operation.is_message}
    # A list with a share for each member reaches the operator inside a further list.
    shares = sent if operation.input is Extent.ALL_SHARES else received
    if isinstance(shares, list) and operation.has_shares and not operation.has_splits:
        lists = shares if operator.is_coalesced else [shares]
        fields["list_lengths"] = tuple(map(len, lists))
    if splits:
        fields["output_splits"], fields["input_splits"] = map(tuple, splits)
    if operation.reduces:
        fields["reduce_op"] = options.op.upper()
    if operation.root:
        fields["root"] = other
    if operation.is_message:
        fields |= {"peer": other, "tag": options.tag}
        operator = operation.operators[-1] if other is None else operator  # from any source
    if operation.kind is OpKind.MONITORED_BARRIER:
        timeout = as_torch_takes_it(options.timeout) or run.timeout
        fields |= {"timeout_ms": timeout // MILLISECOND, "wait_all_ranks": options.wait_all_ranks}
    return CallSpec(operator.name, size, position, _flatten(sent), _flatten(received), **fields)
