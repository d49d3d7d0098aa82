"""The time that work takes on a virtual GPU."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from emulator.cuda import roofline
from emulator.model.job import Isolation, Job, Script
from emulator.network.hardware import GPUS, gpu_named
from emulator.scenario.cluster import build, read_cluster

H100 = GPUS["h100"].gpu
MATMUL = H100.matmul_efficiency
# One FLOP a nanosecond, so that small tensors take long.
SLOW = dataclasses.replace(H100, fp32=0.001, tf32=0.001)


class Timer(TorchDispatchMode):
    def __init__(self, gpu):
        self.gpu, self.time = gpu, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        time = roofline.operator_time(self.gpu, func, args, kwargs or {}, result, 0)
        self.time += time - roofline.LAUNCH
        return result


def time_of(work, gpu=SLOW):
    with Timer(gpu) as timer:
        work()
    return timer.time


def ones(*shape):
    return torch.ones(shape, requires_grad=not torch.is_inference_mode_enabled())


def with_backward(work):
    return lambda: work().sum().backward()


WORK = {
    "linear": (MATMUL, lambda: F.linear(ones(3, 5, 16), ones(8, 16), ones(8))),
    "matmul": (MATMUL, lambda: ones(3, 5, 16) @ ones(3, 16, 7)),
    "baddbmm": (MATMUL, lambda: torch.baddbmm(ones(1), ones(3, 5, 16), ones(3, 16, 7))),
    "conv": (0.5, lambda: F.conv2d(ones(2, 4, 9, 9), ones(6, 4, 3, 3), stride=2)),
    "transposed": (0.5, lambda: F.conv_transpose1d(ones(2, 4, 9), ones(4, 6, 3), stride=2)),
}


@pytest.mark.parametrize("name", WORK)
def test_flops_are_those_that_torch_counts(name):
    efficiency, work = WORK[name]
    for run in (work, with_backward(work)):
        with FlopCounterMode(display=False) as counter:
            run()
        assert time_of(run) * efficiency == pytest.approx(counter.get_total_flops(), abs=3)
    with torch.inference_mode():
        undecomposed = time_of(work)
    assert undecomposed == time_of(work)


def test_attention_counts_the_products_of_the_plain_formula():
    def attend(**options):
        return F.scaled_dot_product_attention(
            ones(2, 3, 8, 16), ones(2, 3, 8, 16), ones(2, 3, 8, 16), **options
        )

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        attend()
    forward = time_of(attend)
    assert forward * H100.attention_efficiency == pytest.approx(counter.get_total_flops(), abs=1)
    assert time_of(with_backward(attend)) == pytest.approx(3.5 * forward, abs=4)
    causal = with_backward(lambda: attend(is_causal=True))
    assert time_of(causal) == pytest.approx(1.75 * forward, abs=4)
    with torch.inference_mode():
        assert time_of(lambda: attend(is_causal=True)) == forward // 2


def test_an_lstm_takes_longer_with_its_backward_pass():
    lstm = torch.nn.LSTM(8, 16)
    forward = time_of(lambda: lstm(ones(5, 2, 8)))
    assert forward >= 2 * 10 * 64 * (8 + 16)
    assert time_of(with_backward(lambda: lstm(ones(5, 2, 8))[0])) > 2 * forward


def matmul_time(dtype, nbytes=0):
    x = torch.empty(8192, 8192, dtype=dtype, device="meta")
    return roofline.operator_time(H100, torch.ops.aten.mm.default, (x, x), {}, x, nbytes)


def test_the_slower_of_arithmetic_and_memory_decides():
    assert 1.5e6 < matmul_time(torch.bfloat16) < 2.5e6
    assert matmul_time(torch.bfloat16, 2**20) == matmul_time(torch.bfloat16)
    assert 4e8 < matmul_time(torch.bfloat16, 10**12) < 5e8


def test_tf32_is_used_where_the_program_allows_it():
    exact = matmul_time(torch.float32)
    torch.set_float32_matmul_precision("high")
    try:
        assert 7 < exact / matmul_time(torch.float32) < 8
    finally:
        torch.set_float32_matmul_precision("highest")
    gpu, (_, convolve) = dataclasses.replace(SLOW, tf32=0.008), WORK["conv"]
    by_default = time_of(convolve, gpu)
    torch.backends.cudnn.allow_tf32 = False
    try:
        assert time_of(convolve, gpu) == pytest.approx(8 * by_default, abs=8)
    finally:
        torch.backends.cudnn.allow_tf32 = True


def test_a_sparse_product_is_not_timed_as_a_dense_one():
    sparse = torch.eye(64).to_sparse()
    assert time_of(lambda: torch.mm(sparse, torch.ones(64, 64))) == 0


def test_copies_are_fastest_between_gpus_and_slowest_from_pageable_memory():
    size = 10**9
    pinned, pageable = (roofline.copy_time(H100, size, is_pinned) for is_pinned in (True, False))
    assert roofline.peer_copy_time(H100, size) < size / 64 < pinned < pageable / 2


def test_spinning_follows_the_clock():
    assert roofline.cycles_time(H100, 1_980_000_000) == pytest.approx(1e9, rel=1e-4)


def test_a_job_has_the_gpu_of_its_cluster():
    job = Job(Script("train.py"), 8, Isolation.PROCESS)
    assert job.gpu == H100
    cluster = build(read_cluster("aws-p4d", "--cluster"), 8, 1)
    gpu = dataclasses.replace(job, cluster=cluster).gpu
    assert (gpu.name, gpu.capability, gpu.memory) == ("NVIDIA A100-SXM4-40GB", (8, 0), 40 * 2**30)
    assert gpu_named("Tesla V100-SXM2-16GB").memory == 16 * 2**30
