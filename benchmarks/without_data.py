"""One rank's step of Llama 3 8B without data, beside FakeTensorMode and torch's fake group."""

import time

import torch.distributed as dist
from common.rows import Row, against, fresh, medians, report
from programs.language_model import size_of, steps
from torch._subclasses.fake_tensor import FakeTensorMode

import dryrank

LLAMA_8B = {"width": 4096, "layers": 32, "heads": 32, "kv_heads": 8, "mlp": 14336}
LLAMA_8B |= {"vocabulary": 128256, "sequence": 8192, "microbatch": 1, "accumulation": 1}
LLAMA_8B |= {"recompute": "none", "foreach": True}
WORLD = 2


def seconds_a_step(mesh):
    """Of the processor, since a rank's other clocks are virtual. The first step fills caches."""
    training, times = steps(size_of(LLAMA_8B), mesh), []
    for _ in range(3):
        start = time.process_time()
        next(training)
        times.append(time.process_time() - start)
    return min(times[1:])


def on_a_rank(rank):
    return seconds_a_step(dist.init_device_mesh("cuda", (WORLD,)))


def emulated():
    result = dryrank.run(on_a_rank, WORLD, "nccl", data=False, gpu_memory="200GiB")
    assert result.outcome == "ok", result
    return result.values[0]


def faked():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=WORLD)
    mesh = dist.init_device_mesh("cpu", (WORLD,))
    with FakeTensorMode(allow_non_fake_inputs=True):
        return seconds_a_step(mesh)


def step():
    own, peer = medians(3, lambda: fresh(emulated), lambda: fresh(faked))
    yield Row(f"times as fast as FakeTensorMode ({against(own, peer)})", peer / own, least=2)


if __name__ == "__main__":
    report(step)
