"""Four ranks, ten small all-reduces: dryrank's hosts beside spawned Gloo, in one run."""

import argparse
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

WORLD = 4
STEPS = 10
EMULATED_RUNS_PER_ROUND = 25
TARGETS = {"thread": 300, "process": 30}


def work(rank):
    values = torch.ones(16)
    for _ in range(STEPS):
        dist.all_reduce(values)
    assert values.tolist() == [WORLD**STEPS] * 16


def spawned_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=WORLD)
    work(rank)
    dist.destroy_process_group()


def spawned_gloo():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(spawned_rank, (f"{folder}/store",), nprocs=WORLD)


def emulated(isolation):
    import dryrank  # here, so that the spawned ranks do not pay for it

    result = dryrank.run(work, WORLD, "gloo", isolation=isolation)
    assert result.outcome == "ok", result


def seconds(run, *args):
    start = time.perf_counter()
    run(*args)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

    # The contenders take turns, so that a busy spell of the machine hits all alike.
    # The first round only warms up.
    times = {"spawned Gloo": [], **{isolation: [] for isolation in TARGETS}}
    for warm in [False] + [True] * rounds:
        measured = {"spawned Gloo": [seconds(spawned_gloo)]}
        for isolation in TARGETS:
            measured[isolation] = [
                seconds(emulated, isolation) for _ in range(EMULATED_RUNS_PER_ROUND)
            ]
        for name in times if warm else ():
            times[name] += measured[name]

    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"torch {torch.__version__}, {os.cpu_count()} cores; medians of {rounds} rounds")
    print(f"{'spawned Gloo':14}{medians['spawned Gloo'] * 1000:9.1f} ms")
    ratios = {isolation: medians["spawned Gloo"] / medians[isolation] for isolation in TARGETS}
    for isolation, ratio in ratios.items():
        print(
            f"{isolation:14}{medians[isolation] * 1000:9.1f} ms"
            f"{ratio:7.0f} times as fast (target {TARGETS[isolation]})"
        )
    return int(any(ratio < TARGETS[isolation] for isolation, ratio in ratios.items()))


if __name__ == "__main__":
    sys.exit(main())
