"""A plan: what one call of an operator sends, and what it does with what arrives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from emulator.c10d.borrowing import BorrowedTensor
from emulator.model.operations import Kind, Signature
from emulator.runtime import memory

Tensors = Sequence[torch.Tensor]
Payload = tuple[bytes, ...]


class GroupRank(NamedTuple):
    """A rank's place in a group."""

    position: int
    size: int


class Transfer(NamedTuple):
    """One operation of the engine."""

    signature: Signature
    payload: Payload = ()
    receive: Callable[[Payload], None] | None = None
    rejected: str | None = None  # an error that Gloo reports only when the Work is waited on
    profiled: Tensors = ()
    loan: BorrowedTensor | None = None  # in place of a payload


class Plan(NamedTuple):
    op_type: str  # a member of torch's OpType
    transfers: Sequence[Transfer]
    timeout: int = -1  # in milliseconds; -1 is the group's
    is_async: bool = True
    result: Sequence[Any] | None = None  # None for a Work that has no future
    on_wait: Callable[[], None] | None = None
    inputs: Tensors = ()  # not to be written while in flight
    outputs: Tensors = ()  # not to be touched at all
    garbage: tuple[str, str] | None = None  # a hazard's code and text

    @property
    def kind(self) -> Kind:
        # Only a coalesced reduce-scatter of no tensors has no transfer.
        return self.transfers[0].signature.kind if self.transfers else Kind.REDUCE_SCATTER


def signature_of(kind: Kind, tensors: Tensors, **fields: Any) -> Signature:
    return Signature(
        kind,
        memory.dtype_name(tensors[0].dtype),
        tuple(tuple(tensor.shape) for tensor in tensors),
        sum(tensor.nbytes for tensor in tensors),
        **fields,
    )


def raw_signature(kind: Kind, tensor: torch.Tensor, **fields: Any) -> Signature:
    """For a tensor whose memory Gloo takes as it lies."""
    return dense_signature(kind, tensor.dtype, tensor.shape, memory.dim_order(tensor), **fields)


@functools.lru_cache(maxsize=1024)
def dense_signature(
    kind: Kind, dtype: torch.dtype, shape: torch.Size, order: tuple[int, ...] | None, **fields: Any
) -> Signature:
    name, nbytes = memory.dtype_name(dtype), shape.numel() * dtype.itemsize
    return Signature(kind, name, (tuple(shape),), nbytes, dim_order=order or (), **fields)


def strided(tensors: Tensors) -> tuple[str, str] | None:
    for tensor in tensors:
        if memory.dim_order(tensor) is None:
            shape = f"shape {list(tensor.shape)}, strides {list(tensor.stride())}"
            return "strided-tensor", f"a tensor with gaps or overlaps in memory ({shape})"
    return None


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
