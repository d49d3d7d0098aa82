"""The `TensorOps` of real tensors: all that plans and faults ask of torch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from emulator.backends.call_plans import BoundPlan, CallTensors, Plan, Receiver, Scaling
from emulator.c10d.tensors import grades
from emulator.c10d.tensors.borrowing import BorrowedTensor, try_to_borrow
from emulator.c10d.tensors.premul_factor import PremulFactor
from emulator.c10d.tensors.races import RaceWatcher
from emulator.client.pending_ops import pending_ops
from emulator.cuda.placement import device_of, place
from emulator.model.calls import CallSpec
from emulator.model.chunks import Chunk, Chunks, cut, join
from emulator.model.faults.fault import Fault, FaultKind
from emulator.runtime import memory
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import on_main_thread, own_rank
from emulator.runtime.rank_base import any_rank

Tensors = Sequence[torch.Tensor]

# These reduce one tensor, and wait for that at once.
_LENDERS = "all_reduce", "reduce_scatter_single", "reduce_scatter_tensor"

read, write, fill = memory.read, memory.write, memory.fill
read_raw, write_raw = memory.read_raw, memory.write_raw


def bind(plan: Plan, call: CallSpec, tensors: CallTensors) -> BoundPlan:
    rank = any_rank()
    is_graded = rank is not None and rank.job.skips_large_tensors
    return grades.bind(plan, call, tensors) if is_graded else plan.bind(call, tensors)


class unobserved:
    """A class, since `contextmanager` would add a generator to every call."""

    def __enter__(self) -> None:
        self._functions = torch._C.DisableTorchFunction()
        self._dispatch = torch._C._DisableTorchDispatch()
        self._functions.__enter__()
        self._dispatch.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._dispatch.__exit__(*error)
        self._functions.__exit__(*error)


def _tracked(tensors: Iterable[torch.Tensor]) -> Tensors:
    return [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]


def _show_to_autograd(tracked: Tensors) -> None:
    """It must see the write, or refuse it, as it does when a real backend calls `copy_`."""
    for tensor in tracked:
        with torch.enable_grad():
            tensor.copy_(tensor.detach().clone())


def copier(lists: Sequence[Tensors]) -> Receiver:
    tracked = _tracked(itertools.chain.from_iterable(lists))

    def receive(chunks: Chunks) -> None:
        _show_to_autograd(tracked)
        for tensors, data in zip(lists, itertools.cycle(chunks), strict=False):
            memory.write(tensors, data)

    return receive


def share_copier(whole: torch.Tensor, count: int) -> Receiver:
    tracked = _tracked(chunk(whole, count) if whole.requires_grad else ())
    room = whole.nbytes // count

    def receive(chunks: Chunks) -> None:
        _show_to_autograd(tracked)
        if set(map(len, chunks)) - {room}:  # the members disagree
            old = cut(memory.read([whole]), [room] * count)
            chunks = tuple(
                join([new[:room], own[len(new) :]]) for new, own in zip(chunks, old, strict=True)
            )
        memory.fill(whole, *chunks)

    return receive


def copy(source: torch.Tensor, target: torch.Tensor) -> None:
    with unobserved(), torch.inference_mode():
        target.data.copy_(source)


def clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def chunk(tensor: torch.Tensor, count: int) -> Tensors:
    with unobserved():
        return list(tensor.chunk(count))


def leading(tensor: torch.Tensor, numel: int) -> torch.Tensor:
    with unobserved():
        return tensor.detach().view(-1)[:numel]


def unstack(tensor: torch.Tensor, shape: Sequence[int]) -> Tensors:
    return list(tensor.view(*shape))


_SCALINGS: dict[Scaling, Callable[[torch.Tensor, Any], torch.Tensor]] = {
    Scaling.DIVIDE_AND_TRUNCATE: lambda values, by: values.div(by, rounding_mode="trunc"),
    Scaling.MULTIPLY: lambda values, by: values * by,
    Scaling.MULTIPLY_IN_DTYPE: lambda values, by: values * torch.as_tensor(by, dtype=values.dtype),
}


def scale(data: Chunk, dtype: str, how: Scaling, by: Any) -> Chunk:
    torch_dtype: torch.dtype = getattr(torch, dtype)
    values = memory.from_bytes(data, torch_dtype, [len(data) // torch_dtype.itemsize])
    if how is Scaling.DIVIDE:
        return memory.read_raw(values.div_(by))
    values = torch.view_as_real(values) if values.is_complex() else values
    is_float8 = values.element_size() == 1 and values.is_floating_point()  # it has no arithmetic
    scaled = _SCALINGS[how](values.float() if is_float8 else values, by)
    return memory.read([scaled.to(values.dtype)])


def premul_factor() -> float | torch.Tensor:
    return own_rank("a collective").part(PremulFactor).read()


def borrow(tensor: torch.Tensor) -> tuple[BorrowedTensor, Callable[[bool], None]] | None:
    """A tensor is copied wherever something else could come between the call and its end.

    A fault could undo the operation, another operation's callback could block the rank, and the
    race detector would make the tensor move. An exploration of hash seeds reads only copies.
    """
    rank = on_main_thread()  # a rank can lend only one buffer at a time
    if rank is None or rank.job.faults or rank.job.rank_hash_seeds or not rank.job.data:
        return None
    if pending_ops(rank) or rank.part(RaceWatcher).watches or capture_site().api not in _LENDERS:
        return None
    borrowed = try_to_borrow(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
    return None if borrowed is None else (borrowed, borrowed.give_back)


def sparse_sum(tensors: Tensors) -> tuple[Chunks, Receiver]:
    """Each rank sends three chunks (shape, indices, values), and sums those of all the ranks."""
    own = functools.reduce(torch.add, (tensor.detach() for tensor in tensors)).coalesce()
    dims = own.sparse_dim()

    def rebuild(indices: Chunk, values: Chunk) -> torch.Tensor:
        count = len(indices) // (8 * dims)
        return torch.sparse_coo_tensor(
            memory.from_bytes(indices, torch.int64, [dims, count]),
            memory.from_bytes(values, own.dtype, [count, *own.shape[dims:]]),
            own.shape,
            check_invariants=False,
        )

    def receive(chunks: Chunks) -> None:
        if len(set(chunks[::3])) > 1:
            raise RuntimeError("Sparse dimensions do not match")
        shares = map(rebuild, chunks[1::3], chunks[2::3])
        total = functools.reduce(torch.Tensor.add_, shares).coalesce()
        with torch.no_grad():
            for tensor in tensors:
                tensor.copy_(total)

    sent = str(own.shape).encode(), memory.read([own.indices()]), memory.read([own.values()])
    return sent, receive


def _on_the_gpu_of(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    gpu = device_of(model)
    return tensor if gpu is None else place(tensor, gpu)


def cast(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    return _on_the_gpu_of(tensor, tensor.detach().to(getattr(torch, dtype), copy=True))


def resize(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    resized = tensor.detach().new_zeros(math.prod(shape))
    resized[: tensor.numel()] = tensor.detach().reshape(-1)[: len(resized)]
    return _on_the_gpu_of(tensor, resized.view(tuple(shape)))


def corrupt(tensors: Tensors, fault: Fault) -> None:
    """Works in place, as failing memory would. Elements are counted through all the tensors."""
    index = fault.element
    for tensor in tensors:
        if index < tensor.numel():
            with torch.inference_mode():
                _corrupt_element(_element(tensor, index), fault)
            return
        index -= tensor.numel()


def _element(tensor: torch.Tensor, index: int) -> torch.Tensor:
    offset = int(tensor.storage_offset())
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        index, coordinate = divmod(index, size)
        offset += coordinate * stride
    return tensor.data.as_strided((1,), (1,), offset)


def _corrupt_element(element: torch.Tensor, fault: Fault) -> None:
    if fault.kind is FaultKind.NAN:
        element.fill_(math.nan)
        return
    below_the_sign = 0 if element.dtype is torch.bool else 8 * element.element_size() - 2
    byte, bit = divmod(below_the_sign if fault.bit is None else fault.bit, 8)
    element.view(torch.uint8)[byte] ^= 1 << bit
