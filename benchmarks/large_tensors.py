"""Collectives of 64 MiB on four processes: each emulated backend beside real Gloo on loopback.

Shared memory is counted for the whole machine, so run this on an idle one.
"""

import statistics
import tempfile
import threading
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from common.mix import all_gather, reduce_scatter
from common.rows import Row, against, fresh, report

import dryrank
from emulator.kernel.real_time import monotonic  # a rank's own clocks are virtual

WORLD, SIZE, STEPS = 4, 64 << 20, 7
CALLS = {
    "all-reduce": lambda whole, share: dist.all_reduce(whole),
    "all-gather": lambda whole, share: all_gather(whole, share),
    "reduce-scatter": lambda whole, share: reduce_scatter(share, whole),
}
BACKENDS = ("gloo", "cpu"), ("nccl", "cuda"), ("ucc", "cuda"), ("ucc", "cpu")


def sizes(name, size=SIZE):
    """Of the whole and of a share, in bytes."""
    return size, 4 if name == "all-reduce" else size // WORLD


def work(rank, name, device="cpu", size=SIZE):
    """Returns the median seconds of a call."""
    whole, share = (torch.ones(part // 4, device=device) for part in sizes(name, size))
    times = []
    for _ in range(STEPS):
        wait_for_all(device)
        start = monotonic()
        CALLS[name](whole, share)
        wait_for_all(device)
        times.append(monotonic() - start)
    assert name == "all-gather" or max(whole[-1], share[-1]) >= WORLD
    return statistics.median(times)


def wait_for_all(device):
    dist.all_reduce(flag := torch.ones(1, device=device))
    flag.item()


def spawned_rank(rank, folder):
    torch.set_num_threads(1)  # as under torchrun
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
    for name in CALLS:
        Path(folder, f"{name}.{rank}").write_text(str(work(rank, name)))
    dist.destroy_process_group()


def real_gloo():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(spawned_rank, (folder,), nprocs=WORLD)
        return {name: float(Path(folder, f"{name}.0").read_text()) for name in CALLS}


def emulated(name, backend, device, size=SIZE, isolation="process"):
    result = dryrank.run(work, WORLD, backend, args=(name, device, size), isolation=isolation)
    assert result.outcome == "ok", result
    return result.values[0]


def memory_in_use():
    """Of this process and its descendants, and all shared memory, mapped or not."""
    own, total = psutil.Process(), psutil.virtual_memory().shared
    for process in (own, *own.children()):
        try:
            total += (memory := process.memory_info()).rss - memory.shared
        except psutil.NoSuchProcess:
            continue
    return total


def peak_memory(*arguments):
    samples, is_over = [], threading.Event()

    def sample():
        while not is_over.wait(0.002):
            samples.append(memory_in_use())

    (sampler := threading.Thread(target=sample)).start()
    emulated(*arguments)
    is_over.set()
    sampler.join()
    return max(samples)


def speed():
    real = real_gloo()
    for name in CALLS:
        for backend, device in BACKENDS:
            own = emulated(name, backend, device)
            what = f"{name}, {backend} on {device}, {against(own, real[name])}: times as fast"
            yield Row(what, real[name] / own, least=1)
        own = emulated(name, "gloo", "cpu", isolation="thread")
        what = f"{name}, gloo on threads, {against(own, real[name])}: times as fast"
        yield Row(what, real[name] / own, least=1)


def memory_ratio(name, backend, device):
    small, large = (peak_memory(name, backend, device, size) for size in (64, SIZE))
    ratio = (large - small) / (WORLD * sum(sizes(name)))
    assert ratio > 0.95, "the tensors themselves were not counted"
    return ratio


def memory():
    for name in CALLS:
        for backend, device in BACKENDS:
            what = f"{name}, {backend} on {device}: times the tensors' memory"
            yield Row(what, fresh(memory_ratio, name, backend, device), most=2)


if __name__ == "__main__":
    report(speed, memory)
