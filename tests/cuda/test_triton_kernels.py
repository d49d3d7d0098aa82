"""Triton's kernels, in its interpreter. `make test-frameworks` installs Triton."""

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.cuda.operators.references import alone
from tests.running import values

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
libdevice = pytest.importorskip("triton.language.extra.libdevice")
expm1 = libdevice.expm1


@triton.jit
def squared(x):
    return x * x


@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], key=["width"])
@triton.jit
def add_sums_of_squares(rows, sums, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(rows + row * width + columns, columns < width, other=0)
    total = (squared(x) + 0.5).to(tl.float32).sum() - BLOCK / 2
    tl.store(sums + row, tl.load(sums + row) + total)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_a_tuned_kernel_that_calls_others_runs_once(dtype):
    def program():
        rows = torch.tensor([[1, 2, -3], [4, 0, 1]], dtype=dtype, device="cuda")
        add_sums_of_squares[(2,)](rows, sums := rows.new_ones(2), 3)
        return sums.tolist()

    assert alone(program) == [15, 18]


@triton.jit
def with_libdevice(numbers, IS_RARE: tl.constexpr):
    x = tl.load(at := numbers + tl.arange(0, 4))
    y = libdevice.pow(x, 2.0) - expm1(tl.load(numbers))
    tl.store(at, libdevice.j0(x) if IS_RARE else tl.where(libdevice.isnan(x), 0, y))


def test_libdevice_computes_or_is_refused_by_name():
    def program(rank):
        x = torch.tensor([0.5, 2, -3, torch.nan], device="cuda")
        expected = (x**2 - x[0].expm1()).nan_to_num()
        with_libdevice[(1,)](x, False)
        torch.testing.assert_close(x, expected)
        with_libdevice[(1,)](x, True)

    result = dryrank.run(program, 1)
    assert result.outcome == "undecided", result
    assert "with_libdevice (it calls libdevice.j0)" in " ".join(str(result).split())


def test_a_kernel_comes_after_a_collective_and_is_replayed_by_a_graph():
    def program(rank):
        rows, sums = torch.ones(1, 3, device=rank), torch.zeros(1, device=rank)
        torch.cuda.set_device(rank)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            add_sums_of_squares[(1,)](rows, sums, 3)
        dist.all_reduce(rows)
        graph.replay()
        graph.replay()
        return sums.item()

    assert values(program, backend="nccl") == [24, 24]


def test_a_tensor_on_the_host_is_the_programs_error():
    def program():
        with pytest.raises(ValueError, match=r"\(at 1\) cannot be accessed from Triton"):
            add_sums_of_squares[(1,)](torch.ones(3, device="cuda"), torch.ones(1), 3)

    alone(program)


def test_a_kernel_that_leaves_its_arguments_is_refused_by_name():
    def program(rank):
        add_sums_of_squares[(2,)](torch.ones(6, device="cuda"), torch.ones(1, device="cuda"), 3)

    result = dryrank.run(program, 1)
    assert result.outcome == "undecided"
    assert "add_sums_of_squares (it uses memory outside" in " ".join(str(result).split())


def test_a_compiled_kernel_is_refused_by_name():
    def program(rank):
        return with_libdevice.warmup(torch.ones(4, device="cuda"), False, grid=(1,)).n_regs

    assert "n_regs of a compiled" in " ".join(str(dryrank.run(program, 1, gpus=1)).split())
