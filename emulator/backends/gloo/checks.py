"""The checks that ProcessGroupGloo makes of its arguments, in its own words.

The functions that return an error are for those that Gloo reports only in wait().
"""

from __future__ import annotations

from collections.abc import Sequence

from emulator.backends import versions
from emulator.backends.common_checks import (
    BITWISE_OPS,
    COMMON_DTYPES,
    ArgumentChecks,
    cpp_sizes,
    layout_of,
    splits_error,
    type_of,
)
from emulator.backends.gloo import rules
from emulator.model.calls import CallSpec
from emulator.model.operations import OpKind
from emulator.model.tensors import (
    TensorSpec,
    is_complex,
    is_floating_point,
    real_dtype,
    scalar_type_name,
)

Specs = Sequence[TensorSpec]

_OP_NUMBERS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", *BITWISE_OPS)


def checks_of(method: str) -> ArgumentChecks:
    return ArgumentChecks(f"ProcessGroupGloo::{method}")


def has_list_all_to_all() -> bool:
    """torch 2.11's Gloo has none."""
    return versions.overrides("ProcessGroupGloo", "alltoall")


def dtype_error(dtype: str) -> str | None:
    return None if dtype in COMMON_DTYPES else "Invalid scalar type"


def reduction_error(dtype: str, op: str | None, kind: OpKind) -> str | None:
    if is_complex(dtype) and op not in ("SUM", "AVG", "PREMUL_SUM"):
        # Gloo prints the op's number as if it were a character.
        printed = chr(_OP_NUMBERS.index(op))
        return f"{rules.wire_kind(kind).value} does not support{printed}on complex tensors"
    if error := dtype_error(real_dtype(dtype)):
        return error
    if op == "PREMUL_SUM":
        return "Cannot use ReduceOp.PREMUL_SUM with Gloo"
    if op in BITWISE_OPS and is_floating_point(dtype):
        return f"Cannot use ReduceOp.{op} with non-integral dtype"
    return None


def average_error(dtype: str, op: str | None) -> str | None:
    """Gloo divides the sum in place, which torch refuses for integers."""
    if op != "AVG" or is_floating_point(dtype) or is_complex(dtype):
        return None
    return f"result type Float can't be cast to the desired output type {scalar_type_name(dtype)}"


def enforce_failed(where: str, condition: str) -> str:
    return f"[enforce fail at {rules.SOURCE}/{where}] {condition}. "


def even_split_error(output: TensorSpec, whole: TensorSpec, size: int) -> str | None:
    if versions.release() >= (2, 14):  # earlier ones cut an all-to-all by bytes, not by rows
        error = splits_error((), whole, size) or splits_error((), output, size)
        if error is not None:
            return error
    if whole.nbytes % size:
        return enforce_failed("alltoall.cc:29", "in->size % context->size == 0")
    if whole.nbytes != output.nbytes:
        return enforce_failed("alltoall.cc:30", "in->size == out->size")
    return None


def check_equal(expression: str, left: object, right: object) -> None:
    if left != right:
        left, right = (_printed(value) for value in (left, right))
        raise RuntimeError(f"Check failed: {expression} ({left} vs. {right}). \n")


def _printed(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _check_reduced(checks: ArgumentChecks, tensors: Specs) -> None:
    if not tensors:
        checks.fail("requires non-empty tensor list")
    for index, tensor in enumerate(tensors):
        if tensor.is_sparse != tensors[0].is_sparse:
            layouts = f"expected {layout_of(tensors[0])}, got {layout_of(tensor)}"
            checks.fail(f"invalid tensor layout at index {index} ({layouts})")


def check_all_reduce(tensors: Specs) -> None:
    _check_reduced(checks := checks_of("allreduce"), tensors)
    checks.alike(tensors[1:], tensors[0])


def check_all_reduce_coalesced(tensors: Specs) -> None:
    _check_reduced(checks := checks_of("allreduce_coalesced"), tensors)
    if len(set(map(type_of, tensors))) > 1:
        checks.fail("tensors must all have the same type")
    if len({tensor.gpu for tensor in tensors}) > 1:
        checks.fail("tensors must all be on the same device")
    if tensors[0].gpu is not None:
        checks.fail("unsupported device type cuda")
    if tensors[0].is_sparse:
        checks.fail("unsupported layout")


def _type_name(tensor: TensorSpec) -> str:
    """torch rewrites the C++ names of its oldest types, in an error that reaches Python."""
    scalar, is_on_a_gpu = scalar_type_name(tensor.dtype), tensor.gpu is not None
    if scalar in ("Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double"):
        return f"torch{'.cuda' * is_on_a_gpu}{'.sparse' * tensor.is_sparse}.{scalar}Tensor"
    return f"{'Sparse' * tensor.is_sparse}{'CUDA' if is_on_a_gpu else 'CPU'}{scalar}Type"


def check_all_gather(outputs: Sequence[Specs], inputs: Specs, size: int) -> None:
    checks = checks_of("allgather")
    if not inputs:
        checks.fail("requires non-empty input tensor list")
    if len(inputs) != len(outputs):
        checks.fail("requires input/output tensor lists to have the same length")
    for index, output in enumerate(outputs):
        if len(output) != len(inputs) * size:
            checks.fail(
                f"invalid output tensor list at index {index} "
                f"(expected length {len(inputs) * size}, got {len(output)})"
            )
    checks.dense(inputs)
    for tensors in (inputs, *outputs):
        checks.alike(tensors, inputs[0])


def check_all_gather_coalesced(outputs: Sequence[Specs], inputs: Specs, size: int) -> None:
    checks = checks_of("allgather_coalesced")
    if not inputs:
        checks.fail("requires non-empty input tensor list")
    if len(outputs) != size:
        checks.fail("output lists should be equal to world size")
    if len({tensor.gpu for tensor in inputs}) > 1:
        checks.fail("tensors should be on the same device")
    for output in outputs:
        if len(output) != len(inputs):
            checks.fail(f"invalid output size: (expected length {len(inputs)}, got {len(output)})")
    for output in outputs:
        for index, (expected, got) in enumerate(zip(inputs, output, strict=True)):
            if expected.shape != got.shape:
                checks.fail(
                    f"invalid size of output tensor at index {index} "
                    f"(expected length {cpp_sizes(expected.shape)}, got {cpp_sizes(got.shape)})"
                )
            if type_of(expected) != type_of(got):
                checks.fail(
                    f"invalid tensor type at index {index} "
                    f"(expected {_type_name(expected)}, got {_type_name(got)})"
                )
    checks.dense(inputs)


def check_all_to_all(outputs: Specs, inputs: Specs, size: int) -> None:
    if not has_list_all_to_all():
        raise RuntimeError("Backend gloo does not support alltoall")
    checks = checks_of("alltoall")
    for side, tensors in (("input", inputs), ("output", outputs)):
        if len(tensors) != size:
            checks.fail(f"{side} tensor list size {len(tensors)} does not match world size {size}")
    checks.dense(inputs)
    checks.dense(outputs)
    checks.alike(inputs, inputs[0])
    checks.alike(outputs, outputs[0])
    if type_of(inputs[0]) != type_of(outputs[0]):
        checks.fail("input and output tensors must have the same type")
    if inputs[0].shape != outputs[0].shape:
        checks.fail("input and output tensors must have the same size")


def check_message(call: CallSpec) -> None:
    if len(call.share) != 1:
        raise RuntimeError("ProcessGroupGloo::send takes a single tensor")
    if not call.share[0].is_contiguous:
        raise RuntimeError("input tensor has to be contiguous")
    if call.tag < 0:
        raise RuntimeError("Tag must be nonnegative")
    peer = call.peer
    if peer is not None and (peer == call.position or not 0 <= peer < call.size):
        # Real Gloo looks up a connection that does not exist, and crashes.
        raise RuntimeError(f"Gloo has no connection from rank {call.position} to rank {peer}")
