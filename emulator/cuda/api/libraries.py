"""The calls of the CUDA runtime and of NVTX that torch exposes, as `torch.cuda.cudart()` does."""

from __future__ import annotations

import types
from typing import Any, ClassVar

import torch

from emulator.cuda import refusals
from emulator.cuda.api.memory import free_and_total
from emulator.cuda.devices import Gpus
from emulator.cuda.stand_ins import Override, absent, function_stand_in
from emulator.runtime.patches import Patches

_SUCCESS, _INVALID_VALUE, _ALREADY_REGISTERED, _NOT_REGISTERED = 0, 1, 712, 713
_ERROR_TEXTS = {
    _SUCCESS: "no error",
    _INVALID_VALUE: "invalid argument",
    _ALREADY_REGISTERED: "part or all of the requested memory range is already mapped",
    _NOT_REGISTERED: "pointer does not correspond to a registered memory region",
}
_REGISTER_FLAGS = 0b1111  # portable, mapped, I/O memory and read-only


class _CudaError(int):
    """The binding's enum, which names only one of its values."""

    success: ClassVar[_CudaError]

    @property
    def value(self) -> int:
        return int(self)

    @property
    def name(self) -> str:
        return "???" if self else "success"

    def __repr__(self) -> str:
        return f"<cudaError.{self.name}: {self.value}>"

    def __str__(self) -> str:
        return f"cudaError.{self.name}"


_CudaError.success = _CudaError(_SUCCESS)
_real_cudart: Any = getattr(torch._C, "_cudart", None)
_real_nvtx: Any = torch.cuda.nvtx._nvtx
_status: Any = getattr(_real_cudart, "cudaError", _CudaError)


def _register(gpus: Gpus, address: int, size: int, flags: int, /) -> object:
    if address <= 0 or size <= 0 or flags & ~_REGISTER_FLAGS:
        return _status(_INVALID_VALUE)
    return _status(_SUCCESS if gpus.pinned.register(address, size) else _ALREADY_REGISTERED)


def _unregister(gpus: Gpus, address: int, /) -> object:
    return _status(_SUCCESS if gpus.pinned.unregister(address) else _NOT_REGISTERED)


def _error_text(gpus: Gpus, error: int, /) -> str:
    if int(error) not in _ERROR_TEXTS:
        gpus.rank.refuse(f"cudaGetErrorString for the error {int(error)}")
    return _ERROR_TEXTS[int(error)]


_CUDART: dict[str, Override] = {
    "cudaHostRegister": _register,
    "cudaHostUnregister": _unregister,
    "cudaGetErrorString": _error_text,
    "cudaMemGetInfo": free_and_total,
    "cudaProfilerStart": lambda gpus: _status(_SUCCESS),
    "cudaProfilerStop": lambda gpus: _status(_SUCCESS),
    **{
        name: refusals.refusing(f"torch.cuda.cudart().{name}")
        for name in ("cudaStreamCreate", "cudaStreamDestroy")
    },
}
# No profiler listens to these.
_NVTX: dict[str, Override] = {
    "rangePushA": lambda gpus, message: 0,
    "rangePop": lambda gpus: 0,
    "rangeStartA": lambda gpus, message: 0,
    "rangeEnd": lambda gpus, range_id: None,
    "markA": lambda gpus, message: None,
    "deviceRangeStart": lambda gpus, message, stream: object(),
    "deviceRangeEnd": lambda gpus, range_handle, stream: None,
}


def _module(name: str, real: object, overrides: dict[str, Override], **rest: object) -> object:
    module = types.ModuleType(f"torch._C.{name}")
    for function, override in overrides.items():
        original = getattr(real, function, None) or absent(f"{name}.{function}")
        setattr(module, function, function_stand_in(original, override))
    vars(module).update(rest)
    return module


MODULES = {
    "_cudart": _module("_cudart", _real_cudart, _CUDART, cudaError=_status),
    "_nvtx": _module("_nvtx", _real_nvtx, _NVTX),
}


def install(patches: Patches) -> None:
    for name, user in (("_cudart", torch.cuda), ("_nvtx", torch.cuda.nvtx)):
        patches.set(user, name, MODULES[name])
        if name in vars(torch._C):
            patches.set(torch._C, name, MODULES[name])
