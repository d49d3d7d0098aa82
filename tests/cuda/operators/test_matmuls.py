"""Matrix products with an `out_dtype`, in groups, and of scaled float8 matrices."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType

from tests.cuda.operators.references import alone, compare_with_references, random
from tests.running import error_of, run, verdict

BF16, FP8, FP32 = torch.bfloat16, torch.float8_e4m3fn, torch.float32
ENDS = [16, 16, 48]  # the second group is empty


def with_out_dtype(product, *shapes, **factors):
    """In 16 bits, the sums of these would be rounded."""
    inputs = [torch.randn(shape).to(BF16) for shape in shapes]
    widened = functools.partial(product, out_dtype=FP32, **factors)
    return inputs, widened, functools.partial(product, **factors)


def accumulating():
    inputs = [torch.randn(3, 5), torch.randn(3, 64).half(), torch.randn(64, 5).half()]
    return inputs, lambda total, *rest: torch.addmm(total, *rest, FP32, out=total), torch.addmm


def float8(*shape):
    return random(*shape, dtype=FP8)


def scales(*shape):
    return torch.rand(shape) + 0.5


def spread(scale, matrix):
    for dim, size in enumerate(matrix.shape):
        scale = scale.repeat_interleave(size // scale.shape[dim], dim)
    return matrix * scale


def scaled(left_scales, right_scales, multiply=None):
    inputs = [float8(128, 256), float8(256, 256).T, scales(*left_scales), scales(*right_scales)]
    multiply = multiply or functools.partial(torch._scaled_mm, out_dtype=FP32)
    return inputs, multiply, lambda a, b, by_a, by_b: spread(by_a, a) @ spread(by_b, b)


def by_recipe(recipe_a, recipe_b, lay_out=lambda scale: scale):
    return lambda a, b, by_a, by_b: F.scaled_mm(
        a, b, by_a, recipe_a, lay_out(by_b), recipe_b, output_dtype=FP32
    )


def ends():
    return torch.tensor(ENDS, dtype=torch.int32).cuda()


def by_groups_of_rows(left, right):
    parts = left.tensor_split(ENDS)
    products = [part @ matrix for part, matrix in zip(parts, right, strict=False)]
    return torch.cat([*products, left.new_zeros(len(parts[-1]), right.shape[-1])])


def scaled_groups_of_rows(multiply):
    inputs = [float8(48, 32), float8(3, 16, 32).mT, scales(48), scales(3, 16)]
    return (
        inputs,
        functools.partial(multiply, offs=ends()),
        lambda a, b, by_a, by_b: by_groups_of_rows(a * by_a[:, None], b * by_b[:, None]),
    )


def scaled_groups_of_depth():
    def reference(a, b, by_a, by_b):
        parts = zip(a.tensor_split(ENDS[:-1], 1), b.tensor_split(ENDS[:-1]), strict=True)
        return torch.stack([x @ y for x, y in parts]) * by_a.view(3, 32, 1) * by_b.view(3, 1, 16)

    inputs = [float8(32, 48), float8(16, 48).T, scales(3 * 32), scales(3 * 16)]
    return inputs, functools.partial(torch._scaled_grouped_mm, offs=ends()), reference


ROWS, BY_128, SQUARES = (
    ScalingType.RowWise,
    ScalingType.BlockWise1x128,
    ScalingType.BlockWise128x128,
)
CASES = {
    "mm": lambda: with_out_dtype(torch.mm, (3, 64), (64, 5)),
    "bmm": lambda: with_out_dtype(torch.bmm, (2, 3, 64), (2, 64, 5)),
    "addmm": lambda: with_out_dtype(torch.addmm, (3, 5), (3, 64), (64, 5), beta=2, alpha=3),
    "baddbmm": lambda: with_out_dtype(torch.baddbmm, (2, 3, 5), (2, 3, 64), (2, 64, 5)),
    "into its own input": accumulating,
    "one scale": lambda: scaled((1, 1), (1, 1)),
    "by rows": lambda: scaled((128, 1), (1, 256)),
    "by blocks": lambda: scaled((128, 2), (2, 2)),
    "a recipe of rows": lambda: scaled((128, 1), (1, 256), by_recipe(ROWS, ROWS)),
    "a recipe of strips": lambda: scaled((128, 2), (2, 256), by_recipe(BY_128, BY_128, torch.t)),
    "a recipe of squares": lambda: scaled(
        (128, 2), (2, 2), by_recipe(BY_128, SQUARES, lambda it: F.pad(it.T, (0, 2)).T)
    ),
    "groups of rows": lambda: scaled_groups_of_rows(torch._scaled_grouped_mm),
    "a recipe for groups": lambda: scaled_groups_of_rows(
        lambda a, b, by_a, by_b, offs: F.scaled_grouped_mm(a, b, by_a, ROWS, by_b, ROWS, offs=offs)
    ),
    "groups of depth": scaled_groups_of_depth,
}


def test_each_product_is_that_of_float64():
    compare_with_references(CASES, differentiate=False)


def test_a_grouped_product_has_gradients_and_zeros_past_its_last_group():
    def case():
        inputs = [random(56, 16, dtype=BF16), random(3, 16, 8, dtype=BF16)]
        return inputs, functools.partial(F.grouped_mm, offs=ends()), by_groups_of_rows

    compare_with_references({"grouped": case})


def test_what_cuda_turns_down_is_the_programs_error():
    def program():
        x, one = torch.ones(16, 16, device="cuda"), torch.ones((), device="cuda")
        wide, narrow = x.to(torch.float8_e5m2), x.to(FP8)
        return [
            error_of(torch.mm, x, x, BF16),
            error_of(torch.mm, x.half(), x.half()[:3], FP32),
            error_of(torch.mm, x.half(), x.half(), FP32, out=x.half()),
            error_of(torch._scaled_mm, wide, wide.T, one, one),
            error_of(torch._scaled_mm, narrow, narrow[:8].T, one, one),
            error_of(torch._scaled_mm, narrow, narrow.T, x[:3], one),
            error_of(torch.mm, x.half().cpu(), x.half().cpu(), FP32),
        ]

    words = "out_dtype must", "shapes cannot", "Expected out", "two Float8_e5m2", "divisible by 16"
    words += "Invalid scaling", "'CPU' backend"
    for word, error in zip(words, alone(program), strict=True):
        assert word in error


def test_block_scaled_formats_are_refused_by_name():
    def program(rank):
        x = torch.ones(128, 128, device="cuda").to(FP8)
        scale = torch.ones(512, device="cuda").to(torch.float8_e8m0fnu)
        torch._scaled_mm(x, x.T, scale, scale, out_dtype=BF16)

    result = run(program, 1, gpus=1)
    assert verdict(result)[:2] == ("undecided", "unsupported")
    assert "aten::_scaled_mm with the scales of an MX" in " ".join(str(result).split())


def test_a_float8_product_takes_half_the_time_of_one_in_16_bits():
    def program():
        x, one = torch.ones(1280, 1280, device="cuda"), torch.ones((), device="cuda")
        half, narrow = x.half(), x.to(FP8)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        events[0].record()
        torch.mm(half, half, FP32)
        events[1].record()
        torch._scaled_mm(narrow, narrow.T, one, one, out_dtype=BF16)
        events[2].record()
        torch.cuda.synchronize()
        return [events[at].elapsed_time(events[at + 1]) - 0.004 for at in range(2)]

    expected = 2 * 1280**3 / (0.55 * 989e9)
    assert alone(program) == pytest.approx([expected, expected / 2], rel=0.02)
