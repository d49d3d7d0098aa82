"""Fourier transforms of 16-bit floats. On the CPU, torch turns them down before any operator."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from emulator.cuda.devices import Gpus
from emulator.cuda.operators.arguments import check
from emulator.cuda.placement import first_tag
from emulator.cuda.tensors.calls import Args, Kwargs, TorchFunction, run_on_args_device

_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}


def _signal_sizes(name: str, signal: Tensor, result: Tensor, sizes: Any, dims: Any) -> list[int]:
    sizes = [sizes] if isinstance(sizes, int) else sizes
    if dims is None:
        count = {"2": 2, "n": len(sizes or signal.shape)}.get(name[-1], 1)
        dims = range(-count, 0)
    *others, last = [dims] if isinstance(dims, int) else dims
    length = result.shape[last]
    if name.startswith(("fft_rfft", "fft_ihfft")):  # the result has only half of the spectrum
        length = sizes[-1] if sizes and sizes[-1] != -1 else signal.shape[last]
    return [*(result.shape[dim] for dim in others), length]


def _in_float32(
    call: TorchFunction, signal: Tensor, *args: Any, out: Any = None, **kwargs: Any
) -> Any:
    result = call.func(signal.to(_WIDER[signal.dtype]), *args, **kwargs)
    given = dict(zip(("n", "dim"), args, strict=False)) | kwargs
    sizes = _signal_sizes(
        call.name, signal, result, given.get("n", given.get("s")), given.get("dim")
    )
    check(
        all(size.bit_count() == 1 for size in sizes),
        "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
        f"precision, but got a signal size of{sizes}",
    )
    result = result.to(_NARROWER[result.dtype])
    return result if out is None else out.resize_(result.shape).copy_(result)


def _transform(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    if not args and "input" in kwargs:
        args = ((kwargs := dict(kwargs)).pop("input"),)
    if first_tag(args[:1]) is not None and args[0].dtype in _WIDER:
        call = call._replace(func=functools.partial(_in_float32, call))
    return run_on_args_device(gpus, call, args, kwargs)


HANDLERS = {
    f"fft_{inverse}{kind}fft{dims}": _transform
    for inverse in ("", "i")
    for kind in ("", "r", "h")
    for dims in ("", "2", "n")
}
