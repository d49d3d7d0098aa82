"""Files of the safetensors format in a run without data. Large tensors are only in the header."""

from __future__ import annotations

import importlib
import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from emulator.cuda import marks
from emulator.cuda.no_data.saving import graded_tensor
from emulator.cuda.placement import no_torch_function, tensors_among
from emulator.model.made_up import Grade
from emulator.runtime.import_hooks import replace_once_imported
from emulator.runtime.patches import Patches

_MARK = "dryrank_has_no_values"


def _dtypes() -> dict[str, torch.dtype]:
    dtypes: dict[str, torch.dtype] = importlib.import_module("safetensors.torch")._TYPES
    return dtypes


def _save(save: Callable[..., None], tensors: Any, filename: Any, metadata: Any = None) -> None:
    """The file gets a hole in place of the values, which takes no room."""
    with no_torch_function():
        is_real = not isinstance(tensors, dict) or not marks.grade_of(
            tensors_among(tensors.values())
        )
    if is_real:
        save(tensors, filename, metadata)
        return
    names = {dtype: name for name, dtype in _dtypes().items()}
    header, end = {"__metadata__": (metadata or {}) | {_MARK: ""}}, 0
    for name, tensor in sorted(tensors.items(), key=lambda it: -it[1].itemsize):  # for alignment
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": names[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)


class _Slice:
    def __init__(self, real: Any, whole: Callable[[], Tensor]) -> None:
        self.get_shape, self.get_dtype, self._whole = real.get_shape, real.get_dtype, whole

    def __getitem__(self, index: Any) -> Tensor:
        return self._whole()[index].clone()


class _OpenFile:
    def __init__(self, real: Any, device: Any) -> None:
        self._real, self._device = real, f"cuda:{device}" if isinstance(device, int) else device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __enter__(self) -> _OpenFile:
        return self

    def __exit__(self, *error: Any) -> None:
        self._real.__exit__(*error)

    def get_tensor(self, name: str) -> Tensor:
        part = self._real.get_slice(name)
        shape, dtype = part.get_shape(), _dtypes()[part.get_dtype()]
        if marks.is_large(math.prod(shape), dtype):
            return torch.empty(shape, dtype=dtype, device=self._device)
        grade = Grade.MADE_UP if _MARK in (self._real.metadata() or ()) else Grade.REAL
        return graded_tensor(self._real.get_tensor(name).clone(), grade).to(self._device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._real.keys()}  # noqa: SIM118

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._real.get_slice(name), lambda: self.get_tensor(name))


def _open(
    real: Callable[..., Any], filename: Any, framework: str, device: Any = "cpu", **options: Any
) -> Any:
    if framework not in ("pt", "torch", "pytorch"):
        return real(filename, framework, device, **options)
    return _OpenFile(real(filename, framework, **options), device or "cpu")


def install(patches: Patches) -> None:
    for module, name, around in (
        ("safetensors", "safe_open", _open),
        ("safetensors.torch", "save_file", _save),
    ):
        replace_once_imported(patches, module, name, around)
