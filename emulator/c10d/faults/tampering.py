"""What faults do to a call's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from emulator.c10d.invocations import Invocation
from emulator.cuda.tensors.placement import device_of, place
from emulator.model.faults.fault import Fault, FaultKind
from emulator.model.operations import Kind


def obstacle(fault: Fault, call: Invocation, tensors: Sequence[torch.Tensor]) -> str | None:
    """Why the fault can do nothing to these tensors of the call, if that is so."""
    if not tensors or tensors[0].layout is not torch.strided:
        return "has no dense tensor"
    first = tensors[0]
    if fault.kind is FaultKind.WRONG_SHAPE:
        is_same = (
            fault.shape == call.share[0].shape if fault.shape is not None else not first.numel()
        )
        return f"already has the shape {list(call.share[0].shape)}" if is_same else None
    if fault.kind is FaultKind.WRONG_DTYPE:
        return f"already has {first.dtype}" if _other_dtype(fault, first) is first.dtype else None
    if fault.element >= sum(tensor.numel() for tensor in tensors):
        return f"has no element {fault.element}"
    if fault.kind is FaultKind.NAN and not (first.is_floating_point() or first.is_complex()):
        return f"has {first.dtype}, which has no NaN"
    if (fault.bit or 0) >= 8 * first.element_size():
        return f"has {first.dtype}, which has no bit {fault.bit}"
    return None


def _other_dtype(fault: Fault, tensor: torch.Tensor) -> torch.dtype:
    default = "float32" if tensor.dtype is torch.float64 else "float64"
    dtype: torch.dtype = getattr(torch, fault.dtype or default)
    return dtype


def disguise(fault: Fault, call: Invocation) -> Invocation:
    """The call on other tensors, changed alike so that it still passes the rank's own checks."""
    if fault.kind is FaultKind.WRONG_DTYPE:
        dtype = _other_dtype(fault, call.share[0])
        return _changed(call, lambda tensor: tensor.detach().to(dtype, copy=True))
    if fault.shape is None:
        splits = {name: call.get(name, ()) for name in ("input_split_sizes", "output_split_sizes")}
        doubled = {name: [2 * rows for rows in sizes] for name, sizes in splits.items()}
        return _changed(call, _doubled).but(**doubled)
    wanted, unit = fault.shape, max(call.share[0].numel(), 1)

    def reshape(tensor: torch.Tensor) -> torch.Tensor:
        times = 1 if call.kind is Kind.ALL_TO_ALL else tensor.numel() // unit
        return _resized(tensor, wanted if times < 2 else (times * (wanted or (1,))[0], *wanted[1:]))

    return _changed(call, reshape).but(input_split_sizes=[], output_split_sizes=[])


def _changed(call: Invocation, change: Callable[[torch.Tensor], torch.Tensor]) -> Invocation:
    def on_the_same_gpu(tensor: torch.Tensor) -> torch.Tensor:
        gpu, changed = device_of(tensor), change(tensor)
        return changed if gpu is None else place(changed, gpu)

    return call.with_tensors(on_the_same_gpu)


def loses_values(call: Invocation, disguised: Invocation) -> bool:
    """Even if every rank's call is disguised alike."""
    own, other = call.share[0], disguised.share[0]
    if torch.promote_types(own.dtype, other.dtype) is not other.dtype:
        return True
    is_in_place = call.kind in (Kind.ALL_REDUCE, Kind.REDUCE, Kind.BROADCAST, Kind.SEND, Kind.RECV)
    return other.numel() < own.numel() or (other.numel() > own.numel() and not is_in_place)


def _doubled(tensor: torch.Tensor) -> torch.Tensor:
    rows, *rest = tensor.shape or (1,)
    return _resized(tensor, (2 * rows, *rest))


def _resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    resized = tensor.detach().new_zeros(math.prod(shape))
    resized[: tensor.numel()] = tensor.detach().reshape(-1)[: len(resized)]
    return resized.view(tuple(shape))


def copy_back(disguised: Invocation, call: Invocation) -> None:
    """The program gets as much of the result as its own tensors hold."""
    with torch.inference_mode():
        for result, own in zip(disguised.outputs, call.outputs, strict=True):
            own.data.copy_(_resized(result, own.shape))


def corrupt(fault: Fault, tensors: Sequence[torch.Tensor]) -> None:
    """In place, as failing memory would. Elements are counted through all the tensors."""
    index = fault.element
    for tensor in tensors:
        if index >= tensor.numel():
            index -= tensor.numel()
            continue
        steps = enumerate(zip(tensor.shape, tensor.stride(), strict=True))
        offset = sum(index // math.prod(tensor.shape[d + 1 :]) % n * step for d, (n, step) in steps)
        with torch.inference_mode():
            element = tensor.data.as_strided((1,), (1,), int(tensor.storage_offset()) + offset)
            if fault.kind is FaultKind.NAN:
                element.fill_(math.nan)
            else:
                below_sign = 0 if tensor.dtype is torch.bool else 8 * tensor.element_size() - 2
                byte, bit = divmod(below_sign if fault.bit is None else fault.bit, 8)
                element.view(torch.uint8)[byte] ^= 1 << bit
        return
