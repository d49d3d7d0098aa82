"""Specs answer as torch's own tensors do."""

import itertools

import pytest
import torch

from emulator.model import tensors
from emulator.model.tensors import TensorSpec
from emulator.scenario.values import DTYPE_BYTES

BLOCK = torch.zeros(2, 3, 4, 5, dtype=torch.complex64)
LAYOUTS = [
    BLOCK,
    BLOCK.permute(3, 0, 2, 1),
    BLOCK.to(memory_format=torch.channels_last),
    BLOCK[:, ::2],
    BLOCK[0, 0].t()[::2],
    BLOCK[:1, :, :1].transpose(1, 3),
    BLOCK[0, :1].transpose(1, 2).expand(2, -1, -1),
    BLOCK[0, :, :1].transpose(0, 2).expand(-1, 2, -1),
]


def spec_of(tensor):
    strides = None if tensor.is_contiguous() else tensor.stride()
    return TensorSpec(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), strides)


@pytest.mark.parametrize("tensor", LAYOUTS)
def test_a_layout_is_judged_and_kept_as_torch_does(tensor):
    spec = spec_of(tensor)
    assert spec.nbytes == tensor.nbytes
    assert spec.is_channels_last == tensor.is_contiguous(memory_format=torch.channels_last)
    assert (spec.dim_order is None) != torch.ops.aten.is_non_overlapping_and_dense(tensor)
    assert spec.as_real() == spec_of(torch.view_as_real(tensor))
    assert spec.cloned().dim_order == spec_of(tensor.clone()).dim_order


@pytest.mark.parametrize(("rows", "count"), [(6, 3), (7, 3), (2, 4), (9, 6), (0, 3)])
def test_chunks_have_torchs_shapes(rows, count):
    tensor = torch.zeros(rows, 2)
    assert spec_of(tensor).chunks(count) == tuple(map(spec_of, tensor.chunk(count)))


@pytest.mark.parametrize("dtype", [*DTYPE_BYTES, "uint16", "float8_e4m3fn"])
def test_a_dtypes_size_and_cpp_name_are_torchs(dtype):
    empty = torch.empty(0, dtype=getattr(torch, dtype))
    assert tensors.itemsize(dtype) == empty.element_size()
    assert f"torch.{tensors.scalar_type_name(dtype)}Tensor" == empty.type()


def test_dtypes_are_promoted_as_in_torch():
    for one, other in itertools.product(DTYPE_BYTES, repeat=2):
        promoted = torch.promote_types(getattr(torch, one), getattr(torch, other))
        assert f"torch.{tensors.promote_types(one, other)}" == str(promoted)
