"""An all-reduce of 64 MiB on four ranks: dryrank's hosts beside real Gloo on loopback."""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

import dryrank
from emulator.kernel.real_time import monotonic  # a rank's own clocks are virtual

WORLD = 4
SIZE = 64 << 20
STEPS = 5
HOSTS = ("thread", "process")
MOST_MEMORY = 2.0  # times the tensors' own


def peak_memory():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def work(rank, size=SIZE):
    """The seconds of each all-reduce, and by how much the peak of this process's memory grew."""
    before, times = peak_memory(), []
    values = torch.ones(size // 4)
    for _ in range(STEPS):
        dist.barrier()
        start = monotonic()
        dist.all_reduce(values)
        dist.barrier()
        times.append(monotonic() - start)
    assert values.min() == values.max() == WORLD**STEPS
    return times, peak_memory() - before


def spawned_rank(rank, folder):
    torch.set_num_threads(1)  # as under torchrun
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
    Path(folder, str(rank)).write_text(json.dumps(work(rank)))
    dist.destroy_process_group()


def real_gloo():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(spawned_rank, (folder,), nprocs=WORLD)
        times, grown = zip(
            *(json.loads(Path(folder, str(rank)).read_text()) for rank in range(WORLD)), strict=True
        )
    return times[0], sum(grown)


def emulated(isolation):
    dryrank.run(work, WORLD, "gloo", isolation=isolation, args=(64,))
    before = peak_memory()
    result = dryrank.run(work, WORLD, "gloo", isolation=isolation)
    assert result.outcome == "ok", result
    times, grown = zip(*result.values, strict=True)
    return times[0], peak_memory() - before + sum(grown) * (isolation == "process")


def in_a_new_interpreter(isolation):
    """Whose peak of memory no earlier run has raised."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(emulated, isolation).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=HOSTS)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

    # The contenders take turns, so that a busy spell of the machine hits all alike.
    names = ["real Gloo", *([options.only] if options.only else HOSTS)]
    times, memory = {name: [] for name in names}, dict.fromkeys(names, 0)
    for _ in range(options.rounds):
        for name in names:
            measured, grown = in_a_new_interpreter(name) if name in HOSTS else real_gloo()
            times[name] += measured
            memory[name] = max(memory[name], grown / (WORLD * SIZE))

    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"all-reduce of 64 MiB on {WORLD} ranks; medians of {options.rounds * STEPS}")
    missed = False
    for name in names:
        speed = medians["real Gloo"] / medians[name]
        line = (
            f"{name:10}{medians[name] * 1000:7.0f} ms{memory[name]:6.2f} times the tensors' memory"
        )
        if name in HOSTS:
            line += f" (at most {MOST_MEMORY}){speed:6.2f} times as fast (target 1)"
            missed |= speed < 1 or memory[name] > MOST_MEMORY
        print(line)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
