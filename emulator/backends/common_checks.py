"""The argument checks in torch's C++ that all backends share, in torch's own words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from emulator.model.calls import CallSpec
from emulator.model.operations import Extent, Shape
from emulator.model.tensors import TensorSpec

BITWISE_OPS = ("BAND", "BOR", "BXOR")
# The dtypes that every backend's collectives take.
COMMON_DTYPES = frozenset(
    {"float16", "bfloat16", "float32", "float64", "bool", "int8", "uint8", "int32", "int64"}
)
_CPP_TYPES = {
    "float32": "float",
    "float64": "double",
    "float16": "c10::Half",
    "bfloat16": "c10::BFloat16",
    "int8": "signed char",
    "uint8": "unsigned char",
    "bool": "bool",
    "int16": "short int",
    "int32": "int",
    "int64": "long int",
    "complex64": "c10::complex<float>",
    "complex128": "c10::complex<double>",
}


def cpp_type(dtype: str) -> str:
    return _CPP_TYPES.get(dtype, f"torch.{dtype}")


def cpp_sizes(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))})"


def layout_of(tensor: TensorSpec) -> str:
    return "Sparse" if tensor.is_sparse else "Strided"


def type_of(tensor: TensorSpec) -> tuple[str, bool, bool]:
    """What torch's `type_equal` compares: the type of device counts, and its index does not."""
    return tensor.dtype, tensor.gpu is None, tensor.is_sparse


def _cpp_options(tensor: TensorSpec) -> str:
    device = "cpu" if tensor.gpu is None else f"cuda:{tensor.gpu}"
    return (
        f"TensorOptions(dtype={cpp_type(tensor.dtype)}, device={device}, "
        f"layout={layout_of(tensor)}, requires_grad=false (default), "
        "pinned_memory=false (default), memory_format=(nullopt))"
    )


def splits_error(splits: Sequence[int], tensor: TensorSpec, size: int) -> str | None:
    if not splits:
        is_uneven = tensor.rows % size
        return "Tensor's dim 0 does not divide equally across group size" if is_uneven else None
    if len(splits) != size:
        return "Number of tensor splits not equal to group size"
    return "Split sizes doesn't match total dim 0 size" if sum(splits) != tensor.rows else None


def all_splits_error(call: CallSpec) -> str | None:
    """Checks both sides of an all_to_all_single."""
    error = splits_error(call.input_splits, call.sources[0], call.size)
    return error or splits_error(call.output_splits, call.targets[0], call.size)


def other_rank(call: CallSpec) -> int:
    """Returns the call's root or peer, and 0 if it has neither."""
    return call.root or call.peer or 0


class ArgumentChecks:
    """The checks of one C++ method, whose name starts each message."""

    def __init__(self, method: str, error: type[Exception] = RuntimeError) -> None:
        self._method, self._error = method, error

    def fail(self, message: str) -> NoReturn:
        raise self._error(f"{self._method}: {message}")

    def root(self, call: CallSpec) -> None:
        if not 0 <= other_rank(call) < call.size:
            self.fail(f"invalid root rank: {call.root}")

    def root_tensor(self, call: CallSpec) -> None:
        if not 0 <= call.root_tensor < len(call.sources):
            self.fail(f"invalid root tensor: {call.root_tensor}")

    def single(self, tensors: Sequence[TensorSpec], side: str = "") -> None:
        if len(tensors) != 1:
            self.fail(f"requires a single-element {side}tensor list")

    def dense(self, tensors: Sequence[TensorSpec]) -> None:
        if tensors and tensors[0].is_sparse:
            self.fail("only supports dense tensors")

    def alike(self, tensors: Sequence[TensorSpec], model: TensorSpec) -> None:
        for index, tensor in enumerate(tensors):
            if type_of(tensor) != type_of(model):
                expected, got = _cpp_options(model), _cpp_options(tensor)
                self.fail(f"invalid tensor type at index {index} (expected {expected}, got {got})")
            if tensor.shape != model.shape:
                expected, got = cpp_sizes(model.shape), cpp_sizes(tensor.shape)
                self.fail(f"invalid tensor size at index {index} (expected {expected}, got {got})")

    def roots_list(self, call: CallSpec) -> None:
        """Checks the list of shares in a gather or a scatter, which only the root may give."""
        is_gather = call.operation.output is Extent.ALL_SHARES
        side, shares = ("output", call.targets) if is_gather else ("input", call.sources)
        lengths, size = call.list_lengths, call.size
        if not call.is_root:
            if lengths:
                self.fail(f"requires empty {side} on non-root")
        elif len(lengths) != 1:
            self.fail(
                f"requires a single-element {side} list containing a list with {size} tensors."
            )
        elif lengths[0] != size:
            self.fail(
                f"Incorrect {side} list size {lengths[0]}. {side.capitalize()} list size "
                f"should be {size}, same as size of the process group."
            )
        self.alike(shares, call.share[0])
