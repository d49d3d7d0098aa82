"""What one more schedule costs, what a second core gives, and whether memory stays flat."""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist

import dryrank
from dryrank.exploration.workers.local import cores

WORLD = 4
CORES = cores()
MOST_COST = 1.3
LEAST_SPEEDUP = 1.6
MOST_GROWTH = 1.02

SCRIPT = """\
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
values = torch.ones(16)
for _ in range(10):
    dist.all_reduce(values)
print(values[0].item())
"""


def work(rank, steps=10):
    values = torch.ones(16)
    for _ in range(steps):
        dist.all_reduce(values)
    return values


def timed(call, *args, **options):
    began = time.perf_counter()
    assert call(*args, **options).passed
    return time.perf_counter() - began


def keep_to(count):
    """With the fork servers, since even one run of a script makes some use of a second core."""
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error, AttributeError):  # macOS cannot
            process.cpu_affinity(CORES[:count])


def compare(name, program, runs, rounds, **options):
    """The three take turns, so that a busy spell of the machine hits all alike.

    An exploration is timed whole: with its second plain run, and the start and end of its workers.
    """
    costs, speedups, shares = [], [], []
    timed(dryrank.explore, *program, runs=4, workers=1, **options)
    for _ in range(rounds):
        keep_to(1)
        plain = statistics.mean(timed(dryrank.run, *program, **options) for _ in range(runs // 2))
        one = timed(dryrank.explore, *program, runs=runs, workers=1, **options)
        keep_to(2)
        own = time.process_time()
        two = timed(dryrank.explore, *program, runs=runs, workers=2, **options)
        shares.append((time.process_time() - own) / two)
        costs.append(one / runs / plain)
        speedups.append(one / two)
    cost, speedup, share = map(statistics.median, (costs, speedups, shares))
    print(f"{name}: a plain warm run takes {plain * 1000:.1f} ms")
    print(f"  one more schedule  {cost:5.2f} times that (target: at most {MOST_COST})")
    print(f"  two cores          {speedup:5.2f} times one (target: at least {LEAST_SPEEDUP})")
    print(f"  the coordinator    {share:5.0%} of a core beside them", flush=True)
    return cost <= MOST_COST and speedup >= LEAST_SPEEDUP


def hash_seeds(program):
    """The first exploration that varies them starts their interpreters."""
    without, cold, warm = (timed(dryrank.explore, *program, hash_seeds=it) for it in (1, 2, 2))
    print(f"a function on processes: 100 runs with one hash seed take {without:.1f} s")
    print(f"  with seven         {cold:5.1f} s at first, and then {warm:.1f} s", flush=True)


def memory(runs):
    """Of the coordinator and one of two workers: the most in each fifth of the runs."""
    count = itertools.count(1)
    with tempfile.TemporaryFile("a+") as log:

        def measure(_):
            if next(count) % 50 == 0:
                both = psutil.Process(), psutil.Process().parent()
                print(sum(it.memory_info().rss for it in both) / 2**20, file=log, flush=True)

        options = {"isolation": "thread", "runs": runs, "workers": 2, "check": measure}
        timed(dryrank.explore, work, 2, "gloo", args=(3,), **options)
        log.seek(0)
        sizes = [fifth.max() for fifth in np.array_split(np.loadtxt(log), 5)]
    growth = max(sizes) / sizes[0]
    print(f"memory over {runs:,} runs, in MiB: {' '.join(f'{size:.1f}' for size in sizes)}")
    print(f"  growth             {growth:5.3f} times (target: at most {MOST_GROWTH})")
    return growth <= MOST_GROWTH


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory-runs", type=int, default=10_000)
    asked, met = parser.parse_args(), []
    print(f"torch {torch.__version__}, {os.cpu_count()} cores; medians of {asked.rounds} rounds")
    with dryrank.keep_warm(), tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        os.chdir(folder)
        if asked.rounds:
            function, rounds = (work, WORLD, "gloo"), asked.rounds
            met.append(compare("a function on threads", function, 200, rounds, isolation="thread"))
            met.append(compare("a script on processes", (script, WORLD), 60, rounds, hash_seeds=1))
            hash_seeds(function)
        if asked.memory_runs:
            met.append(memory(asked.memory_runs))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
