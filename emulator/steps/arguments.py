"""The tensors that a step passes to its function. They follow from the table of operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from emulator.model.operations import Extent
from emulator.steps.compiled import CompiledStep

Tensor = Any  # a real tensor, or a TensorSpec


class TensorFactory(Protocol):
    def tensor(self, options: Any) -> Tensor:
        """Returns the rank's own tensor, as the step describes it."""

    def shares(self, options: Any, count: int) -> list[Tensor]:
        """Returns that many tensors, each of at least one dimension, with different values."""

    def at_least_1d(self, tensor: Tensor) -> Tensor: ...

    def zeros(self, like: Tensor, count: int) -> list[Tensor]: ...

    def zero_rows(self, like: Tensor, times: int) -> Tensor:
        """Returns zeros, that many times as long as `like`."""

    def join(self, shares: Sequence[Tensor], times: Sequence[int] | None = None) -> Tensor:
        """Concatenates the shares, each repeated that many times."""


class Arguments(NamedTuple):
    """Each side is a tensor, a list, a list of lists or None, as torch.distributed takes it."""

    input: Any = None
    output: Any = None
    splits: tuple[list[int], ...] = ()  # of an all_to_all_single: the output's, then the input's


def arguments_of(
    step: CompiledStep, make: TensorFactory, size: int, position: int, is_root: bool
) -> Arguments:
    assert step.call is not None
    options, (_, operation, operator) = step.options, step.call
    has_all_shares = is_root or operation.root is None
    if operation.has_splits:
        return _exchange(step, make, size, position)
    if operation.input is Extent.ALL_SHARES:
        shares = make.shares(options, size)
        sent = make.join(shares) if operator.is_whole else shares
        return Arguments(sent if has_all_shares else None, make.zeros(shares[0], 1)[0])
    if operation.input is operation.output is Extent.NOTHING:
        return Arguments()
    own = make.shares(options, options.count) if operator.is_coalesced else make.tensor(options)
    if operation.input is Extent.NOTHING:
        return Arguments(output=make.zeros(own, 1)[0])
    if operation.output is not Extent.ALL_SHARES:
        return Arguments(own, own if operation.is_in_place else None)
    if operator.is_whole:
        own = make.at_least_1d(own)
        return Arguments(own, make.zero_rows(own, size))
    if operator.is_coalesced:
        return Arguments(own, [[make.zeros(each, 1)[0] for each in own] for _ in range(size)])
    return Arguments(own, make.zeros(own, size) if has_all_shares else None)


def _exchange(step: CompiledStep, make: TensorFactory, size: int, position: int) -> Arguments:
    assert step.call is not None
    options, shares = step.options, make.shares(step.options, size)
    if not step.call.operator.is_whole:
        return Arguments(shares, [make.zeros(share, 1)[0] for share in shares])
    if not (options.input_split_sizes or options.output_split_sizes):
        return Arguments(make.join(shares), make.zero_rows(shares[0], size))
    sends = options.input_split_sizes or [1] * size
    if len(sends) != size:
        raise ValueError(f"{len(sends)} input splits for a group of {size}")
    receives = options.output_split_sizes or [sends[position]] * size
    rows = shares[0].shape[0]
    splits = tuple([count * rows for count in counts] for counts in (receives, sends))
    return Arguments(make.join(shares, sends), make.zero_rows(shares[0], sum(receives)), splits)
