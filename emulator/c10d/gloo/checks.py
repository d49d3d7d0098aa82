"""The checks that ProcessGroupGloo makes of its arguments, with its own words."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from emulator.backends.gloo import rules as gloo
from emulator.model.operations import Kind

Tensors = Sequence[torch.Tensor]

_OPS: Any = dist.ReduceOp.RedOpType
OP_NUMBERS: dict[str, int] = {name: int(op) for name, op in _OPS.__members__.items()}

# The dtypes that Gloo's collectives take, with their C++ names.
_CARRIED = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "c10::Half",
    torch.bfloat16: "c10::BFloat16",
    torch.int8: "signed char",
    torch.uint8: "unsigned char",
    torch.bool: "bool",
    torch.int32: "int",
    torch.int64: "long int",
}
_CPP_NAMES = {
    **_CARRIED,
    torch.int16: "short int",
    torch.complex64: "c10::complex<float>",
    torch.complex128: "c10::complex<double>",
}


@functools.cache
def has_list_all_to_all() -> bool:
    """torch 2.11's Gloo has none. Only its header says so, short of opening a real group."""
    header = Path(*torch.__path__, "include/torch/csrc/distributed/c10d/ProcessGroupGloo.hpp")
    return not header.exists() or " alltoall(" in header.read_text()


def bad_dtype(dtype: torch.dtype) -> str | None:
    return None if dtype in _CARRIED else "Invalid scalar type"


def bad_reduction(dtype: torch.dtype, op: str, kind: Kind) -> str | None:
    if dtype.is_complex:
        if op not in ("SUM", "AVG", "PREMUL_SUM"):
            # The op is printed as if it were a character.
            return (
                f"{gloo.wire_kind(kind).value} does not support{OP_NUMBERS[op]:c}on complex tensors"
            )
        dtype = dtype.to_real()
    if dtype not in _CARRIED:
        return bad_dtype(dtype)
    if op == "PREMUL_SUM":
        return "Cannot use ReduceOp.PREMUL_SUM with Gloo"
    if op in ("BAND", "BOR", "BXOR") and dtype.is_floating_point:
        return f"Cannot use ReduceOp.{op} with non-integral dtype"
    return None


def bad_splits(splits: Sequence[int], tensor: torch.Tensor, size: int) -> str | None:
    if not splits:
        uneven = tensor.size(0) % size
        return "Tensor's dim 0 does not divide equally across group size" if uneven else None
    if len(splits) != size:
        return "Number of tensor splits not equal to group size"
    return "Split sizes doesn't match total dim 0 size" if sum(splits) != tensor.size(0) else None


def enforce_failed(where: str, condition: str) -> str:
    return f"[enforce fail at {gloo.SOURCE}/{where}] {condition}. "


def check_equal(expression: str, left: object, right: object) -> None:
    if left != right:
        raise RuntimeError(f"Check failed: {expression} ({_cpp(left)} vs. {_cpp(right)}). \n")


def _cpp(value: object) -> str:
    if isinstance(value, torch.dtype):
        return _CPP_NAMES.get(value, str(value))
    return " ".join(map(str, value)) if isinstance(value, torch.Size) else str(value)


def _sizes(tensor: torch.Tensor) -> str:
    return f"({', '.join(map(str, tensor.shape))})"


def _options(tensor: torch.Tensor) -> str:
    return (
        f"TensorOptions(dtype={_cpp(tensor.dtype)}, device=cpu, layout=Strided, "
        "requires_grad=false (default), pinned_memory=false (default), memory_format=(nullopt))"
    )


def _legacy_type(tensor: torch.Tensor) -> str:
    return f"CPU{tensor.type().removeprefix('torch.').removesuffix('Tensor')}Type"


class Checks:
    """The checks of one method, whose name starts each message."""

    def __init__(
        self, method: str, backend: str = "ProcessGroupGloo", error: type[Exception] = RuntimeError
    ) -> None:
        self._prefix, self._error = f"{backend}::{method}", error

    def fail(self, message: str) -> NoReturn:
        raise self._error(f"{self._prefix}: {message}")

    def root(self, root: int, size: int) -> None:
        if not 0 <= root < size:
            self.fail(f"invalid root rank: {root}")

    def root_tensor(self, index: int, tensors: Tensors) -> None:
        if not 0 <= index < len(tensors):
            self.fail(f"invalid root tensor: {index}")

    def single(self, tensors: Tensors, side: str = "") -> None:
        if len(tensors) != 1:
            self.fail(f"requires a single-element {side}tensor list")

    def alike(self, tensors: Tensors, model: torch.Tensor) -> None:
        for index, tensor in enumerate(tensors):
            if tensor.dtype != model.dtype:
                expected, got = _options(model), _options(tensor)
                self.fail(f"invalid tensor type at index {index} (expected {expected}, got {got})")
            if tensor.shape != model.shape:
                expected, got = _sizes(model), _sizes(tensor)
                self.fail(f"invalid tensor size at index {index} (expected {expected}, got {got})")

    def roots_list(self, lists: Sequence[Tensors], side: str, size: int, is_root: bool) -> None:
        if not is_root:
            if lists:
                self.fail(f"requires empty {side} on non-root")
        elif len(lists) != 1:
            self.fail(
                f"requires a single-element {side} list containing a list with {size} tensors."
            )
        elif len(lists[0]) != size:
            self.fail(
                f"Incorrect {side} list size {len(lists[0])}. {side.capitalize()} list size "
                f"should be {size}, same as size of the process group."
            )

    def gather_lists(self, outputs: Sequence[Tensors], inputs: Tensors, size: int) -> None:
        if not inputs:
            self.fail("requires non-empty input tensor list")
        if len(inputs) != len(outputs):
            self.fail("requires input/output tensor lists to have the same length")
        for index, output in enumerate(outputs):
            if len(output) != len(inputs) * size:
                self.fail(
                    f"invalid output tensor list at index {index} "
                    f"(expected length {len(inputs) * size}, got {len(output)})"
                )
        for tensors in (inputs, *outputs):
            self.alike(tensors, inputs[0])

    def coalesced_lists(self, outputs: Sequence[Tensors], inputs: Tensors, size: int) -> None:
        if not inputs:
            self.fail("requires non-empty input tensor list")
        if len(outputs) != size:
            self.fail("output lists should be equal to world size")
        for output in outputs:
            if len(output) != len(inputs):
                self.fail(
                    f"invalid output size: (expected length {len(inputs)}, got {len(output)})"
                )
        for output in outputs:
            for index, (expected, got) in enumerate(zip(inputs, output, strict=True)):
                if expected.shape != got.shape:
                    self.fail(
                        f"invalid size of output tensor at index {index} "
                        f"(expected length {_sizes(expected)}, got {_sizes(got)})"
                    )
                if expected.dtype != got.dtype:
                    self.fail(
                        f"invalid tensor type at index {index} "
                        f"(expected {_legacy_type(expected)}, got {_legacy_type(got)})"
                    )

    def exchange_lists(self, outputs: Tensors, inputs: Tensors, size: int) -> None:
        for side, tensors in (("input", inputs), ("output", outputs)):
            if len(tensors) != size:
                self.fail(
                    f"{side} tensor list size {len(tensors)} does not match world size {size}"
                )
        self.alike(inputs, inputs[0])
        self.alike(outputs, outputs[0])
        if inputs[0].dtype != outputs[0].dtype:
            self.fail("input and output tensors must have the same type")
        if inputs[0].shape != outputs[0].shape:
            self.fail("input and output tensors must have the same size")


def check_message(tensors: Tensors, tag: int) -> torch.Tensor:
    if len(tensors) != 1:
        raise RuntimeError("ProcessGroupGloo::send takes a single tensor")
    if not tensors[0].is_contiguous():
        raise RuntimeError("input tensor has to be contiguous")
    if tag < 0:
        raise RuntimeError("Tag must be nonnegative")
    return tensors[0]
