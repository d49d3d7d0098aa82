"""Launching a Triton kernel on a virtual GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from emulator.cuda import marks
from emulator.cuda.devices import Gpus
from emulator.cuda.placement import device_of, is_pinned, no_torch_function, tensors_among
from emulator.cuda.stand_ins import function_stand_in
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches


class _Uncompiled:
    """What `warmup` returns in place of a compiled kernel."""

    def __init__(self, gpus: Gpus) -> None:
        self._gpus = gpus

    def __getattr__(self, name: str) -> Any:
        self._gpus.rank.refuse(f"{name} of a compiled Triton kernel")

    def __getitem__(self, grid: object) -> Any:
        self._gpus.rank.refuse("launching a compiled Triton kernel")


def _launch(gpus: Gpus, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if warmup:
        return _Uncompiled(gpus)
    for position, tensor in enumerate((*args, *kwargs.values())):
        is_on_host = isinstance(tensor, Tensor) and device_of(tensor) is None
        if is_on_host and tensor.numel() and not is_pinned(tensor):
            raise ValueError(
                f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)"
            )
    args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
    run = functools.partial(_run, gpus, kernel, grid, args, kwargs)
    if gpus.thread.capture is None:
        run()
    else:
        gpus.thread.capture.steps.append(run)
    return None


def _run(gpus: Gpus, kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> None:
    from emulator.cuda.triton.interpreter import interpret  # late, as ml_dtypes takes a second

    gpus.current_stream().wait_for_values()
    gpus.check(gpus.current_device)
    with no_torch_function():
        tensors = tensors_among((*args, *kwargs.values()))
        grade, is_skipped = marks.grade_of(tensors), marks.is_absent(*tensors)
        for tensor in tensors:  # nothing tells which of them the kernel writes
            marks.raise_grade(tensor, grade)
    if is_skipped:
        return
    try:
        with (
            no_torch_function(),
            torch._C._DisableTorchDispatch(),
            gpus.rank.processor_time.paused(),
        ):
            interpret(kernel, grid, args, kwargs)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        gpus.rank.refuse(f"the Triton kernel {kernel.fn.__name__} ({cause})")


def _patch(patches: Patches, runtime: Any) -> None:
    overrides: dict[tuple[type, str], Callable[..., Any]] = {
        (runtime.JITFunction, "run"): _launch,
        # All configurations take the same time, so the first is chosen, and none is cached.
        (runtime.Autotuner, "_bench"): lambda gpus, /, *args, **kwargs: [0.0] * 3,
        (runtime.Autotuner, "check_disk_cache"): lambda gpus, tuner, key, configs, tune: tune(),
    }
    for (kind, name), override in overrides.items():
        if hasattr(kind, name):
            patches.set(kind, name, function_stand_in(getattr(kind, name), override))


def install(patches: Patches) -> None:
    once_imported(patches, "triton.runtime", _patch)  # CUDA builds of torch include Triton
