"""What starting four ranks costs: dryrank beside spawned Gloo, and its command beside torchrun."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

WORLD = 4
STEPS = 10
EMULATED_RUNS_PER_ROUND = 25
SCRIPT = Path(__file__).parents[1] / "tests" / "cases" / "ddp_uneven_shards.py"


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


def without_fork():
    with mock.patch.dict(os.environ, DRYRANK_FORK="0"):
        emulated("process")


def command(*launcher):
    argv = [sys.executable, "-m", *launcher, f"--nproc-per-node={WORLD}", SCRIPT]
    done = subprocess.run(argv, env={**os.environ, "FIXED": "1"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("weight_sum")) == (0, WORLD), done.stderr


def torchrun():
    command("torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")


# Each with how often it runs in a round, its peer, and how many times as fast it is to be.
ROWS = {
    "thread": (lambda: emulated("thread"), EMULATED_RUNS_PER_ROUND, spawned_gloo, 300),
    "process": (lambda: emulated("process"), EMULATED_RUNS_PER_ROUND, spawned_gloo, 50),
    "no fork": (without_fork, EMULATED_RUNS_PER_ROUND, spawned_gloo, 30),
    "command": (lambda: command("dryrank", "run"), 1, torchrun, 1.8),
}


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=ROWS, action="append", help="a row; may repeat")
    options = parser.parse_args()
    rows = {name: ROWS[name] for name in options.only or ROWS}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

    # The contenders take turns, so that a busy spell of the machine hits all alike.
    repeats = {}
    for run, count, peer, _ in rows.values():
        repeats |= {peer: 1, run: count}
    times = {run: [] for run in repeats}
    import dryrank

    with dryrank.keep_warm():
        for _ in range(options.rounds):
            for run, count in repeats.items():
                times[run] += [seconds(run) for _ in range(count)]

    print(f"torch {torch.__version__}, {os.cpu_count()} cores; medians of {options.rounds} rounds")
    missed = False
    for name, (run, _, peer, target) in rows.items():
        own, other = statistics.median(times[run]), statistics.median(times[peer])
        print(
            f"{name:9}{own * 1000:8.1f} ms   {peer.__name__:13}{other * 1000:8.0f} ms"
            f"{other / own:8.1f} times as fast (target {target})"
        )
        missed |= other / own < target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
